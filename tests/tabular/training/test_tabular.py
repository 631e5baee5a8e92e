from dataclasses import replace

import numpy as np
import pytest
import torch

from feedline.tabular.encoding.schema import Input, Label, Schema
from feedline.tabular.training.embeddings import NumberEmbeddings
from feedline.tabular.training.tabular import Tabular

ADAM = {"name": "AdamW", "lr": 0.02}
KIND = {"kind": Label("kind", "category", "kind?", classes=("x", "y"), counts=(89, 9))}


@pytest.fixture
def tabular(train, make_folds):
    """Trains the default model on three folds of slightly different sizes."""

    def tabular(*variants, labels=("kind",), sizes=(130, 129, 131), **settings):
        settings = {"params": {"width": 16}, "optimizer": ADAM, "epochs": 2, "ema": 0.9} | settings
        variants = [{"model": "tabular"} | variant for variant in variants or [{}]]
        return train(*variants, folds=make_folds(labels, sizes), **settings)

    return tabular


def schema_of(codes, flagged=False):
    classes = tuple(map(str, range(codes)))
    inputs = [
        Input("shop", "category", "category", (), "shop?", classes=classes),
        Input("dose", "number", "number", (), "dose?", flagged=flagged),
        Input("site", "category", "category", (), "site?", classes=classes[:2]),
    ]
    return Schema({column.name: column for column in inputs}, KIND)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sizes": [130]},
        {"sizes": [20, 19, 20]},
        {"labels": ["kind", "price", "patchy"], "loss_weights": {"price": 2}},
        {"precision": "bf16"},
        {"accumulate": 2, "batch_size": 16},
        {"optimizer": {"name": "LBFGS", "max_iter": 3, "line_search_fn": "strong_wolfe"}},
        pytest.param(
            {"optimizer": {"name": "Muon", "lr": 0.02}},
            marks=pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="new in torch 2.9"),
        ),
        {"optimizer": {"name": "RMSprop", "lr": 0.005}, "clip": 1, "balance": True},
        {"augment": {"assay": [{"name": "noise", "std": 0.05}]}, "blocks": 16, "repeats": 2},
        {"schedule": "one_cycle", "validate_every": 3, "patience": 4},
        {"loss": {"name": "CrossEntropyLoss", "label_smoothing": 0.1}},
        {"params": {"width": [16, 8], "dropout": 0, "bins": 2, "frequency": 0}},
    ],
    ids=str,
)
def test_it_learns_under_every_train_setting(tabular, settings):
    (trial,) = tabular(**{"epochs": 6} | settings)
    assert trial.failed is None
    assert trial.history[-1]["train_loss"] < 0.9 * trial.history[0]["train_loss"]


def test_folds_that_train_as_one_learn_what_each_learns_alone(tabular, monkeypatch):
    settings = {"params": {"width": 16, "dropout": 0}, "optimizer": {"name": "SGD", "lr": 0.1}}
    batched = tabular(**settings, checkpoint=True)
    monkeypatch.setattr("feedline.tabular.training.runner.batches_its_folds", lambda *_: False)
    apart = tabular(**settings, checkpoint=True)
    assert b"stacks" in batched[0].checkpoints[0]
    assert b"stacks" not in apart[0].checkpoints[0]
    torch.testing.assert_close(batched[0].weights, apart[0].weights, rtol=1e-3, atol=1e-5)


def test_fused_trials_learn_what_each_learns_alone(tabular):
    rates = [{"optimizer": {"name": "SGD", "lr": lr}} for lr in (0.02, 0.1)]
    for fused, alone in zip(tabular(*rates, fuse=True), tabular(*rates), strict=True):
        assert fused.weights
        torch.testing.assert_close(fused.weights, alone.weights, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("sizes", [[70], [70, 69]])
def test_a_trial_goes_on_from_any_step_bit_for_bit(tabular, sizes):
    (whole,) = tabular(sizes=sizes, checkpoint=True)
    assert len(whole.checkpoints) >= 3
    for checkpoint in whole.checkpoints:
        (resumed,) = tabular(sizes=sizes, resume={0: checkpoint})
        assert not resumed.notices
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_folds_with_other_categories_and_flags_have_one_shape_and_read_their_own_columns():
    folds = [schema_of(60), schema_of(40, flagged=True)]
    models = [Tabular(schema, folds, width=4).eval() for schema in folds]
    first, second = ({k: v.shape for k, v in model.state_dict().items()} for model in models)
    assert first == second
    for model, schema in zip(models, folds, strict=True):
        assert set(model.columns.tolist()) == set(range(schema.in_features))
        matrix = torch.randn(5, model.in_features)
        assert torch.equal(model(matrix), model(matrix[:, : schema.in_features]))


def test_it_takes_one_row_or_several_batch_dimensions():
    model = Tabular(schema_of(3)).eval()
    matrix = torch.randn(6, model.in_features)
    torch.testing.assert_close(model(matrix[0]), model(matrix)[0])
    torch.testing.assert_close(model(matrix.view(2, 3, -1)), model(matrix).view(2, 3, 2))


def test_it_starts_from_the_shares_of_the_classes():
    model = Tabular(schema_of(3))
    assert model.layers[-1].bias.softmax(0).tolist() == pytest.approx([0.9, 0.1])


def test_thousands_of_numbers_get_no_embeddings():
    dose = schema_of(3).inputs["dose"]
    inputs = {str(index): replace(dose, name=str(index)) for index in range(2000)}
    assert Tabular(Schema(inputs, KIND)).layers[0].in_features == 2000


@pytest.mark.parametrize(
    "values",
    [np.zeros(50), np.r_[np.zeros(49), 1e30], np.arange(50) % 2, np.linspace(0, 1e-30, 50)],
)
def test_any_column_of_numbers_gets_finite_embeddings_even_far_outside_it(values):
    embeddings = NumberEmbeddings(1, bins=8, frequency=0.3)
    embeddings.fit(torch.tensor(values, dtype=torch.float32)[None])
    squashed, embedded = embeddings(torch.tensor([[0, 1, -3e38, 3e38]]))
    assert squashed.abs().max() <= 3.001
    assert embedded.isfinite().all()


def test_a_column_of_mostly_zeros_spends_its_bins_on_the_other_values():
    embeddings = NumberEmbeddings(1, bins=8, frequency=0.3)
    embeddings.fit(torch.cat([torch.zeros(950), torch.linspace(1, 2, 50)])[None])
    assert embeddings.bin_slopes.count_nonzero() == 8
