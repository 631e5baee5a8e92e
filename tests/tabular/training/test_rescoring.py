import pytest
import torch

from feedline.tabular.encoding.schema import Label
from feedline.tabular.training.objective import _ADAPTERS, _label_loss
from feedline.tabular.training.rescoring import outputs_for

LABELS = {
    "category": Label("y", "category", "missing", classes=("a", "b", "c")),
    "number": Label("y", "number", "missing"),
    "multilabel": Label("y", "multilabel", "missing", classes=("a", "b", "c")),
}


@pytest.mark.parametrize(("form", "name"), [(f, n) for f in _ADAPTERS for n in _ADAPTERS[f]])
def test_the_outputs_give_the_prediction_and_are_a_models_own_for_its_own(form, name):
    loss = _label_loss(LABELS[form], name, 1.0, torch.device("cpu"))
    shape = (2, 50) if form == "number" else (2, 50, 3)
    own, other = 2 * torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
    predict = loss.adapter.prediction
    mean = 0.3 * predict(own) + 0.7 * predict(other)
    same, mixed = outputs_for(loss, torch.stack([predict(own), mean]), own)
    torch.testing.assert_close(same, own)
    torch.testing.assert_close(predict(mixed), mean)
    assert outputs_for(loss, predict(500 * own.clamp(max=0.1))[None], own).isfinite().all()
