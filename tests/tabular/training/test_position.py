import pytest
import torch
from torch import nn

from feedline.tabular.training.config import TrialConfig


class Counted(nn.Linear):
    """Notes how many steps it has taken whenever it is validated."""

    def __init__(self, in_features, out_features, notes):
        super().__init__(in_features, out_features)
        self.steps, self.notes = 0, []
        notes.append(self.notes)

    def forward(self, x):
        self.steps += self.training
        if not self.training:
            self.notes.append(self.steps)
        return super().forward(x)


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (4, [[4, 6], [4, 10]]),
        (3, [[3, 6], [3, 10]]),
        (2, [[2, 4, 6], [2, 4, 10]]),
        (50, [[6], [10]]),
        (None, [[3, 6], [5, 10]]),
    ],
)
def test_folds_validate_equally_often_and_at_their_end(train, make_folds, every, expected):
    notes, folds = [], make_folds(sizes=[70, 150])
    settings = {"epochs": 2, "batch_size": 32, "validate_every": every}
    outcome = train(model=Counted, params={"notes": notes}, folds=folds, **settings)
    assert notes == expected
    assert len(outcome.history) == len(expected[0]) == TrialConfig(**settings).validations(folds, 1)
    assert outcome.weights


def test_validating_changes_nothing_that_is_learnt(train):
    by_epoch, by_step = train(schedule="linear"), train(schedule="linear", validate_every=1)
    for epoch, metrics in enumerate(by_epoch.history):
        steps = by_step.history[5 * epoch : 5 * epoch + 5]
        assert steps[-1]["val_loss"] == metrics["val_loss"]
        assert sum(step["train_loss"] for step in steps) / 5 == pytest.approx(metrics["train_loss"])


def test_patience_counts_validations(train):
    frozen = {"name": "SGD", "lr": 0}
    assert len(train(optimizer=frozen, epochs=1, validate_every=1, patience=2).history) == 3


def test_fused_trials_warm_up_validate_and_resume_as_single_ones_do(train, make_folds):
    rates = [{"optimizer": {"name": "SGD", "lr": lr}} for lr in (0.1, 0.03)]
    settings = {"model": nn.Linear, "folds": make_folds(sizes=[70, 100]), "epochs": 2}
    settings |= {"validate_every": 2, "warmup": 2, "schedule": "linear"}
    fused = train(*rates, **settings, fuse=True, checkpoint=True)
    for one, other in zip(fused, train(*rates, **settings), strict=True):
        assert len(one.history) == 3
        for mine, theirs in zip(one.history, other.history, strict=True):
            assert mine["val_loss"] == pytest.approx(theirs["val_loss"], rel=1e-4)
    for checkpoints in zip(*(outcome.checkpoints for outcome in fused), strict=True):
        resumed = train(*rates, **settings, fuse=True, resume=dict(enumerate(checkpoints)))[1]
        assert resumed.history == fused[1].history[-len(resumed.history) :]
        torch.testing.assert_close(resumed.weights, fused[1].weights, rtol=0, atol=0)
