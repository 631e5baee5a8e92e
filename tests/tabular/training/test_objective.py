import pytest
import torch
from torch import nn

from feedline.errors import ExperimentError
from feedline.tabular.training.batches import Batch
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.objective import TrialLoss

ADAM = {"name": "Adam", "lr": 0.02}


@pytest.fixture
def objective(make_folds):
    def objective(labels, model=None, **settings):
        labels = make_folds(labels)[0].schema.labels
        return TrialLoss(
            TrialConfig(epochs=1, batch_size=32, **settings), labels, model, torch.device("cpu")
        )

    return objective


@pytest.mark.parametrize(
    "loss",
    [
        "NLLLoss",
        "KLDivLoss",
        "BCELoss",
        "BCEWithLogitsLoss",
        "SoftMarginLoss",
        "MultiMarginLoss",
        "MultiLabelMarginLoss",
        "MSELoss",
        {"name": "CrossEntropyLoss", "label_smoothing": 0.1, "weight": [1, 1.5, 2]},
    ],
    ids=str,
)
def test_a_category_is_learnt_from_logits_with_any_loss(train, make_folds, loss):
    folds = make_folds(sizes=[400], inputs=["assay"])
    history = train(loss=loss, folds=folds, optimizer=ADAM, epochs=5).history
    assert max(metrics["val_accuracy"] for metrics in history) > 0.85


def test_a_missing_label_is_left_out_of_its_own_loss_only(objective):
    labels = {"price": torch.tensor([1.0, 3.0]), "patchy": torch.tensor([2.0, 0.0])}
    present = {"price": torch.tensor([True, True]), "patchy": torch.tensor([True, False])}
    output = {"price": torch.zeros(2, 1), "patchy": torch.tensor([0.0, 99.0])}
    weighted = objective(["price", "patchy"], loss={"patchy": "L1Loss"}, loss_weights={"price": 3})
    terms = weighted.terms(output, Batch(2, {}, labels, present))
    assert terms == {"price": 5, "patchy": 2}
    assert weighted.total(terms) == 17


def test_the_models_own_loss_replaces_the_default(train, make_folds):
    class Net(nn.Linear):
        def loss(self, output, labels, mask):
            return (output[:, 0] - labels["patchy"])[mask["patchy"]].abs().sum() * 0 + 7

    last = train(model=Net, folds=make_folds(["patchy"])).history[-1]
    assert (last["train_loss"], last["val_loss"]) == (7, 7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "HuberLos"}, "Did you mean 'HuberLoss'"),
        ({"loss": "CrossEntropyLoss"}, "does not compare one output with a number"),
        ({"loss": "PoissonNLLLoss"}, "standardize: false"),
        ({"loss": {"name": "HuberLoss", "delt": 1}}, "Did you mean 'delta'"),
        ({"loss": {"name": "L1Loss", "reduction": "sum"}}, "means over rows"),
        ({"loss_weights": {"prize": 2}}, "Did you mean 'price'"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(objective, settings, message):
    with pytest.raises(ExperimentError, match=message):
        objective(["price"], **settings)
