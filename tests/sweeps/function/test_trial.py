"""What a function can do with its trial, rightly and wrongly."""

import math
import random
import re
import sys
from itertools import islice
from pathlib import Path

import loops
import numpy as np
import pytest
import torch
from torch import nn

import feedline as fl
from feedline.errors import ArgumentError, WorkFailed
from feedline.sweeps.search.queue import TrialQueue

TRAIN = {"space": loops.SPACE, "trials": 3, "start_with": loops.EACH_ORDER, "sampler": "random"}


def test_a_returned_number_is_a_whole_objective(sweep):
    run = sweep(lambda trial: (trial.params["x"] - 2) ** 2, {"x": {"uniform": [-9, 9]}}, trials=40)
    assert run.best["params"]["x"] == pytest.approx(2, abs=0.3)
    assert run.best["history"] == [{"step": 1, "loss": (run.best["params"]["x"] - 2) ** 2}]


def test_a_trial_has_its_constants_its_seed_and_its_device(sweep):
    def function(trial):
        drawn = random.random(), np.random.rand(), torch.rand(()).item()
        random.seed(trial.seed), np.random.seed(trial.seed), torch.manual_seed(trial.seed)
        assert drawn == (random.random(), np.random.rand(), torch.rand(()).item())
        assert isinstance(trial, fl.Trial)
        assert fl.Loader([0]).device == trial.device
        return {"loss": trial.number, "seed": trial.seed, "width": trial.params["net"]["width"]}

    run = sweep(function, {"net": {"width": {"int": [3, 3]}, "act": "relu"}}, trials=2)
    assert run.best["params"] == {"net": {"width": 3, "act": "relu"}}
    assert run.trials["net.width"].to_list() == run.trials["width"].to_list() == [3, 3]
    assert run.trials["seed"].n_unique() == 2


def test_only_reports_with_the_metric_count_and_the_state_is_the_best_ones(sweep):
    def function(trial):
        model, counters = nn.Linear(1, 1, bias=False), {}
        trial.track(model=model, counters=counters)
        for step, recall in enumerate([0.5, math.nan, 0.75, 0.25]):
            nn.init.constant_(model.weight, step)
            counters["step"] = step
            trial.report(**{"train/loss": np.float32(step)})
            trial.report(recall=torch.tensor([recall]))

    run = sweep(function, metric="recall", mode="max")
    assert run.best["metrics"] == {"recall": 0.75}
    assert run.best["history"][2:4] == [{"step": 3, "train/loss": 1}, {"step": 4, "recall": None}]
    assert (run.state("model")["weight"].item(), run.state("counters")) == (2, {"step": 2})
    with pytest.raises(ArgumentError, match="Did you mean 'model'"):
        run.state("modle")


def test_pruning_passes_except_exception_and_spares_the_last_step(sweep):
    def function(trial):
        for step in range(1, 6):
            try:
                trial.report(loss=trial.number if step == trial.params["at"] else -step)
            except Exception:
                Path("caught").touch()
            Path(f"{trial.number}-{step}").touch()

    run = sweep(function, {"at": {"choice": [1, 5]}}, steps=5, trials=9, pruner=None)
    states = dict(run.trials.filter(run.trials["number"] > 2).select("at", "state").rows())
    assert states == {1: "pruned", 5: "complete"}
    for number, steps in run.trials.filter(state="pruned").select("number", "steps").rows():
        assert not Path(f"{number}-{steps}").exists()
    assert not Path("caught").exists()


def test_a_bare_except_does_not_undo_pruning(sweep):
    def function(trial):
        for _ in range(5):
            try:  # noqa: SIM105
                trial.report(loss=trial.number)
            except BaseException:
                pass

    run = sweep(function, steps=5, trials=2, pruner="asha")
    assert run.trials.select("state", "steps").rows() == [("complete", 5), ("pruned", 1)]


def swallowing(trial):
    try:
        trial.report(loss=torch.zeros(3))
    except Exception:
        return 1.0


