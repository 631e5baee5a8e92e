import pytest
import torch
from torch import nn

from feedline.tabular.training.config import TrainConfig, TrialConfig
from feedline.tabular.training.fused.group import SUPPORTED_SETTINGS


class Convolution(nn.Module):
    """Has buffers, an embedding, a frozen layer, tied weights and an unused parameter."""

    def __init__(self, schema, out_features):
        super().__init__()
        self.motifs = nn.Sequential(nn.Conv1d(4, 3, 2, bias=False), nn.BatchNorm1d(3), nn.Tanh())
        self.sites = nn.Embedding(schema["site"].size, 3)
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.head = nn.Linear(3, out_features)
        self.unused = nn.Parameter(torch.zeros(2))

    def forward(self, dna, site, assay):
        features = self.motifs(dna.transpose(1, 2)).mean(2) + self.sites(site) + self.frozen(assay)
        return self.head(self.second(self.first(features).tanh()))


class OwnLoss(nn.Linear):
    def loss(self, output, labels, mask):
        errors = (output[:, 0] - labels["patchy"])[mask["patchy"]]
        return errors.square().mean() + 0.1 * self.weight.square().sum()


class Branching(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        return output if output.sum() > 0 else -output


class Unregistered(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.scale = torch.randn(in_features)

    def forward(self, x):
        return super().forward(x * self.scale)


class Assigning(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.register_buffer("level", torch.zeros(out_features))

    def forward(self, x):
        output = super().forward(x)
        if self.training:
            self.level = 0.9 * self.level + 0.1 * output.detach().mean(0)
        return output - self.level


class Counting(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x)


class Skipping(Counting):
    def forward(self, x):
        output = super().forward(x)
        return output if self.steps % 2 else x @ self.weight.T


class OwnFactor(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.factor = torch.rand(()).item()

    def loss(self, output, labels, mask):
        return self.factor * nn.functional.cross_entropy(output, labels["kind"])


class Attending(nn.Module):
    """Has attention with dropout, and draws in evaluation too."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.tokens, self.head = nn.Linear(in_features, 64), nn.Linear(32, out_features)
        self.attention = nn.TransformerEncoderLayer(32, 2, 32)

    def forward(self, x):
        features = self.attention(self.tokens(x).view(-1, 2, 32).transpose(0, 1)).mean(0)
        return self.head(features + torch.randn(features.shape, device=x.device))


def rates(name="Adam", **keywords):
    return [
        {"optimizer": {"name": name, "lr": lr, "weight_decay": decay, **keywords}}
        for lr, decay in [(0.002, 0.0), (0.01, 0.3), (0.005, 0.01)]
    ]


def assert_alike(first, second):
    for one, other in zip(first, second, strict=True):
        assert one.history
        assert one.unfused is other.unfused is None
        for mine, theirs in zip(one.history, other.history, strict=True):
            for name in ("train_loss", "val_loss"):
                assert mine[name] == pytest.approx(theirs[name], rel=1e-4)
        torch.testing.assert_close(one.weights, other.weights, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "variants",
    [
        *map(rates, ["Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam"]),
        rates("RMSprop", momentum=0.5, eps=1e-4),
        rates("SGD", momentum=0.9, nesterov=True),
    ],
    ids=lambda variants: variants[0]["optimizer"]["name"],
)
def test_a_fused_trial_follows_its_unfused_twin(train, variants):
    settings = {"params": {"width": 8}, "schedule": "cosine", "clip": 0.3}
    assert_alike(train(*variants, **settings, fuse=True), train(*variants, **settings))


@pytest.mark.parametrize(
    ("model", "labels"),
    [(None, ["kind", "price"]), (Convolution, ["kind", "patchy"]), (OwnLoss, ["patchy"])],
)
@pytest.mark.parametrize("sizes", [[100], [100, 130, 99]])
def test_folds_repeats_and_the_users_own_model_fuse_too(train, make_folds, model, labels, sizes):
    settings = {"model": model, "folds": make_folds(labels, sizes), "repeats": 2, "epochs": 2}
    variants = rates("SGD")
    assert_alike(train(*variants, **settings, fuse=True), train(*variants, **settings))


def test_dropout_does_not_depend_on_the_company(train):
    settings = {"params": {"dropout": 0.5}, "fuse": True}
    together = train(*rates(), **settings)
    assert_alike(together[2:], [train(**rates()[2], **settings, number=2)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_attention_and_draws_in_evaluation_fuse(train, device):
    for outcome in train(*rates(), model=Attending, epochs=1, device=device, fuse=True):
        assert outcome.unfused is None
        assert outcome.weights


def test_pruning_one_member_leaves_the_others_on_course(train):
    fused = train(*rates(), fuse=True, prune={0: 1})
    assert len(fused[0].history) == 1
    assert_alike(fused[1:], train(*rates())[1:])


def test_a_diverging_member_does_not_harm_the_others(train, make_folds):
    variants = [{"optimizer": {"name": "SGD", "lr": lr}} for lr in (0.01, 1e6, 0.02)]
    fused = train(*variants, folds=make_folds(["price"]), fuse=True)
    assert fused[1].failed.startswith("diverged")
    assert_alike(fused[::2], train(*variants, folds=make_folds(["price"]))[::2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_a_fused_job_goes_on_from_any_step_bit_for_bit(train, make_folds, name):
    settings = {"params": {"dropout": 0.2}, "folds": make_folds(sizes=[70, 100]), "epochs": 2}
    whole = train(*rates(name), **settings, fuse=True, checkpoint=True)
    for checkpoints in zip(*(outcome.checkpoints for outcome in whole), strict=True):
        resumed = train(*rates(name), **settings, fuse=True, resume=dict(enumerate(checkpoints)))
        assert [o.history[-1] for o in resumed] == [o.history[-1] for o in whole]


def test_members_with_checkpoints_from_different_steps_go_on_apart(train):
    whole = train(*rates(), fuse=True, checkpoint=True)
    resume = {0: whole[0].checkpoints[3], 1: whole[1].checkpoints[1]}
    assert_alike(train(*rates(), fuse=True, resume=resume), whole)


def test_bf16_fuses(train):
    fused, alone = (train(*rates(), precision="bf16", fuse=fuse)[0] for fuse in (True, False))
    assert fused.history[-1]["val_loss"] == pytest.approx(alone.history[-1]["val_loss"], rel=0.05)


@pytest.mark.parametrize(
    ("model", "variants", "reason"),
    [
        (Branching, rates(), "data-dependent control flow"),
        (Branching, rates(), "test_fused.py:"),
        (Unregistered, rates(), "no parameter or buffer"),
        (OwnFactor, rates(), "no parameter or buffer"),
        (Assigning, rates(), "assigns to level"),
        (Skipping, rates(), "in some steps only"),
        (Counting, [{"repeats": 2}] * 2, "would share steps"),
        (None, rates("Adafactor"), "Adafactor cannot keep the members apart"),
    ],
)
def test_what_cannot_be_vectorised_is_handed_back_with_the_reason(train, model, variants, reason):
    for outcome in train(*variants, model=model, fuse=True):
        assert reason in outcome.unfused
        assert outcome.failed is None


def test_a_setting_that_fusing_does_not_list_is_never_ignored(train, monkeypatch):
    class Smoothed(TrialConfig):
        smoothing: float = 0.0

    monkeypatch.setitem(TrainConfig.model_fields, "smoothing", Smoothed.model_fields["smoothing"])
    for outcome in train(*rates(), config_type=Smoothed, smoothing=0.1, fuse=True):
        assert outcome.unfused == "fusing does not support train.smoothing"
        assert not outcome.history
    for outcome in train(*rates(), config_type=Smoothed, smoothing=0.0, fuse=True):
        assert outcome.unfused is None
        assert outcome.weights


def test_fusing_lists_only_settings_that_exist():
    assert TrainConfig.model_fields.keys() >= SUPPORTED_SETTINGS
