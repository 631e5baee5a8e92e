import copy
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import feedline as fl
from feedline.errors import ArgumentError, ModelError

pytestmark = pytest.mark.filterwarnings("error")

X, CLASSES, VALUES = torch.linspace(-2, 2, 20).view(5, 4), torch.arange(5) % 3, torch.arange(5.0)


def mlp(outputs=3, *last):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs), *last)


def twice(loss):
    loss.backward()
    loss.backward()


MISTAKES = {
    "layer 0 (Linear) expects 4 features, but got 3": (mlp(), lambda m: m(X[:, :3])),
    "Flatten each row first": (mlp(), lambda m: m(X.view(5, 2, 2))),
    "has float32 weights, but got float64": (mlp(), lambda m: m(X.double())),
    "torch.as_tensor": (mlp(), lambda m: m(np.zeros((5, 4)))),
    "layer 1 (BatchNorm1d) got a batch of one row": (mlp(), lambda m: m(X[:1])),
    "Add the dimension of channels": (nn.Conv2d(1, 2, 3), lambda m: m(torch.ones(5, 8, 8))),
    "Put them second with .movedim(-1, 1)": (nn.Conv2d(3, 2, 3), lambda m: m(X.new(5, 8, 8, 3))),
    "Use BatchNorm1d": (nn.BatchNorm2d(4), lambda m: m(X)),
    "takes indices 0 to 1, but got 2": (nn.Embedding(2, 4), lambda m: m(CLASSES)),
    "[5, 1] against [5]": (mlp(1), lambda m: F.mse_loss(m(X), VALUES)),
    "'-' broadcasts": (mlp(1), lambda m: VALUES - m(X)),
    "'==' broadcasts": (mlp(), lambda m: m(X).argmax(1, keepdim=True) == CLASSES),
    "for 2 classes, but the target holds the class 2": (
        mlp(2),
        lambda m: nn.CrossEntropyLoss()(m(X), CLASSES),
    ),
    "for a single class": (mlp(1), lambda m: F.cross_entropy(m(X), CLASSES * 0)),
    ".squeeze(1)": (mlp(), lambda m: F.cross_entropy(m(X), CLASSES[:, None])),
    "result of a softmax": (mlp(3, nn.Softmax(1)), lambda m: F.cross_entropy(m(X), CLASSES)),
    "result of a sigmoid": (
        mlp(1, nn.Sigmoid()),
        lambda m: F.binary_cross_entropy_with_logits(m(X).squeeze(1), VALUES / 5),
    ),
    "Use BCEWithLogitsLoss": (mlp(4), lambda m: F.binary_cross_entropy(m(X) - 99, X.sigmoid())),
    "already held NaN values": (mlp(), lambda m: m(X.log()).sum().backward()),
    "needs a loss of one value": (mlp(), lambda m: m(X).backward()),
    "depends on no trainable parameter": (mlp(), lambda m: m(X).detach().sum().backward()),
    "whose graph has been freed": (mlp(), lambda m: twice(m(X).sum())),
    "names dimension 2, but [5, 3] has 2": (mlp(), lambda m: m(X).mean(2)),
    "position 3 in dimension 1": (mlp(), lambda m: m(X)[:, 3]),
    "needs a mask of [5]": (mlp(), lambda m: m(X)[CLASSES[:4] > 0]),
    "takes codes 0 to 1, but got 2": (mlp(), lambda m: F.one_hot(CLASSES, 2)),
    "torch.bmm takes two tensors of 3": (mlp(), lambda m: torch.bmm(m(X), X)),
    "needs floating-point values": (mlp(), lambda m: CLASSES.mean()),
}


@pytest.mark.parametrize("expected", MISTAKES)
def test_a_mistake_in_the_users_loop_is_explained_at_its_line(expected):
    model, step = MISTAKES[expected]
    with pytest.raises(ModelError, match=re.escape(expected)) as caught, fl.explain(model):
        step(model)
    assert re.match(r"test_context\.py:\d+: ", str(caught.value))


def test_a_batch_on_another_device_is_explained():
    model = nn.Linear(4, 2)
    expected = r"has its weights on cpu, but got \[5, 4\] on meta"
    with pytest.raises(ModelError, match=expected), fl.explain(model):
        model(X.to("meta"))


def test_torchs_own_error_is_the_cause():
    model = mlp()
    with pytest.raises(ModelError) as caught, fl.explain(model):
        model(X.T)
    assert "cannot be multiplied" in str(caught.value.__cause__)


def test_an_error_that_is_not_about_tensors_passes_unchanged():
    with pytest.raises(KeyError), fl.explain(mlp()):
        {}["label"]


def test_parameters_without_a_gradient_get_a_warning_at_the_end():
    model = mlp()
    expected = r"No gradient reaches 0\.weight, 0\.bias, 1\.weight"
    with pytest.warns(UserWarning, match=expected) as caught, fl.explain(model):
        model[2](model[:2](X).detach()).sum().backward()
    assert caught[0].filename == __file__


def train(model):
    optimizer = torch.optim.Adam(model.parameters())
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(X), CLASSES).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    with torch.inference_mode():
        return model.eval()(X)


def test_training_comes_to_the_same_result_inside_it():
    model = mlp(3, nn.Dropout())
    with fl.explain(model):
        twin, watched = copy.deepcopy(model), train(model)
    assert watched.equal(train(twin))


def test_sound_uses_of_torch_raise_no_alarm():
    model = mlp(5).eval()
    with fl.explain(model):
        similarities = model(X) @ model(X).T
        loss = F.cross_entropy(similarities, torch.arange(5))
        loss += F.kl_div(model(X).log_softmax(1), X.new_ones(5, 5) / 5, reduction="batchmean")
        loss += (model(X) * VALUES).mean() + (model(X)[:, :1] - model(X)[:, 0]).abs().mean()
        loss += torch.sparse.mm(torch.eye(5).to_sparse(), model(X)).sum()
        loss.backward()
        per_row = torch.vmap(torch.func.grad(lambda row: model(row[None]).sum()))(X)
    assert per_row.shape == X.shape


def test_a_compiled_model_is_explained():
    model = torch.compile(mlp(), backend="eager")
    with pytest.raises(ModelError, match="expects 4 features"), fl.explain(model):
        model(X.T)


def test_other_threads_are_left_alone():
    model = mlp(1)
    with fl.explain(model), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: model(X) - VALUES).result().shape == (5, 5)


def test_a_class_in_place_of_a_model_is_refused():
    with pytest.raises(ArgumentError, match="needs an instance"), fl.explain(nn.Linear):
        pass