def unsaveable(trial):
    trial.track(state={"file": sys.stdin})
    trial.report(loss=1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda trial: None, r"reported nothing\. Call trial\.report\(loss=\.\.\.\)"),
        (lambda trial: "0.5", "reported nothing, and returned a str"),
        (lambda trial: trial.report(los=1), r"never reported 'loss'\. Did you mean 'los'"),
        (lambda trial: math.nan, "diverged: loss is not finite"),
        (lambda trial: trial.report({"loss": 1}), r"as trial\.report\(\*\*metrics\)"),
        (lambda trial: trial.track(best=3), r"test_trial\.py:\d+: trial\.track got best of type"),
        (lambda t: t.track(loader=torch.utils.data.DataLoader([0])), r"Use fl\.Loader"),
        (swallowing, r"'loss' is a Tensor of shape \[3\]"),
        (unsaveable, "at 'state/file', which cannot be saved"),
        (lambda trial: sys.exit(0), r"test_trial\.py:\d+: .* SystemExit\(0\)\. Return"),
        (lambda trial: trial.params["lr"], r"test_trial\.py:\d+: .*KeyError: 'lr'"),
    ],
)
def test_a_misuse_fails_the_trial_with_the_fix(sweep, function, reason):
    with pytest.raises(WorkFailed, match=reason):
        sweep(function)


class Viewing(nn.Linear):
    def forward(self, x):
        return super().forward(x).view(32, -1)


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.Linear(16, 1)), torch.sum),
        (lambda: Viewing(4, 3), torch.sum),
        (lambda: nn.Linear(4, 3), lambda y: nn.functional.cross_entropy(y, torch.zeros(6).long())),
    ],
)
def test_a_shape_error_has_the_explanation_of_explain(sweep, model, loss):
    def function(trial):
        trial.track(model=(net := model()))
        return loss(net(torch.zeros(5, 4)))

    with pytest.raises(fl.FeedlineError) as explained, fl.explain(net := model()):
        loss(net(torch.zeros(5, 4)))
    with pytest.raises(WorkFailed):
        sweep(function)
    lines, expected = fl.Run("run").trials["error"][0].splitlines(), str(explained.value)
    assert lines[0].partition(": ")[2] in expected
    assert lines[-1] == expected.splitlines()[-1]


def test_the_first_trials_failing_alike_stop_the_sweep_and_the_mended_function_starts_anew(sweep):
    space = {"x": {"uniform": [0, 1]}}
    with pytest.raises(WorkFailed, match=r"(?s)first 5 trials all failed.*KeyError.*replay\(0\)"):
        sweep(lambda trial: trial.params["y"], space, trials=50)
    assert len(fl.Run("run").trials) == 5
    run = sweep(lambda trial: trial.params["x"], space, trials=6)
    assert run.trials["state"].to_list() == ["complete"] * 6


def test_failures_that_one_value_may_explain_do_not_stop_the_sweep(sweep):
    space = {"divisor": {"choice": [0, 1]}, "x": {"int": [1, 6]}}
    run = sweep(lambda trial: 1 / trial.params["divisor"], space, sampler="grid", trials=None)
    assert run.trials["state"].to_list() == ["failed"] * 6 + ["complete"] * 6


def test_quick_failures_do_not_stop_the_sweep_while_an_earlier_trial_runs(sweep, monkeypatch):
    held = []

    def take(queue, running_jobs, take=TrialQueue.take):
        """Trial 0 has begun, but says nothing until six others have failed."""
        if not queue.study.trials:
            held.extend(take(queue, running_jobs))
        return [held.pop()] if held and queue.study.finished == 6 else take(queue, running_jobs)

    monkeypatch.setattr(TrialQueue, "take", take)
    run = sweep(lambda trial: [0.5][trial.number], trials=8, sampler="random")
    assert run.trials["state"].to_list() == ["complete"] + ["failed"] * 7


def in_pieces(sweep, foreground, function, events, **options):
    """Sweep with a checkpoint at each safe point, ending like a killed driver after `events`."""
    for _ in range(60):
        foreground.reports_left = events
        try:
            return sweep(function, out="pieces", **options)
        except SystemExit:
            continue
    raise AssertionError("It makes no progress.")


@pytest.fixture
def constantly(monkeypatch):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("events", [3, 4])
def test_a_resume_from_any_batch_changes_no_bit(sweep, foreground, constantly, outcome, events):
    function = fl.with_parameters(loops.train, data=loops.data())
    sweep(function, **TRAIN)
    in_pieces(sweep, foreground, function, events, **TRAIN)
    assert outcome("pieces") == outcome("run")
    assert sum(bool(job.checkpoints) for job in foreground.history) > 6


