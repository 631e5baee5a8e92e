import io
import json
import pickle
import shutil
from pathlib import Path

import optuna
import polars as pl
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage


@pytest.fixture
def shown(command, project):
    """What `show --json` says of a finished sweep in `run`."""
    model = {"params": {"width": {"choice": [[4], [8, 4]]}}}
    command("tune", project.experiment(model=model), "--out", "run")
    return json.loads(command("show", "run", "--json").stdout)


def test_show_json_has_the_documented_form(shown):
    assert list(shown) == ["best", "trials", "positive"]
    assert shown["positive"] == {"kind": "Yes"}
    trial = shown["trials"][1]
    assert list(trial) == ["number", "state", "params", "metrics", "history"]
    assert (trial["number"], trial["state"]) == (1, "complete")
    assert list(trial["params"]) == ["model.params.width", "train.optimizer.lr"]
    assert [epoch["epoch"] for epoch in trial["history"]] == [1, 2, 3]


def test_show_exports_csv_and_an_optuna_study(command, shown):
    losses = [trial["metrics"]["val_loss"] for trial in shown["trials"]]
    frame = pl.read_csv(io.StringIO(command("show", "run", "--csv").stdout))
    assert frame["val_loss"].to_list() == losses
    for _ in range(2):
        command("show", "run", "--study", "study.log")
    storage = JournalStorage(JournalFileBackend("study.log"))
    study = optuna.load_study(study_name="run", storage=storage)
    assert [trial.value for trial in study.trials] == losses
    assert study.best_params["train.optimizer.lr"] == shown["best"]["params"]["train.optimizer.lr"]


def test_show_gives_spread_control_and_the_reason_of_a_failure(command, project):
    experiment = project.experiment(
        forward=r"assert self.width > 4, '[bold]thin\x1b[2J'",
        model={"params": {"width": {"choice": [4, 8]}}},
        train={"optimizer": "Adam"},
        search={"sampler": "grid", "folds": 2, "control": True},
    )
    command("tune", experiment, "--out", "run")
    printed = command("show", "run").stdout
    assert "Trial 0 failed" in printed
    assert r"[bold]thin\x1b[2J" in printed
    assert "\x1b" not in printed
    assert " ± " in printed
    assert "control" in printed


def test_show_tells_how_to_go_on_with_an_unfinished_run(command, project, foreground):
    foreground.reports_left = 1
    command("tune", project.experiment(), "--out", "run")
    printed = command("show", "run").stdout
    assert "No trial is complete (1 unfinished)" in printed
    assert "feedline tune run" in printed
    assert json.loads(command("show", "run", "--json").stdout)["best"] is None


def test_predict_keeps_order_and_spelling_and_escapes_formulas_unless_raw(command, shown):
    Path("new.csv").write_text("b;id;a;colour\n3;007;3;red\n-3;=1+1;-3;blue\n")
    result = command("predict", "run", "new.csv", "--out", "out/p.csv")
    assert pl.read_csv("out/p.csv").select("id", "kind").rows() == [("007", "Yes"), ("'=1+1", "no")]
    assert "--raw" in result.stderr
    assert "colour" in result.stderr
    command("predict", "run", "new.csv", "--out", "out/p.csv", "--raw")
    assert pl.read_csv("out/p.csv")["id"][1] == "=1+1"


def test_replay_prints_the_same_trial(command, shown):
    replayed = json.loads(command("replay", "run", "--trial", 1, "--json").stdout)
    assert replayed["history"] == shown["trials"][1]["history"]
    assert "Trial 1: complete" in command("replay", "run", "--trial", 1).stdout
    shutil.move("data.csv", "moved.csv")
    assert "--data" in command("replay", "run", "--trial", 1, status=2).stderr
    command("replay", "run", "--trial", 1, "--data", "moved.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "nowhere"], "nowhere does not exist"),
        (["show", "."], "has no run.json"),
        (["replay", "run", "--trial", "9"], "has trials 0 to 2"),
        (["predict", "run", "data.csv", "--out", "data.csv"], "would overwrite the data"),
        (["predict", "run", "data.csv", "--out", "run"], "is a folder"),
        (["predict", "run", "data.csv", "--out", "few.csv/p.csv"], "Give another path"),
        (["predict", "run", "few.csv", "--out", "p.csv"], "'b'"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(command, shown, arguments, message):
    Path("few.csv").write_text("a,colour\n1,red\n")
    assert message in command(*arguments, status=2).stderr
    assert not Path("p.csv").exists()


def test_a_pickle_in_place_of_the_weights_is_never_loaded(command, shown):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    for path in Path("run").glob("trials/*/weights-0.safetensors"):
        path.write_bytes(pickle.dumps(Trap()))
    assert "damaged" in command("predict", "run", "data.csv", "--out", "p.csv", status=2).stderr
    assert not Path("sprung").exists()


def test_a_run_folder_of_a_later_format_asks_for_an_upgrade(command, shown):
    manifest = Path("run/run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "Upgrade feedline" in command("show", "run", status=2).stderr


@pytest.mark.slow
def test_cache_lists_and_clears_what_a_sweep_encoded(command, project, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", "cache")
    project.run("check", project.experiment())
    assert "data.csv" in command("cache").stdout
    assert "Removed 1 table" in command("cache", "clear").stdout
    assert "0 tables" in command("cache", "list").stdout


def test_a_sweep_of_one_epoch_prunes_and_counts_validations(command, project):
    train = {"epochs": 1, "batch_size": 5, "accumulate": 2, "validate_every": 4}
    train |= {"schedule": "linear", "warmup": {"uniform": [0, 0.2]}}
    experiment = project.experiment(train=train, search={"trials": 6, "pruner": "asha"})
    tuned = command("tune", experiment, "--out", "run")
    assert "complete after 6 validations" in tuned.stderr
    trials = json.loads(command("show", "run", "--json").stdout)["trials"]
    pruned = next(trial for trial in trials if trial["state"] == "pruned")
    assert [row["validation"] for row in pruned["history"]] == [1, 2]
    replayed = command("replay", "run", "--trial", pruned["number"], "--json")
    assert json.loads(replayed.stdout)["history"] == pruned["history"]
    shown = command("show", "run").stdout + command("show", "run", "--csv").stdout
    assert "epoch" not in tuned.output + replayed.output + shown
    command("report", "run")
    assert "its best validation" in Path("run/report.html").read_text()
