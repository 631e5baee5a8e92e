import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from html import unescape
from pathlib import Path

import pytest
from places import DOCS

import feedline as fl

TABLE = ["data.csv", "--label", "kind", "--meta", "id", "--meta", "price"]


@pytest.mark.slow
def test_tune_ends_with_the_best_parameters_a_baseline_and_the_next_command(command):
    result = command("tune", *TABLE, "--trials", 2, "--epochs", 2, "--seed", 5, "--out", "my run")
    best = fl.Run("my run").best
    assert f"Best by val_loss: trial {best['number']}" in result.stdout
    assert all(name in result.stdout for name in best["params"])
    scores = (f"{best['metrics'][name]:.4g}" for name in ("val_roc_auc", "test_roc_auc"))
    assert re.search(r"roc_auc +{} ± \S+ +0.5 +{} +0.5\n".format(*scores), result.stdout)
    assert "feedline predict 'my run' DATA" in result.stdout
    assert re.findall(r"^Trial (\d)", result.stderr, re.MULTILINE) == ["0", "1"]
    assert "\x1b" not in result.output


@pytest.mark.slow
def test_the_split_is_told_printed_and_resampled_in_the_report(command):
    rows = (f"{row // 4},{row // 30},{row * 7 % 11 / 3},{row % 9 / 2}\n" for row in range(200))
    Path("visits.csv").write_text("patient,week,x,y\n" + "".join(rows))
    table = "visits.csv", "--label", "y"
    line = "Split: by the 50 subjects in 'patient'"
    assert line in command("tune", *table, "--trials", 1, "--epochs", 1, "--out", "run").stderr
    command("report", "run", "--out", "report.html")
    page = unescape(Path("report.html").read_text())
    assert line in page
    assert re.search(r"test rows, drawn as [78] whole groups", page)
    assert "split: {group: patient}" in command("init", *table).stdout
    assert "split: {time: [week]}" in command("init", *table, "--split", "time=week").stdout
    assert "data.split.random" in command("tune", "run", "--split", "random", status=2).stderr
    assert "group=COLUMN" in command("tune", *table, "--split", "patient", status=2).stderr


@pytest.mark.slow
def test_the_file_that_init_prints_gives_the_same_sweep(command):
    Path("printed.yaml").write_text(command("init", *TABLE).stdout)
    assert "colour: category" in Path("printed.yaml").read_text()
    command("tune", "printed.yaml", "--trials", 1, "--epochs", 1)
    command("tune", *TABLE, "--trials", 1, "--epochs", 1)
    assert fl.Run("runs/printed").to_dict() == fl.Run("runs/data-kind").to_dict()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.csv", "--label", "kind"], "nothing.csv"),
        (["nothing.yaml"], "Cannot read the experiment nothing.yaml"),
        (["nothing"], "nothing does not exist"),
        (["data.csv"], "--label COLUMN"),
        (["data.csv", "--label", "knid"], "Did you mean 'kind'?"),
        (["empty.csv", "--label", "y"], "no rows"),
        (["same.csv", "--label", "y"], "one class"),
        (["bad.yaml"], "line 2: trian: Unknown key. Did you mean 'train'?"),
        (["bad.yaml", "--label", "y"], "has its own data.labels"),
    ],
)
@pytest.mark.parametrize("name", ["tune", "check"])
def test_bad_input_gets_one_message_and_status_2(command, name, arguments, message):
    Path("empty.csv").write_text("x,y\n")
    Path("same.csv").write_text("x,y\n" + "".join(f"{x / 7},a\n" for x in range(40)))
    Path("bad.yaml").write_text("data: {path: data.csv, labels: [kind]}\ntrian: {}\n")
    result = command(name, *arguments, status=2)
    assert (result.stdout, result.stderr.count("Error: ")) == ("", 1)
    assert message in result.stderr
    assert not list(Path().glob("runs/*"))


def test_check_prints_the_columns_and_tries_each_corner(command, project):
    model = {"params": {"width": {"choice": [4, 8, 16]}}}
    printed = command("check", project.experiment(forward="pass", model=model)).stdout
    assert re.search(r"colour +input +category +int64 +\[B\] +4", printed)
    assert "forward gets x: float32 [B, 6]" in printed
    assert "work at 5 points" in printed


def test_check_blames_the_parameter_and_the_line_without_a_traceback(command, project):
    experiment = project.experiment(
        forward="self.hidden(x) @ torch.ones(8, 8)",
        model={"params": {"width": {"choice": [8, 16]}}},
    )
    plain = command("check", experiment, status=2).stderr
    assert "With model.params.width=16" in plain
    assert "model.py:16" in plain
    assert "Traceback" not in plain
    assert "Traceback" in command("check", experiment, "--debug", status=2).stderr


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"augment": {"a": [{"name": "reverse_complement"}]}}}, "'a' is a number"),
        ({"search": {"folds": 100}}, "search.folds is 100, but the class 'Yes'"),
        ({"search": {"metric": "val_r2"}}, "these labels have no 'val_r2'"),
        ({"train": {"optimizer": "Adma"}}, "experiment.yaml, line 21: train.optimizer"),
    ],
)
def test_check_refuses_what_does_not_fit_the_data(command, project, sections, message):
    assert message in command("check", project.experiment(**sections), status=2).stderr


def test_check_suggests_blocks_for_a_table_that_will_not_fit(command, project, monkeypatch):
    monkeypatch.setattr("feedline.tabular.experiment.check.usable_memory", lambda: 100)
    assert "Set train.blocks" in command("check", project.experiment()).stderr
    assert "blocks" not in command("check", project.experiment(train={"blocks": 64})).stderr


def test_check_says_what_fusing_would_do(command, project):
    search = {"fuse": True, "trials": 16}
    assert "16 fused models" in command("check", project.experiment(search=search)).stdout
    experiment = project.experiment(forward="self.head.bias[0].item()", search=search)
    assert "run unfused: model.py:16" in command("check", experiment).stdout


def test_a_sweep_whose_trials_all_fail_exits_with_1(command, project):
    forward = "self.calls = getattr(self, 'calls', 0) + 1; assert self.calls < 15, 'worn out'"
    assert "worn out" in command("tune", project.experiment(forward=forward), status=1).stderr


def test_schema_is_the_published_one(command):
    published = DOCS / "experiment.schema.json"
    assert json.loads(command("schema").stdout) == json.loads(published.read_text())


def test_help_imports_neither_torch_nor_ray():
    arguments = [sys.executable, "-X", "importtime", "-m", "feedline", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "polars", "optuna"}


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_a_terminal_gets_a_live_display_in_which_data_stays_text(project):
    Path("data.csv").write_text(Path("data.csv").read_text().replace("id,", "[red]\x1b]0;id,", 1))
    ours, theirs = pty.openpty()
    arguments = ["tune", "data.csv", "--label", "kind", "--trials=2", "--epochs=2", "--jobs=1"]
    with subprocess.Popen(
        [sys.executable, "-m", "feedline", *arguments],
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
    ) as process:
        os.close(theirs)
        screen = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux's EOF.
            while chunk := terminal.read(4096):
                screen += chunk
    assert process.returncode == 0
    assert b"of 2 trials" in screen
    assert rb"[red]\x1b]0;id" in screen
    assert b"\x1b]0;" not in screen
