"""However a loop is written, a resumed trial has the undisturbed history."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import loop_styles
import pytest
import torch
from inline_engine import Foreground, Killed, WorkerKilled
from loop_styles import STEPS, STYLES, disturbed

import feedline as fl
from feedline.sweeps.function.checkpoints import as_array
from feedline.sweeps.function.ranks import BATCH
from feedline.sweeps.runs.checkpoint import pack, unpack

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")

MOMENTS = [5, 6, 8]
"""The first, second and last batch of the second epoch, counted from 1."""
BATCHES_KEPT = {
    "stopped": {"mid-epoch": [5, 6, 8], "epoch": [8, 8, 8], "start": [0, 0, 0]},
    "killed": {"mid-epoch": [4, 5, 7], "epoch": [4, 4, 4], "start": [0, 0, 0]},
}
FRAMEWORK = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]


@pytest.fixture(autouse=True)
def own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("LOOP_SCALE", "LOOP_3", "SIGNAL", "FEEDLINE_CHECKPOINT_SECONDS"):
        monkeypatch.setenv(name, "")
    handler = signal.signal(signal.SIGUSR2, lambda *_: None)
    yield
    signal.signal(signal.SIGUSR2, handler)


def sweep(styles, moments, out):
    """Return the trials, and the number of batches that each did not have to train again."""
    space = {"style": {"choice": styles}, "at": {"choice": moments}}
    options = {"metric": "loss", "mode": "min", "sampler": "grid", "pruner": "none", "jobs": 1}
    function = fl.with_parameters(disturbed, loops={name: STYLES[name][0] for name in styles})
    loop_styles.GLOBAL_STEP = 0
    run = fl.sweep(function, space, out=out, resources={"gpus": 0}, **options)
    kept = []
    for number in range(len(run.trials)):
        calls = Path(f"calls-{number}")
        kept.append(STEPS - len(calls.read_text().split("\n")[-1]))
        for path in Path().glob(f"calls-{number}*"):
            path.unlink()
    return run.to_dict()["trials"], kept


def kill(*_):
    raise WorkerKilled


@pytest.mark.parametrize(
    "style",
    [
        pytest.param(s, marks=FRAMEWORK if s.startswith(("lightning", "trainer")) else ())
        for s in STYLES
    ],
)
@pytest.mark.slow
def test_a_loop_resumes_to_the_undisturbed_history(style, foreground, capfd):
    _, where, notice = STYLES[style]
    whole, _ = sweep([style], MOMENTS, "whole")
    assert [trial["state"] for trial in whole] == ["complete"] * 3, whole[0].get("error")

    signal.signal(signal.SIGUSR2, lambda *_: foreground.stop_job())
    assert sweep([style], MOMENTS, "stopped") == (whole, BATCHES_KEPT["stopped"][where])

    os.environ["FEEDLINE_CHECKPOINT_SECONDS"] = "always"
    signal.signal(signal.SIGUSR2, kill)
    trials, kept = sweep([style], MOMENTS, "killed")
    assert trials == whole
    if where == "start":  # A checkpoint from before the loop had changed anything is still good.
        assert len(set(kept)) == 1
        assert kept[0] < min(MOMENTS)
    else:
        assert kept == BATCHES_KEPT["killed"][where]
    said = " ".join(capfd.readouterr().err.split())
    assert notice in said if notice else "cannot" not in said and "starts over" not in said, said


@pytest.mark.parametrize("style", ["running_sum", "early_stopping"])
def test_an_undisturbed_trial_names_the_variable_and_its_line(style, foreground, capfd):
    os.environ["FEEDLINE_CHECKPOINT_SECONDS"] = "always"
    sweep([style], [0], "run")
    said = " ".join(capfd.readouterr().err.split())
    number = int(said.partition("loop_styles.py:")[2].partition(":")[0])
    line = Path(disturbed.__code__.co_filename).read_text().splitlines()[number - 1]
    assert line.strip() in ("total = 0.0", "best, patience = 9.0, 0")
    assert said.count("cannot resume") == 1
    assert "trial.track(state=state)" in said


@pytest.mark.parametrize(
    "style", ["docs", "running_sum", "untracked_scheduler", "epochs_from_zero"]
)
def test_a_checkpoint_of_version_1_gives_the_undisturbed_history(style, foreground):
    def kill_sweep(*_):
        raise Killed

    os.environ["FEEDLINE_CHECKPOINT_SECONDS"] = "always"
    whole, _ = sweep([style], [7], "whole")
    signal.signal(signal.SIGUSR2, kill_sweep)
    for name in dict.fromkeys(["docs", style]):
        Path("calls-0").unlink(missing_ok=True)
        with pytest.raises(SystemExit):
            sweep([name], [7], name)
    # Version 1 took a checkpoint at any batch, as this version does for the docs' loop.
    saved = unpack(Path("docs/trials/0/checkpoint.safetensors").read_bytes())
    own = unpack(saved["ranks"][0].tobytes())
    del saved["version"], saved["landing"], saved["earlier"], own["variables"]
    saved |= {"at": BATCH, "digest": None, "ranks": [as_array(pack(own))]}
    Path(style, "trials/0/checkpoint.safetensors").write_bytes(pack(saved))
    assert sweep([style], [7], style) == (whole, [0])


class Forgetful:
    """It seems to restore all of its attributes, so only a resume shows that it does not."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        vars(self).update(state)


