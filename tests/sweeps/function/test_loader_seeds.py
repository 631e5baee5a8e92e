"""The default seeds of the loaders in a trial."""

import pytest
import torch
from inline_engine import WorkerKilled
from torch.utils.data import RandomSampler

import feedline as fl
from feedline.data.loader.seeds import TrialSeeds

pytestmark = pytest.mark.usefixtures("project", "foreground")


def order_of(loader):
    """Return the order of the rows as one number."""
    return int("".join(str(row) for batch in loader for row in batch.tolist()))


def make(**options):
    return fl.Loader(range(1, 10), 3, shuffle=True, **options)


def histories(function, out="run", **options):
    options = {"metric": "a", "mode": "min", "trials": 2, "pruner": "none", "jobs": 1} | options
    run = fl.sweep(function, {"x": {"uniform": [0, 1]}}, out=out, quiet=True, **options)
    trials = run.to_dict()["trials"]
    assert all(trial["state"] == "complete" for trial in trials), trials
    return [trial["history"] for trial in trials]


def test_trials_have_the_same_seeds_which_follow_from_the_sweeps():
    def function(trial):
        before = torch.get_rng_state()
        a, b = order_of(make()), order_of(make())
        assert torch.equal(before, torch.get_rng_state())
        trial.report(a=a, b=b, drawn=order_of(make(seed=None)))

    [first], [second] = histories(function)
    [other], _ = histories(function, "other", seed=1)
    assert (first["a"], first["b"]) == (second["a"], second["b"])
    assert len({first["a"], first["b"], other["a"], first["drawn"], second["drawn"]}) == 5


class Noisy:
    def __len__(self):
        return 6

    def __getitem__(self, row):
        return torch.rand(())


def test_trials_share_cached_rows_with_no_seed_given():
    data = fl.cached(Noisy())
    histories(lambda trial: sum(fl.Loader(data, 3, shuffle=True)).sum().item(), trials=3)
    assert (data.stats()["misses"], data.stats()["hits"]) == (6, 12)


def test_loaders_that_the_script_built_follow_the_sweeps_seed_too():
    def sweep(out):
        a, b = make(), make()
        return histories(lambda trial: trial.report(a=order_of(a), b=order_of(b)), out)

    found = sweep("run")
    assert found == sweep("again") == [found[0]] * 2
    assert found[0][0]["a"] != found[0][0]["b"]


def test_a_run_of_an_earlier_release_keeps_the_seed_0():
    sampler = RandomSampler(range(9), generator=torch.Generator())
    outside = [make(), fl.Loader(range(9), sampler=sampler)]
    with TrialSeeds(None).applied():
        before = torch.get_rng_state()
        loaders = [*outside, make(), fl.Loader(range(9), sampler=sampler)]
        assert [loader.state_dict()["seed"] for loader in loaders] == [0] * 4
        assert torch.equal(before, torch.get_rng_state())


def untracked(trial):
    trial.track(state=(state := {"sum": 0}))
    for epoch in range(trial.step, 4):
        note(epoch)
        state["sum"] += order_of(make())
        trial.report(a=state["sum"])
        trial.checkpoint()


def validation_built_anew(trial):
    trial.track(loader=(loader := make()), state=(state := {"sum": 0}))
    for epoch in range(trial.step, 4):
        for batch in loader:
            state["sum"] += batch[0].item()
        note(epoch)
        trial.report(a=state["sum"], b=order_of(make()))


def note(epoch):
    """Count the epoch in a file, where the sweep does not look for variables, and die once."""
    with open("epochs", "a") as file:  # noqa: PTH123
        file.write(str(epoch))
        if file.tell() == 7:
            raise WorkerKilled


@pytest.mark.parametrize("function", [untracked, validation_built_anew])
def test_a_loader_that_is_built_anew_in_each_epoch_resumes_exactly(function, monkeypatch, project):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    whole, killed = histories(function)
    assert killed == whole
    assert (project.folder / "epochs").read_text() == "0123" + "012" + "23"