def habitual(trial):
    habit, schedulers = trial.params["habit"], torch.optim.lr_scheduler
    weight, seen, zero = nn.Parameter(torch.ones(())), [], torch.zeros(())
    optimizer = torch.optim.SGD([weight], 0.1)
    phases = [schedulers.LinearLR(optimizer), schedulers.MultiStepLR(optimizer, [1])]
    scheduler = schedulers.SequentialLR(optimizer, phases, [2])
    loader = fl.Loader(torch.arange(3.0), 1, shuffle=True, repeat=habit == "endless")
    state = {"held": [weight, seen], ("replaced", 0): zero, "same": zero}
    trial.track(optimizer=optimizer, scheduler=scheduler, loader=loader, state=state)
    target, batches = torch.rand(()), iter(loader)

    def learn(x):
        optimizer.zero_grad()
        (weight * x - target).square().sum().backward()
        optimizer.step()
        seen.append(x.item())
        state["replaced", 0] = state["replaced", 0] + x

    for _ in range(trial.step, 4):
        if habit == "endless":
            for x in islice(batches, 2):
                learn(x)
        else:
            for x in loader:
                learn(x)
        second = torch.cat(list(loader))[0] if habit == "second pass" else 0
        trial.report(loss=weight + second, seen=len(seen), total=state["replaced", 0] + zero)
        scheduler.step()


@pytest.mark.parametrize("habit", ["plain", "endless", "second pass"])
def test_a_resume_keeps_what_the_function_holds_and_comes_back_to_its_place(
    sweep, foreground, constantly, capsys, habit
):
    options = {"space": {"habit": habit}, "sampler": "random"}
    whole = sweep(habitual, **options)
    pieces = in_pieces(sweep, foreground, habitual, 3 if habit == "plain" else 6, **options)
    assert pieces.to_dict() == whole.to_dict()
    assert pieces.state("state")["replaced", 0] == whole.state("state")["replaced", 0]
    assert any(job.checkpoints for job in foreground.history)
    warnings = capsys.readouterr().err
    assert "starts over" not in warnings
    assert ("a resumed call comes to" in warnings) == (habit == "second pass")


@pytest.mark.parametrize("habit", ["islice", "next", "current", "peek"])
def test_a_pass_that_is_left_early_resumes_or_says_why_not(
    sweep, foreground, constantly, capsys, habit
):
    def function(trial):
        trial.track(loader=(loader := fl.Loader(torch.arange(4.0), 1, shuffle=True)))
        if habit in ("next", "peek"):
            next(iter(loader)) if habit == "next" else loader.peek()
        for _ in range(trial.step, 3):
            if habit == "islice":
                for x in islice(loader, 2):  # noqa: B007
                    pass
            else:
                for x in loader:  # noqa: B007
                    if loader.current.step % 2:
                        break
            trial.report(loss=x)

    whole = sweep(function).to_dict()
    assert ("cannot resume" in capsys.readouterr().err) == (habit in ("islice", "next"))
    foreground.reports_left = 5
    with pytest.raises(SystemExit):
        sweep(function, out="broken")
    assert sweep(function, out="broken").to_dict() == whole


@pytest.mark.parametrize("by_epoch", [False, True])
def test_several_reports_in_an_epoch_need_the_loaders_epoch(sweep, constantly, capsys, by_epoch):
    def by_the_epoch(trial):
        trial.track(loader=(loader := fl.Loader(torch.arange(2.0), 1)))
        for _ in range(loader.epoch, 2):
            for x in loader:
                trial.report(loss=x)

    def by_the_step(trial):
        trial.track(loader=(loader := fl.Loader(torch.arange(2.0), 1)))
        for _ in range(trial.step, 2):
            for x in loader:
                trial.report(loss=x)

    sweep(by_the_epoch if by_epoch else by_the_step, sampler="random")
    assert ("range(loader.epoch, epochs)" in " ".join(capsys.readouterr().err.split())) != by_epoch


@pytest.mark.slow
def test_each_trial_compiles_its_model(sweep):
    def backend(graph, inputs):
        Path("graphs").open("a").write(".")  # noqa: SIM115
        return graph

    def function(trial):
        model = nn.Sequential(*(nn.Tanh() for _ in range(trial.number + 1)))
        with torch._dynamo.config.patch(recompile_limit=1):
            return torch.compile(model, backend=backend)(torch.zeros(()))

    sweep(function, trials=2, sampler="random")
    assert Path("graphs").read_text() == ".."


