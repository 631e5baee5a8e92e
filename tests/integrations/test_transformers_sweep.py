"""A Hugging Face Trainer as a sweep's trial."""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch

import feedline as fl
from feedline.sweeps.events import Reported

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]

STEPS = 12  # Three epochs of four steps, the last of which is short.


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(2, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


class Rows(torch.utils.data.Dataset):
    """Its rows are augmented by the global generator, or else by one of its own."""

    def __init__(self, own_generator=False):
        self.own = random.Random(0) if own_generator else None

    def __len__(self):
        return 14

    def __getitem__(self, index):
        noise = self.own.random() if self.own else torch.rand(()).item()
        return {"x": torch.tensor([index / 14, noise]), "labels": index / 7}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Rows()[index] for index in range(14))


def train(trial):
    import transformers as hf  # Not at the top, since every collection of the tests would wait.

    from feedline.integrations.transformers import LoaderMixin, ReportCallback

    class Watcher(hf.TrainerCallback):
        def __init__(self):
            self.rates = []

        def on_epoch_begin(self, args, state, control, model, **_):
            model.layers[0].bias.data += 0.01 * torch.randn(8)

        def on_step_end(self, args, state, control, lr_scheduler, **_):
            self.rates.append(lr_scheduler.get_last_lr()[0])
            if state.is_world_process_zero:
                with Path("steps").open("a") as steps:
                    steps.write(".")
            if Path(f"die-{state.global_step}").exists() and not state.is_world_process_zero:
                Path(f"die-{state.global_step}").unlink()
                os._exit(1)

    class Trainer(*[LoaderMixin] * trial.params.get("mixin", False), hf.Trainer):
        pass

    arguments = {
        "per_device_train_batch_size": 2 // fl.topology().world_size,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "learning_rate": trial.params.get("lr", 0.05),
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 3,
    } | trial.params.get("arguments", {})
    args = hf.TrainingArguments("output", report_to="none", disable_tqdm=True, **arguments)
    callbacks = [ReportCallback(trial), watcher := Watcher()]
    if args.load_best_model_at_end:  # It ends the training after the third evaluation.
        callbacks.append(hf.EarlyStoppingCallback(2, early_stopping_threshold=100))
    data = Stream() if trial.params.get("stream") else Rows(trial.params.get("own_generator"))
    held_out = {"a": Rows(), "b": Rows()} if trial.params.get("several") else Rows()
    trainer = Trainer(Net(), args, train_dataset=data, eval_dataset=held_out, callbacks=callbacks)
    if trial.params.get("baseline"):
        trial.report(before=trainer.evaluate()["eval_loss"])
    loss = trainer.train(trial.params.get("checkpoint")).training_loss
    weights = fl.all_gather(sum(each.sum().item() for each in trainer.model.parameters()))
    assert len(set(weights)) == 1
    if trial.params.get("summary", True):
        last = trainer.evaluate(Rows())["eval_loss"]
        trial.report(mean=loss, weights=weights[0], rates=sum(watcher.rates), last=last)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")

    def sweep(space, out="run", function=train, **options):
        defaults = {"metric": "epoch", "mode": "max", "trials": 1, "pruner": "none"}
        return fl.sweep(function, space, out=out, **defaults | options)

    return sweep


def outcome(folder):
    """The history and the weights. The Trainer's own log, which is kept too, has timings."""
    run = fl.Run(folder)
    return run.to_dict(), {name: each.tolist() for name, each in run.state("model").items()}


def steps_trained():
    steps = len(Path("steps").read_text())
    Path("steps").unlink()
    return steps


def killed(sweep, foreground, space, events):
    foreground.reports_left = events
    with pytest.raises(SystemExit):
        sweep(space)


BY_STEPS = {"eval_strategy": "steps", "eval_steps": 3}
BEST = BY_STEPS | {"save_strategy": "steps", "save_steps": 3, "load_best_model_at_end": True}


