"""The habits of real model files, through whole sweeps."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import feedline as fl

pytestmark = pytest.mark.usefixtures("foreground")


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def edit(old, new):
    Path("model.py").write_text(Path("model.py").read_text().replace(old, new))


def before_the_class(code):
    edit("class Net", f"{code}\nclass Net")


def test_a_trial_is_the_same_whether_or_not_its_worker_has_imported_the_file(project):
    experiment = project.experiment(forward="x = x * SCALE * torch.get_num_threads()")
    before_the_class("SCALE = torch.rand(()); torch.manual_seed(42); torch.set_num_threads(2)")
    run = fl.tune(experiment, out="run")
    shutil.copytree("run", "not yet imported")
    assert fl.Run("not yet imported").replay(1) == run.replay(1)
    assert run.replay(1)["history"] == run.to_dict()["trials"][1]["history"]


def test_the_tuned_model_has_what_its_constructor_drew_in_the_trial(project):
    experiment = project.experiment(forward="x = x @ self.mix", train={"epochs": 8})
    edit("self.width = width", "self.mix = torch.randn(in_features, in_features)")
    run = fl.tune(experiment, out="run")
    assert run.best["metrics"]["test_roc_auc"] > 0.9
    assert run.model.mix.equal(fl.Run("run").model.mix)


def test_a_model_that_draws_in_evaluation_predicts_alike_each_time(project):
    import torch

    settings = {"model": {"allow": ["random_output"]}, "train": {"epochs": 1}}
    run = fl.tune(project.experiment(forward="x = nn.functional.dropout(x)", **settings))
    state = torch.get_rng_state()
    first = run.predict("data.csv")
    assert torch.get_rng_state().equal(state)
    torch.rand(1)
    assert run.predict("data.csv").equals(first)


def test_a_model_may_write_into_its_input(project):
    run = fl.tune(project.experiment(forward="x += self.head.bias[0]", train={"epochs": 1}))
    assert set(run.trials["state"]) == {"complete"}


def test_a_static_loss_method_is_used(project):
    experiment = project.experiment(forward="pass", train={"epochs": 1})
    loss = "100 + nn.functional.cross_entropy(output, labels['kind'])"
    method = f"@staticmethod\n    def loss(output, labels, mask): return {loss}"
    edit("def forward", f"{method}\n    def forward")
    assert fl.tune(experiment).best["metrics"]["val_loss"] > 100


@pytest.mark.parametrize("name", ["blocks", ".blocks", "nets.blocks"])
@pytest.mark.parametrize("is_package", [True, False])
def test_a_model_in_a_package_takes_its_imports_into_the_run(project, command, name, is_package):
    project.experiment(forward="x = x * FACTOR")
    before_the_class(f"from {name} import FACTOR")
    Path("nets").mkdir()
    Path("model.py").rename("nets/net.py")
    Path("nets/blocks.py").write_text("from constants import FACTOR")
    Path("constants.py").write_text("FACTOR = 2")
    if is_package:
        Path("nets/__init__.py").touch()
    experiment = project.experiment(model={"class": "nets/net.py:Net"}, train={"epochs": 1})
    expected = fl.tune(experiment, out="run", trials=1).predict("data.csv")
    Path("constants.py").write_text("FACTOR = 3")
    assert (
        "the code in constants.py" in command("tune", experiment, "--out", "run", status=2).output
    )
    shutil.rmtree("nets")
    assert fl.Run(Path("run").rename("moved")).predict("data.csv").equals(expected)


def test_a_model_outside_the_experiments_folder_keeps_its_siblings(project, command):
    project.experiment(forward="x = x * FACTOR")
    before_the_class("from constants import FACTOR")
    Path("constants.py").write_text("FACTOR = 2")
    Path("plans").mkdir()
    sections = {"model": {"class": "../model.py:Net"}, "data": {"path": "../data.csv"}}
    experiment = project.experiment(name="plans/e.yaml", train={"epochs": 1}, **sections)
    command("tune", experiment, "--out", "run", "--trials", 1)
    command("tune", experiment, "--out", "run", "--trials", 2)
    Path("constants.py").unlink()
    command("replay", "run", "--trial", 1)


@pytest.mark.parametrize("name", ["check", "tune"])
def test_ending_the_program_is_a_fault_of_the_model(project, command, name):
    experiment = project.experiment(forward="raise SystemExit(0)")
    assert "model.py:16: the model ended the program" in command(name, experiment, status=2).stderr
    before_the_class("import argparse; argparse.ArgumentParser().parse_args(['--help'])")
    assert "model.py:9: importing the file ended" in command(name, experiment, status=2).stderr


def test_a_file_that_the_run_does_not_copy_is_explained(project, command):
    experiment = project.experiment(forward="pass")
    before_the_class("WORDS = Path(__file__).with_name('words.txt').read_text()")
    Path("words.txt").touch()
    assert "by an absolute path" in command("tune", experiment, status=2).stderr


def test_an_error_in_predict_names_the_line(project, command):
    fl.tune(project.experiment(forward="assert len(x) != 300", train={"epochs": 1}), out="run")
    done = command("predict", "run", "data.csv", "--out", "predictions.csv", status=1)
    assert "model.py:16" in done.stderr
    assert not Path("predictions.csv").exists()


ENDINGS = """
import torch.nn.functional as F
from torch import nn