def test_explicit_checkpoints_resume_and_an_early_report_is_not_doubled(
    sweep, foreground, constantly
):
    def function(trial):
        trial.report(initial=0)
        trial.track(state=(state := {"epoch": 0}))
        while state["epoch"] < 4:
            Path("epochs").open("a").write(".")  # noqa: SIM115
            trial.report(loss=random.random())
            state["epoch"] += 1
            trial.checkpoint()

    whole = sweep(function).to_dict()
    assert in_pieces(sweep, foreground, function, 3, trials=1).to_dict() == whole
    assert len(Path("epochs").read_text()) < 4 + 8


def test_a_resume_that_never_comes_to_its_batch_starts_over(sweep, foreground, constantly, capsys):
    def function(trial):
        trial.track(loader=(loader := fl.Loader([1.0, 2.0], 1)), state=(state := {"epoch": 0}))
        while state["epoch"] < 2:
            state["epoch"] += 1  # In the last epoch, the restored count already ends the loop.
            trial.report(loss=sum(loader) / state["epoch"])

    foreground.reports_left = 4
    with pytest.raises(SystemExit):
        sweep(function)
    assert [row["loss"] for row in sweep(function).best["history"]] == [3, 1.5]
    assert "did not come back" in capsys.readouterr().err


def unaware(trial):
    loader = fl.Loader({"x": [1.0, 2.0]}, 1)
    trial.track(loader=loader)
    for _ in range(3):
        trial.report(loss=sum(batch["x"] for batch in loader) * random.random())


@pytest.mark.parametrize(
    ("function", "warns"), [(unaware, True), (lambda t: [t.report(loss=1) for _ in "abcde"], False)]
)
def test_a_trial_that_cannot_resume_starts_over_and_its_history_is_not_doubled(
    sweep, foreground, constantly, capsys, function, warns
):
    whole = sweep(function).to_dict()
    foreground.reports_left = 4
    with pytest.raises(SystemExit):
        sweep(function, out="broken")
    assert sweep(function, out="broken").to_dict() == whole
    assert ("cannot resume" in capsys.readouterr().err) == warns


def test_a_checkpoint_that_no_longer_fits_starts_the_trial_over(
    sweep, foreground, constantly, capsys
):
    def function(trial, width):
        trial.track(model=nn.Linear(1, width))
        for _ in range(trial.step, 3):
            trial.report(loss=width)
            trial.checkpoint()

    foreground.reports_left = 2
    with pytest.raises(SystemExit):
        sweep(fl.with_parameters(function, width=1))
    run = sweep(fl.with_parameters(function, width=2), accept_changes=True)
    assert [row["loss"] for row in run.best["history"]] == [2, 2, 2]
    assert "it does not fit model" in capsys.readouterr().err


def counting(trial):
    state = {"total": 0}
    trial.track(state=state)
    for _ in range(trial.step, 6):
        state["total"] += 1
        trial.report(loss=1 / state["total"])
        trial.checkpoint()


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (lambda text: "".join(text.splitlines(True)[:2]), "ahead of the journal"),
        (  # As an earlier release wrote it, without checksums.
            lambda text: re.sub(r', "crc32": "\w+"', "", text).replace(
                '"loss": 0.5', '"loss": 0.4'
            ),
            "not those in the journal",
        ),
    ],
)
def test_a_checkpoint_must_agree_with_the_journal(
    sweep, foreground, constantly, capfd, damage, warning
):
    foreground.reports_left = 8
    with pytest.raises(SystemExit):
        sweep(counting)
    journal = Path("run/journal.jsonl")
    journal.write_text(damage(journal.read_text()))
    history = sweep(counting).to_dict()["best"]["history"]
    assert [row["loss"] for row in history] == [1 / total for total in range(1, 7)]
    assert warning in capfd.readouterr().err


def test_a_resume_makes_the_best_trials_damaged_state_again(sweep):
    run, path = sweep(counting), Path("run/trials/0/weights-0.safetensors")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(b", 6]", b", 5]"))
    with pytest.raises(fl.FeedlineError, match=r"checksum.*resume the sweep"):
        run.state("state")
    assert sweep(counting).state("state") == {"total": 6}