def forgetting(trial):
    trial.track(loader=(loader := fl.Loader([1.0, 2.0, 3.0], 1)), sums=(sums := Forgetful()))
    for epoch in range(trial.step, 3):
        sums.total = 0
        for x in loader:
            sums.total += x.item()
            with Path("epochs").open("a") as epochs:
                epochs.write(str(epoch))
            if Path("epochs").stat().st_size == len("00011"):
                kill()
        trial.report(loss=sums.total)


def test_a_checkpoint_that_fails_the_comparison_gives_way_to_the_epochs(foreground, capfd):
    os.environ["FEEDLINE_CHECKPOINT_SECONDS"] = "always"
    options = {"metric": "loss", "mode": "min", "out": "run", "trials": 1}
    assert [row["loss"] for row in fl.sweep(forgetting, {}, **options).best["history"]] == [6, 6, 6]
    assert Path("epochs").read_text() == "00011" + "111222"
    said = " ".join(capfd.readouterr().err.split())
    assert "`sums.total` is not as it was" in said
    assert "goes back to an earlier one" in said


def counting(trial):
    """It never resets its file, so no call but the first begins as an undisturbed one."""
    loop_styles.LOG.calls = "own"
    for _ in range(trial.step, 3):
        trial.report(loss=(count := loop_styles.count_in_a_file()))
        if count == 2:
            kill()


def test_a_trial_that_is_misled_by_its_own_leftover_file_fails_with_the_fix(foreground):
    with pytest.raises(fl.FeedlineError, match=r"other values.*own-count.*Delete or rewrite"):
        fl.sweep(counting, {}, metric="loss", mode="min", out="run", trials=1)


class Watched(torch.Tensor):
    def to_dense(self):
        Path("hashed").touch()
        return super().to_dense()


@pytest.mark.parametrize(
    ("use", "seconds", "is_hashed"),
    [("options", "always", False), ("loader", "always", True), ("loader", "1000", False)],
)
def test_data_is_hashed_only_at_checkpoints_of_a_loop_that_reaches_it(
    foreground, use, seconds, is_hashed
):
    def by_options(trial):
        options, loader = SimpleNamespace(dataset="digits"), watched_loader(trial)
        for _ in range(trial.step, 2):
            for _ in loader:
                pass
            trial.report(loss=options.dataset.count("i") / len(loader.dataset))

    def by_loader(trial):
        loader = watched_loader(trial)
        for _ in range(trial.step, 2):
            for _ in loader:
                pass
            trial.report(loss=loader.dataset.extra[0])

    def watched_loader(trial):
        data = torch.utils.data.TensorDataset(torch.zeros(2))
        data.extra = torch.zeros(2).as_subclass(Watched)
        trial.track(loader=(loader := fl.Loader(data, 1)))
        return loader

    os.environ["FEEDLINE_CHECKPOINT_SECONDS"] = seconds
    function = by_options if use == "options" else by_loader
    fl.sweep(function, {}, metric="loss", mode="min", out="run", trials=1)
    assert Path("hashed").exists() == is_hashed


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
@pytest.mark.parametrize(
    ("name", "kept"), [("SIGKILL", [5, 4, 0]), ("SIGTERM", [6, 8, 0])], ids=["killed", "stopped"]
)
def test_real_signals_leave_the_undisturbed_history(name, kept):
    styles = ["progress_bars", "running_sum", "untracked_scheduler"]
    with Foreground().installed():
        whole, _ = sweep(styles, [6], "whole")
    os.environ.update(SIGNAL=name, FEEDLINE_CHECKPOINT_SECONDS="always")
    assert sweep(styles, [6], "run") == (whole, kept)
