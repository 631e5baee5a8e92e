import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from feedline import Table
from feedline.sweeps.runs.checkpoint import unpack
from feedline.tabular.encoding.schema import Fold

ADAM = {"name": "Adam", "lr": 0.02}


class Noisy(nn.Module):
    """Draws from every global generator, and has buffers."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(in_features, 8),
            nn.BatchNorm1d(8),
            nn.Dropout(0.2),
            nn.Linear(8, out_features),
        )

    def forward(self, x):
        return self.layers(x + self.training * 0.1 * (random.random() + np.random.rand()))


class Spy(nn.Module):
    def __init__(self, out_features, seen):
        super().__init__()
        self.layer, self.seen = nn.Linear(3, out_features), seen

    def forward(self, assay, dose):
        if self.training:
            self.seen.append(assay.clone())
        return self.layer(assay)


def test_a_category_and_a_number_are_learnt(train, make_folds):
    folds = make_folds(["kind", "price"], [600], ["assay"])
    last = train(folds=folds, optimizer=ADAM, epochs=6).history[-1]
    assert last["val_kind_accuracy"] > 0.9
    assert last["val_price_r2"] > 0.9
    assert last["val_loss"] == pytest.approx(last["val_kind_loss"] + last["val_price_loss"])


def test_errors_of_a_number_are_in_its_own_units(train, make_folds):
    last = train(folds=make_folds(["price"])).history[-1]
    assert last["val_rmse"] == pytest.approx(20 * last["val_loss"] ** 0.5, rel=1e-4)


def test_a_trial_depends_on_its_number_and_not_on_what_ran_before(train):
    first, second = train({}, {}, model=Noisy)
    assert train(model=Noisy, number=1).history == second.history != first.history


def test_all_trials_see_the_same_rows_in_the_same_order(train, make_folds):
    first, second = [], []
    train({"params": {"seen": first}}, {"params": {"seen": second}}, model=Spy, epochs=2)
    assert torch.equal(torch.cat(first), torch.cat(second))
    stored = sorted(make_folds()[0].train["assay"][:, 0])
    assert sorted(torch.cat(first[:5])[:, 0].tolist()) == stored
    assert not torch.equal(first[0], first[5])


@pytest.mark.parametrize(("rows", "sizes"), [(65, [32, 32]), (66, [32, 32, 2])])
def test_a_last_batch_of_one_row_is_skipped(train, make_folds, rows, sizes):
    seen = []
    train(model=Spy, params={"seen": seen}, epochs=1, folds=make_folds(sizes=[rows]))
    assert list(map(len, seen)) == sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": ADAM, "schedule": "one_cycle", "clip": 0.5, "ema": 0.9},
        {"optimizer": {"name": "SGD", "lr": 0.1, "momentum": 0.9}, "balance": True},
        {"repeats": 2, "augment": {"dna": [{"name": "mask", "probability": 0.3}]}},
        {"accumulate": 2, "batch_size": 12, "validate_every": 2, "warmup": 3, "schedule": "linear"},
        {"shuffle_labels": True, "blocks": 16, "precision": "bf16"},
    ],
)
def test_a_trial_goes_on_from_any_step_bit_for_bit(train, make_folds, settings):
    settings = {"model": Noisy, "epochs": 2, "folds": make_folds(sizes=[70, 100])} | settings
    whole = train(**settings)
    paused = train(**settings, checkpoint=True)
    assert paused.history == whole.history
    assert len(paused.checkpoints) >= 10
    for checkpoint in paused.checkpoints:
        resumed = train(**settings, resume={0: checkpoint})
        assert resumed.history == whole.history[-len(resumed.history) :]
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_the_moving_average_is_validated_and_kept_and_leaves_the_training_alone(train):
    settings = {"optimizer": ADAM, "epochs": 1, "batch_size": 10}
    plain, averaged = train(**settings), train(**settings, ema=0.7, checkpoint=True)
    steps = [unpack(content)["cohort"]["learners"][0]["model"] for content in averaged.checkpoints]
    expected = steps[0]["output.weight"]
    for taken, weights in enumerate([*steps[1:], *plain.weights], 2):
        expected = expected.lerp(weights["output.weight"], max(0.3, 4 / (taken + 3)))
    torch.testing.assert_close(averaged.weights[0]["output.weight"], expected)
    assert averaged.history[0]["train_loss"] == plain.history[0]["train_loss"]
    assert averaged.history[0]["val_loss"] != plain.history[0]["val_loss"]


def test_a_truncated_checkpoint_is_explained_and_costs_only_time(train):
    whole = train(checkpoint=True)
    resumed = train(resume={0: whole.checkpoints[7][:-9]})
    assert "checkpoint of trial 0" in resumed.notices[0]
    assert "cut short" in resumed.notices[0]
    assert resumed.history == whole.history


def test_the_weights_kept_are_those_of_the_best_epoch(train):
    settings = {"optimizer": ADAM, "shuffle_labels": True}
    long = train(**settings, epochs=8)
    best = int(np.argmin([metrics["val_loss"] for metrics in long.history]))
    assert best < 7
    short = train(**settings, epochs=best + 1)
    torch.testing.assert_close(long.weights, short.weights, rtol=0, atol=0)


def test_patience_ends_a_trial_that_no_longer_improves(train):
    history = train(optimizer=ADAM, shuffle_labels=True, epochs=30, patience=2).history
    assert np.argmin([metrics["val_loss"] for metrics in history]) == len(history) - 3


def test_balance_draws_each_class_about_equally_often(train, make_folds):
    seen = []
    train(model=Spy, params={"seen": seen}, balance=True, folds=make_folds(sizes=[1000]))
    classes = np.digitize(torch.cat(seen)[:, 0], [0, 0.85])
    assert np.bincount(classes) / len(classes) == pytest.approx([1 / 3] * 3, abs=0.03)


def test_a_trial_that_diverges_fails_and_the_next_one_runs(train, make_folds):
    wild, tame = ({"optimizer": {"name": "SGD", "lr": lr}} for lr in (1e6, 0.01))
    diverged, sound = train(wild, tame, folds=make_folds(["price"]))
    assert diverged.failed.startswith("diverged")
    assert not diverged.weights
    assert sound.weights


def test_a_pruned_trial_trains_no_further(train):
    outcome = train(prune={0: 1})
    assert (len(outcome.history), outcome.weights) == (1, [])


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", [False, True])
def test_a_gpu_follows_the_cpu_to_rounding_error(train, fuse):
    on_cpu, on_gpu = (train(device=device, fuse=fuse).history[-1] for device in ("cpu", "cuda:0"))
    assert on_gpu["val_loss"] == pytest.approx(on_cpu["val_loss"], rel=1e-3)


def test_a_mean_over_no_labelled_rows_is_not_blamed_on_the_rate_alone(train, make_folds):
    class Net(torch.nn.Linear):
        def loss(self, output, labels, mask):
            return (output[:, 0] - labels["patchy"])[mask["patchy"]].abs().mean()

    outcome = train(model=Net, folds=make_folds(["patchy"]), batch_size=2)
    assert "no row with the label 'patchy'" in outcome.failed


def test_an_input_named_labels_is_padded_as_any_other(train, make_folds):
    def renamed(table):
        return Table({"labels" if name == "dna" else name: table[name] for name in table.columns})

    [fold] = make_folds(inputs=("dna",))
    column = replace(fold.schema.inputs["dna"], name="labels")
    schema = replace(fold.schema, inputs={"labels": column})
    other = Fold(schema, *map(renamed, (fold.train, fold.validation, fold.test)))
    assert train(folds=[other], epochs=1).history == train(folds=[fold], epochs=1).history
