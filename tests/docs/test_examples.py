"""Every example of every page. A page's blocks run in order, in one folder and one namespace.

docs/development.md says how to write one.
"""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml
from pages import PAGES, blocks, name_of
from places import ROOT
from tensorboardX.proto.event_pb2 import Event
from typer.main import get_command

import feedline as fl
from feedline.cli.app import app
from feedline.sweeps.command import settings as command_settings
from feedline.sweeps.function import settings as function_settings
from feedline.sweeps.settings.document import from_yaml
from feedline.tabular.experiment import settings as table_settings

FIXTURES = {
    "runs/patients-relapse": "default_run",
    "s3://": "corpus",
    ".tokenize(": "raw_text",
    "photos": "shop",
    "peaks.bed": "genome",
    "cells.h5ad": "cells",
    "SOURCES": "registries",
    "private_ray": "ray_folder",
    "from ray": "ray_instance",
}
"""A page gets a fixture if its examples hold these words."""
SLOW = ("s3://", "photos", "private_ray", "from ray", "import lightning", "mlflow", "onnx")
SLOW += (".tokenize(", "peaks.bed", "cells.h5ad", "command: ", "feedline report")
LONG_PAGES = ("predict", "runs", "tuning", "data", "augment")
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "HF_HUB_OFFLINE": "1",
    "TUNE_DISABLE_AUTO_INIT": "1",
}


class Reader:
    """It does with each block what a reader of the page would. A method is named for a language."""

    def __init__(self, page, command):
        self.page, self.command, self.variables = page, command, {"__name__": "__main__"}

    def read(self, block):
        assert block.language in ("python", "yaml", "sh", "bash", "json", "text"), block
        if block.file:
            Path(block.file).write_text(block.code)
        if block.language != "text":
            getattr(self, block.language)(block)

    def python(self, block):
        # The blank lines make a traceback give the page's own line numbers.
        exec(compile("\n" * block.line + block.code, self.page, "exec"), self.variables)

    def json(self, block):
        json.loads(block.code)

    def yaml(self, block):
        """An experiment must be valid. Of a Kubernetes job, the command must parse."""
        if (written := yaml.safe_load(block.code)).get("kind") == "RayJob":
            parse(shlex.split(written["spec"]["entrypoint"])[1:])
            return
        document = from_yaml(block.code, name_of(self.page))
        assert document.mistakes == []
        if "function" in written:
            settings, experiment = function_settings, document.value
        elif "command" in written:
            settings, experiment = command_settings, document.value
        else:
            settings, experiment = table_settings, {"data": {"labels": ["y"]}, **document.value}
        assert settings.parse(experiment).space.corner_points()
        jsonschema.validate(experiment, settings.json_schema())

    def bash(self, block):
        """A script for a cluster must parse, and so must its feedline command."""
        subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
        for arguments in re.findall(r"\bfeedline (.*)", block.code):
            parse(shlex.split(arguments))

    def sh(self, block):
        for line in block.code.splitlines():
            match shlex.split(line.removeprefix("python -m pdb -m "), comments=True):
                case ["feedline", *arguments] if re.search(r"--(address|engine)\b", line):
                    parse(arguments)
                case ["feedline", *arguments, ">", file]:
                    Path(file).write_text(self.command(*arguments).stdout)
                case ["feedline", *arguments]:
                    self.command(*arguments)
                case ["pip", "install", package]:
                    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
                    extras = re.findall(r"\w+", package.partition("[")[2])
                    assert {*extras} <= project["optional-dependencies"].keys()
                case ["make", target]:
                    assert f"\n{target}:" in (ROOT / "Makefile").read_text()
                case ["python", script, *rest] | ["torchrun", _, _, script, *rest]:
                    # The tests in tests/examples run these scripts, on several ranks.
                    source = (ROOT / script).read_text()
                    assert all(f'"{word}"' in source for word in rest if word.startswith("--"))
                case _:
                    pytest.fail(f"The tests cannot check this command: {line}")


def parse(arguments):
    name, *rest = arguments
    get_command(app).commands[name].make_context(name, rest)


def case(page):
    code = "".join(block.code for block in blocks(page) if block.language != "text")
    fixtures = [fixture for words, fixture in FIXTURES.items() if words in code]
    is_slow = page.stem in LONG_PAGES or any(words in code for words in SLOW)
    marks = [pytest.mark.slow] if is_slow else []
    if "ray_instance" in fixtures:
        marks.append(pytest.mark.ray("ray_instance"))
    return pytest.param(page, fixtures, id=name_of(page), marks=marks)