class Net(nn.Linear):
    def __init__(self, in_features, out_features, width):
        super().__init__(in_features, out_features)

    def forward(self, x):
        z = super().forward(x)
        return {ending}

    def loss(self, output, labels, mask):
        y = labels["kind"]
        hot = F.one_hot(y, 2).float()
        return {loss}
"""


@pytest.mark.parametrize(
    ("ending", "loss", "chances"),
    [
        ("z.softmax(1)", "F.nll_loss(output.log(), y)", lambda output: output),
        ("z.softmax(1)", "F.binary_cross_entropy(output[:, 1], hot[:, 1])", lambda output: output),
        ("z.sigmoid().clamp(0.01, 0.99)", "F.binary_cross_entropy(output, hot)", lambda p: p),
        ("z.log_softmax(1)", "F.nll_loss(output, y)", torch.exp),
        ("z", "F.binary_cross_entropy_with_logits(output, hot)", torch.sigmoid),
        ("z", "F.binary_cross_entropy_with_logits(output.diff()[:, 0], hot[:, 1])", torch.exp),
    ],
)
def test_predictions_read_the_output_as_the_models_own_loss_does(
    project, foreground, capsys, ending, loss, chances
):
    (project.folder / "net.py").write_text(ENDINGS.format(ending=ending, loss=loss))
    search = {"trials": 1, "ensemble": True}
    experiment = project.experiment(model={"class": "net.py:Net"}, search=search)
    run = fl.tune(experiment, out="run", quiet=True)
    assert capsys.readouterr().err == ""
    with torch.no_grad():
        own = chances(run.model(run.inputs("data.csv")))
    expected = (own[:, 1] / own.sum(1)).numpy()
    assert run.predict("data.csv")["kind_Yes"].to_numpy() == pytest.approx(expected, abs=1e-6)
    test_loss = run.best["metrics"]["test_loss"]
    assert run.ensemble["metrics"]["test_loss"] == pytest.approx(test_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        ("x = x - x.mean(0)", "batch_dependence"),
        ("x = torch.nn.functional.dropout(x)", "random_output"),
    ],
)
def test_a_doubtful_model_runs_only_if_that_is_allowed(project, capsys, forward, name):
    experiment = project.experiment(forward=forward, search={"trials": 1})
    with pytest.raises(fl.ModelError, match=f"list {name} under model.allow"):
        fl.tune(experiment, out="run", quiet=True)
    experiment = project.experiment(forward=forward, search={"trials": 1}, model={"allow": [name]})
    assert fl.tune(experiment, out="run", quiet=True).best["state"] == "complete"
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_the_check_is_made_again_if_its_worker_dies(project):
    (project.folder / "net.py").write_text(
        ENDINGS.format(ending="z.softmax(1)", loss="F.nll_loss(output.log(), y)")
        + f"\nimport os\nif not os.path.exists(mark := {str(project.folder / 'died')!r}):\n"
        + "    Net.forward = lambda self, x: (os.mkdir(mark), os._exit(3))\n"
    )
    experiment = project.experiment(model={"class": "net.py:Net"}, search={"trials": 1})
    project.run("tune", experiment, "--jobs", 1, "--out", "run")
    run = fl.Run("run")
    own = run.model(run.inputs("data.csv"))[:, 1].tolist()
    assert Path("died").exists()
    assert run.predict("data.csv")["kind_Yes"].to_list() == pytest.approx(own, abs=1e-6)