@pytest.mark.parametrize(
    ("space", "reports"),
    [
        ({}, 3),
        ({"mixin": True, "baseline": True}, 4),
        ({"stream": True, "arguments": {"eval_strategy": "no"}}, 4),
        ({"stream": True, "mixin": True, "arguments": BY_STEPS}, 4),
        ({"several": True, "arguments": BY_STEPS | {"eval_on_start": True}}, 5),
        ({"arguments": BEST}, 3),
    ],
    ids=str,
)
def test_a_killed_trial_continues_with_the_undisturbed_history(
    sweep, foreground, capsys, space, reports
):
    whole = sweep(space, "whole")
    assert len(whole.best["history"]) == reports + 1
    assert whole.state("model").keys() == Net().state_dict().keys()
    steps, lost = steps_trained(), 0
    for events in (3, 4, 2, 2):  # In the middle of an epoch, at its start and at its end.
        killed(sweep, foreground, space, events)
        # A report precedes its checkpoint, so a kill at a report loses the one step before it.
        lost += isinstance(foreground.last_event, Reported)
    sweep(space)
    assert outcome("run") == outcome("whole")
    assert steps_trained() == steps + lost
    assert "cannot" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("space", "cause"),
    [({"own_generator": True}, "gave other batches"), ({"arguments": BEST}, "which is gone")],
    ids=str,
)
def test_a_trial_that_cannot_continue_exactly_starts_over(sweep, foreground, capsys, space, cause):
    sweep(space, "whole")
    killed(sweep, foreground, space, 9)
    shutil.rmtree("output")
    sweep(space)
    assert outcome("run") == outcome("whole")
    assert cause in " ".join(capsys.readouterr().err.split())


def test_a_pruned_trial_trains_no_further(sweep, foreground):
    space = {"lr": {"choice": [0.05, 0.04, 0.03, 0.06, 0.045, 1e-6]}, "summary": False}
    options = {"metric": "eval_loss", "mode": "min", "sampler": "grid", "pruner": "asha"}
    trials = sweep(space, trials=6, steps=3, **options).to_dict()["trials"]
    assert (trials[0]["state"], trials[-1]["state"]) == ("complete", "pruned")
    assert steps_trained() == 4 * sum(len(trial["history"]) for trial in trials) < 6 * STEPS


@pytest.mark.parametrize("mixin", [False, True])
def test_the_pruner_is_told_the_rows_of_each_report(sweep, foreground, mixin):
    space = {"mixin": mixin, "summary": False, "arguments": BY_STEPS}
    killed(sweep, foreground, space, 6)
    [record] = sweep(space)._results.study.trials.values()
    assert (record.rows, record.reports_in_pass) == ([12, 22, 32, 42], True)


def test_two_workers_train_one_model_and_survive_a_death(
    sweep, monkeypatch, pytestconfig, frameworks_python
):
    monkeypatch.setattr("sys.executable", frameworks_python.path)
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    options = {"sampler": "grid", "trials": 2, "jobs": 1, "resources": {"workers": 2, "gpus": 0}}
    space = {"mixin": {"choice": [False, True]}}
    whole = sweep(space, "whole", **options).to_dict()
    assert [trial["state"] for trial in whole["trials"]] == ["complete"] * 2
    assert {trial["history"][2]["epoch"] for trial in whole["trials"]} == {3}
    assert steps_trained() == 2 * STEPS
    Path("die-7").touch()
    assert sweep(space, **options).to_dict() == whole
    assert 2 * STEPS <= steps_trained() <= 2 * STEPS + 2
    assert not Path("die-7").exists()


def train_twice(trial):
    train(trial)
    train(trial)


def test_what_it_cannot_follow_is_refused_with_the_fix(sweep, foreground):
    with pytest.raises(fl.FeedlineError, match="to the last Trainer alone"):
        sweep({"arguments": BEST}, "twice", train_twice)
    with pytest.raises(fl.FeedlineError, match="Leave out resume_from_checkpoint"):
        sweep({"checkpoint": "output/trial-0/checkpoint-3"})


def with_own_callback(trial):
    import transformers as hf

    class Report(hf.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            trial.report(epoch=state.epoch)

    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 3}
    args = hf.TrainingArguments("output", report_to="none", disable_tqdm=True, **options)
    trainer = hf.Trainer(Net(), args, None, Rows(), Rows(), callbacks=[Report()])
    trainer.train(trial.params.get("start") or any(Path().glob("output/checkpoint-*")))


def test_a_trainer_that_resumes_by_itself_is_refused_but_not_a_starting_point(sweep, foreground):
    foreground.reports_left = 2
    with pytest.raises(SystemExit):
        sweep({}, function=with_own_callback)
    with pytest.raises(fl.FeedlineError, match="Leave out resume_from_checkpoint, and add Report"):
        sweep({}, function=with_own_callback)
    shutil.move("output/checkpoint-2", "base")
    run = sweep({"start": "base"}, "from base", with_own_callback)
    assert [row["epoch"] for row in run.best["history"]] == [2, 3]