@pytest.mark.parametrize(("page", "fixtures"), [case(page) for page in PAGES if blocks(page)])
def test_the_examples_run(page, fixtures, command, workplace, request, monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    for fixture in fixtures:
        request.getfixturevalue(fixture)
    reader = Reader(page, command)
    for block in blocks(page):
        reader.read(block)
    if check := OUTCOMES.get(name_of(page)):
        check(**reader.variables)


# What some pages' examples must have brought about. Each function gets the page's variables.


def the_sweep_and_the_loop_learn(run, loader, batch, device, batches, tokens, **_):
    assert len(run.trials) == 8
    assert run.best["metrics"]["error"] < 0.1
    assert (loader.epoch, batch["x"].device.type) == (10, device)
    assert tokens.shape == (64, 2048)
    for source, row in zip(batches.current.sources, tokens.tolist(), strict=True):
        assert {*row} == {"web": {0, 1}, "code": {0, 3}}[source]  # The filter has left out "spam".


def the_function_learns_and_has_a_report(run, **_):
    assert (run.best["params"]["width"], run.best["metrics"]["error"] < 0.2) == (8, True)
    assert run.state("model")["0.weight"].shape == (8, 8)
    sections = re.findall(r'<section id="(\w+)"', (run.path / "report.html").read_text())
    assert sections == ["best", "importance", "trials", "curves", "parameters", "time", "reproduce"]


def both_trackers_get_each_epoch_and_the_test(run, client, runs, **_):
    best = run.best
    losses, tested = [row["val_loss"] for row in best["history"]], best["metrics"]["test_loss"]
    logged = runs[best["number"]]
    assert [metric.value for metric in client.get_metric_history(logged, "val_loss")] == losses
    assert client.get_run(logged).data.metrics["test_loss"] == tested
    assert client.get_run(logged).data.params.keys() == best["params"].keys()

    [file] = Path("logs").iterdir()
    content, scalars = file.read_bytes(), {}
    while content:  # A record is its length in eight bytes, then the event between two checksums.
        size = int.from_bytes(content[:8], "little")
        for value in Event.FromString(content[12 : 12 + size]).summary.value:
            scalars.setdefault(value.tag, []).append(value.simple_value)
        content = content[16 + size :]
    assert scalars[f"val_loss/trial_{best['number']}"] == pytest.approx(losses)
    assert scalars[f"test_loss/trial_{best['number']}"] == pytest.approx([tested])


def the_tuner_and_the_callback_have_results(results, **_):
    assert (len(results), results.errors) == (2, [])
    assert list(Path("run/tune").rglob("events.*"))


def the_mix_continues_with_new_weights(loader, **_):
    assert next(iter(loader))["input_ids_positions"].shape == (512, 2048)
    assert (loader.current.step, loader.current.sources.count("code")) == (3, 256)


def lightning_and_the_trainer_finish(run, weights, predictions, tuned, **_):
    assert [row["epoch"] for row in tuned.best["history"]] == [1, 2]
    assert (len(run.best["history"]), "layer.weight" in weights) == (4, True)
    assert predictions.label_ids.shape == (20, 8)


def encoded(experiment):
    section = yaml.safe_load(Path(experiment).read_text())["data"]
    return fl.encode(section.pop("path"), **section)


def the_read_settings_decide_dates_and_missing_values(**_):
    data = encoded("experiment.yaml")
    assert [column.type for column in data.schema.inputs.values()] == ["date", "number"]
    assert sum(t["price_missing"].sum() for t in (data.train, data.validation, data.test)) == 2


def each_input_has_its_type_and_the_encoder_counts(**_):
    types = [column.type for column in encoded("experiment.yaml").schema.inputs.values()]
    assert types == ["number", "category", "sequence", "number"]
    counts = encoded("frequency.yaml").train["site"] ** 2
    assert np.sum(1 / counts) == pytest.approx(2)  # The rows of each of the two sites sum to 1.


def the_ensemble_learns(run, **_):
    assert run.ensemble["metrics"]["test_roc_auc"] > 0.8


def the_file_answers_as_the_run_does(answers, **_):
    rows = [{"age": 61, "weight": 80.5, "site": "north"}, {"age": 34}]
    expected = fl.Run("runs/patients-relapse").predict(rows)["relapse_yes"]
    assert answers["relapse_yes"] == pytest.approx(expected.to_list(), abs=1e-5)


def the_script_is_pruned_and_saves_its_files(**_):
    run = fl.Run("runs/sweep")
    assert set(run.trials["state"]) == {"complete", "pruned"}
    assert (run.path / f"trials/{run.best['number']}/files/weight.txt").exists()


OUTCOMES = {
    "docs/sweeps/commands.md": the_script_is_pruned_and_saves_its_files,
    "README.md": the_sweep_and_the_loop_learn,
    "docs/loading/corpora.md": the_mix_continues_with_new_weights,
    "docs/loading/frameworks.md": lightning_and_the_trainer_finish,
    "docs/sweeps/ray-tune.md": the_tuner_and_the_callback_have_results,
    "docs/sweeps/sweep.md": the_function_learns_and_has_a_report,
    "docs/sweeps/tracking.md": both_trackers_get_each_epoch_and_the_test,
    "docs/tables/data.md": each_input_has_its_type_and_the_encoder_counts,
    "docs/tables/export.md": the_file_answers_as_the_run_does,
    "docs/tables/files.md": the_read_settings_decide_dates_and_missing_values,
    "docs/tables/predict.md": the_ensemble_learns,
    "docs/tables/tabular.md": the_ensemble_learns,
}


def test_each_outcome_belongs_to_a_page_with_examples():
    assert OUTCOMES.keys() <= {name_of(page) for page in PAGES if blocks(page)}
