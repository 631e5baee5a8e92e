import subprocess
import sys
from unittest import mock

import pytest
import torch

from feedline.errors import ExperimentError
from feedline.tabular.training import optimizers
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.optimizers import build_optimizer, optimizer_settings, scheduled_rate

# SparseAdam takes sparse gradients only.
DENSE = [
    name
    for name in torch.optim.__all__
    if name[0].isupper() and name not in ("Optimizer", "SparseAdam")
]


@pytest.fixture(params=["unchanged", "gone", "with other arguments", "with another result"])
def private_kernel(request, monkeypatch):
    """Shows the optimizers a torch whose private Adam kernels are as the parameter says."""
    shown = mock.Mock(wraps=torch)
    for name in ("_fused_adam_", "_fused_adamw_"):
        if request.param == "gone":
            delattr(shown, name)
        elif request.param == "with other arguments":
            setattr(shown, name, lambda: None)
        elif request.param == "with another result":
            setattr(shown, name, lambda *arguments, **keywords: None)
    shown.float32 = torch.float32
    monkeypatch.setattr(optimizers, "torch", shown)
    optimizers._fused_adam.cache_clear()
    for decoupled in (False, True):
        _, is_public = optimizers._fused_adam(decoupled=decoupled)
        assert is_public == (request.param != "unchanged")
    yield
    optimizers._fused_adam.cache_clear()


@pytest.mark.parametrize("name", DENSE)
def test_every_optimizer_of_torch_trains_and_resumes(train, name):
    keywords = {"max_iter": 2, "lr": 0.1} if name == "LBFGS" else {}
    settings = {"optimizer": {"name": name, **keywords}, "params": {"width": 8}, "epochs": 2}
    whole = train(**settings, checkpoint=True)
    assert whole.history[1]["train_loss"] < whole.history[0]["train_loss"]
    assert train(**settings, resume={0: whole.checkpoints[2]}).history == whole.history


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_the_direct_adam_gives_the_results_of_torchs_class(name, private_kernel):
    keywords = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.2}
    ours, theirs = (torch.linspace(-1, 1, 9).requires_grad_() for _ in range(2))
    direct = build_optimizer(
        TrialConfig(epochs=1, batch_size=1, optimizer={"name": name, **keywords}), [ours]
    )
    reference = getattr(torch.optim, name)([theirs], fused=True, **keywords)
    for _ in range(5):
        ours.grad, theirs.grad = ours.detach().sin(), theirs.detach().sin()
        direct.step(lambda: None, 1.0)
        reference.step()
    assert torch.equal(ours, theirs)


@pytest.mark.slow
def test_adam_does_not_import_torchs_compiler():
    script = """
import sys, torch
from feedline.tabular.training.optimizers import DirectAdam
weight = torch.ones(3)
weight.grad = torch.ones(3)
DirectAdam("AdamW", {}, [weight]).step(lambda: None, 1.0)
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_keyword_reaches_only_the_optimizers_that_take_it():
    def settings(name, keyword):
        optimizer = {"name": name, keyword: 0.9}
        return optimizer_settings(
            TrialConfig(
                epochs=1, batch_size=1, optimizer=optimizer, optimizer_names=["Adam", "SGD"]
            )
        )

    assert settings("SGD", "momentum") == ("SGD", {"momentum": 0.9})
    assert settings("Adam", "momentum") == ("Adam", {})
    with pytest.raises(ExperimentError, match="Did you mean 'momentum'"):
        settings("SGD", "momentun")


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("cosine", lambda sgd: torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 40)),
        ("one_cycle", lambda sgd: torch.optim.lr_scheduler.OneCycleLR(sgd, 1.0, 40)),
    ],
)
def test_schedules_follow_those_of_torch(schedule, scheduler):
    sgd = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = scheduler(sgd)
    for step in range(40):
        assert scheduled_rate(schedule, step, 40) == pytest.approx(sgd.param_groups[0]["lr"])
        sgd.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("schedule", "warmup", "rates"),
    [
        ("linear", 0, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ("linear", 2, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("none", 0.25, [0, 0.5, 1, 1, 1, 1]),
        ("cosine", 0.5, [0, 1 / 3, 2 / 3, 1, 0.75, 0.25]),
        ("linear", 10, [0, 0.1, 0.2, 0.3, 0.4, 0.5]),
        ("one_cycle", 3, [0.04, 0.52, 1, 0.75, 0.25, 0]),
    ],
)
def test_the_rate_rises_over_the_warmup_and_then_follows_the_schedule(schedule, warmup, rates):
    found = [scheduled_rate(schedule, step, 6, warmup) for step in range(6)]
    assert found == pytest.approx(rates, abs=1e-5)


@pytest.mark.parametrize("steps", range(1, 8))
def test_one_cycle_stays_in_range_over_very_few_steps(steps):
    assert all(0 < scheduled_rate("one_cycle", step, steps) <= 1 for step in range(steps))


def test_the_direct_adam_skips_a_parameter_in_the_steps_without_its_gradient(private_kernel):
    ours, theirs = ([torch.ones(3).requires_grad_() for _ in range(2)] for _ in range(2))
    direct = build_optimizer(TrialConfig(epochs=1, batch_size=1, optimizer={"name": "AdamW"}), ours)
    reference = torch.optim.AdamW(theirs, fused=True)
    for step in range(4):
        for first, second in (ours, theirs):
            first.grad, second.grad = first.detach().sin(), torch.ones(3) if step % 2 else None
        direct.step(lambda: None, 1.0)
        reference.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
