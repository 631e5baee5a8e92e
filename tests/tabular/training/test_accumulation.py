import pytest
import torch
from torch import nn

SGD = {"name": "SGD", "lr": 0.2}


class OwnLoss(nn.Linear):
    def loss(self, output, labels, mask):
        return nn.functional.cross_entropy(output, labels["kind"]) + self.weight.square().sum()


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (["kind", "patchy"], {"clip": 0.5, "loss_weights": {"patchy": 2}}),
        (["kind"], {"loss": {"name": "CrossEntropyLoss", "weight": [0, 1, 5]}}),
        (["kind"], {"model": OwnLoss, "warmup": 0.3, "schedule": "cosine"}),
    ],
)
def test_a_step_has_the_gradient_of_all_its_rows(train, make_folds, labels, settings):
    shared = {"folds": make_folds(labels, [77]), "optimizer": SGD, "params": {}, "epochs": 2}
    settings = shared | settings
    whole, parts = train(**settings, batch_size=30), train(**settings, batch_size=3, accumulate=10)
    assert len(parts.history) == 2
    for one, other in zip(whole.history, parts.history, strict=True):
        assert other["train_loss"] == pytest.approx(one["train_loss"], rel=1e-5)
    torch.testing.assert_close(parts.weights, whole.weights)


@pytest.mark.parametrize(
    ("size", "rows", "sizes"), [(8, 25, [8, 8, 4, 5]), (2, 7, [2, 2, 3]), (1, 4, [1, 1, 1, 1])]
)
def test_the_model_sees_small_batches_and_no_lone_last_row(train, make_folds, size, rows, sizes):
    seen = []

    class Net(nn.Linear):
        def forward(self, x):
            if self.training:
                seen.append(len(x))
            return super().forward(x)

    train(model=Net, folds=make_folds(sizes=[rows]), epochs=1, batch_size=size, accumulate=2)
    assert seen == sizes


def test_trials_that_accumulate_are_not_fused(train):
    for outcome in train({}, {}, accumulate=2, fuse=True):
        assert outcome.unfused == "fusing does not support train.accumulate"
