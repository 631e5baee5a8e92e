import ast
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from feedline.errors import ExperimentError, ModelError
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.runs.timer import CheckpointTimer
from feedline.tabular.training.probe import explain_failure, probe
from feedline.tabular.training.runner import run_trials

CPU = torch.device("cpu")


def models(file, attribute=None):
    """The classes of a file in `models`, or those of them that set or inherit `attribute`."""
    found = []
    for node in ast.parse((Path(__file__).parent / "models" / file).read_text()).body:
        if isinstance(node, ast.ClassDef):
            assigned = [part.targets[0].id for part in node.body if isinstance(part, ast.Assign)]
            inherits = f"{file}:{ast.unparse(node.bases[0])}" in found
            if attribute in (None, *assigned) or inherits:
                found.append(f"{file}:{node.name}")
    return found


def remarks(arguments):
    found = probe(*arguments, device=CPU)
    return [*found.notices, *found.doubts.values()]


def refusal(arguments, kind=ModelError, **options):
    with pytest.raises(kind) as caught:
        probe(*arguments, device=CPU, **options)
    return str(caught.value)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("model", models("shapes.py", "says") + models("silent.py", "says"))
def test_a_broken_model_is_explained_at_its_line(model, trial, marked_line):
    *_, code = arguments = trial(model)
    message = refusal(arguments)
    for part in (*code.load(model).says, marked_line(model) or ""):
        assert part in message
    assert "Traceback" not in message


def test_a_shape_error_shows_the_line_the_shapes_so_far_and_a_fix(trial):
    assert refusal(trial("shapes.py:WrongFlattenedSize")).splitlines() == [
        "shapes.py:28: head (Linear) expects 160 features, but got 72 in [7, 72].",
        "    return self.head(self.features(dna.transpose(1, 2)).flatten(1))  # here",
        "Shapes so far, from dna [7, 20, 4], age [7]:",
        "    shapes.py:28  transpose  [7, 20, 4] -> [7, 4, 20]",
        "    features.0    Conv1d     [7, 4, 20] -> [7, 8, 18]",
        "    features.1    ReLU       [7, 8, 18] -> [7, 8, 18]",
        "    features.2    MaxPool1d  [7, 8, 18] -> [7, 8, 9]",
        "    shapes.py:28  flatten    [7, 8, 9] -> [7, 72]",
        "    head          Linear     [7, 72] -> fails",
        "Likely fix: Build it with in_features=72, or feed it 160 features. "
        "It is built at shapes.py:25.",
    ]


@pytest.mark.parametrize("model", models("silent.py", "warns"))
def test_what_may_be_meant_is_told(model, trial):
    *_, code = arguments = trial(model)
    [text] = remarks(arguments)
    assert code.load(model).warns in text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [None, *models("sound.py")])
def test_a_sound_model_raises_no_alarm(model, trial):
    assert remarks(trial(model)) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"optimizer": {"name": "AdamW", "lr": 1e30}, "clip": 1.0},
        {"optimizer": {"name": "LBFGS"}},
        {"loss": {"kind": "NLLLoss", "price": "HuberLoss"}},
        {"loss": {"kind": "BCELoss"}, "balance": True},
        {"loss": {"kind": "KLDivLoss"}, "batch_size": 1},
        {"loss": "MSELoss", "params": {"dropout": 0.5}},
        {"augment": {"dna": [{"name": "crop", "length": 8}]}},
    ],
    ids=str,
)
def test_sound_settings_raise_no_alarm(settings, trial):
    assert remarks(trial(None, **settings)) == []


def test_a_probe_describes_the_model(trial):
    found = pickle.loads(pickle.dumps(probe(*trial("sound.py:Embeddings"), device=CPU)))
    assert [*map(str, found.inputs + found.labels)] == [
        "site: int64 [B]",
        "age: float32 [B]",
        "age_missing: bool [B]",
        "price: float32 [B]",
    ]
    assert (found.parameters, found.own_loss) == (5 * 4 + 7, False)
    assert probe(*trial("sound.py:FocalLoss"), device=CPU).own_loss


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 1), (3, 2)])
def test_a_batch_of_one_row_may_not_reach_batch_norm(batch_size, workers, trial):
    arguments = trial("sound.py:NormalisedMlp", batch_size=batch_size)
    message = refusal(arguments, ExperimentError, workers=workers)
    assert message.startswith(f"train.batch_size is {batch_size}")
    assert "layer 1 (BatchNorm1d) got a batch of one row" in message
    assert f"at least {2 * workers}" in message


def test_one_row_may_reach_a_batch_norm_over_positions(trial):
    assert remarks(trial("sound.py:ConvNet", batch_size=1)) == []


def test_a_data_parallel_trial_may_have_no_idle_parameter(trial):
    assert "No gradient" in refusal(trial("silent.py:TemplateLayerKept"), workers=2)


def test_a_softmax_is_found_under_mixed_precision(trial):
    assert "a softmax" in refusal(trial("silent.py:Softmax", precision="bf16"))


def test_an_optimizer_that_cannot_step_is_named(trial):
    message = refusal(trial(None, optimizer={"name": "SparseAdam"}), ExperimentError)
    assert message.startswith("train.optimizer: SparseAdam cannot take a step")


def test_a_probe_leaves_the_generators_and_hooks_as_they_were(trial):
    before = random.getstate(), torch.get_rng_state().tolist()
    probe(*trial("sound.py:NormalisedMlp"), device=CPU)
    refusal(trial("shapes.py:FixedInputWidth"))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert not torch.nn.modules.module._has_any_global_hook()


def test_findings_are_read_without_torch():
    script = "import sys, feedline.tabular.training.findings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("shapes.py:WrongFlattenedSize", "expects 160 features, but got 72 in [32, 72]"),
        ("shapes.py:CatOfNumbers", "Use torch.stack"),
        ("shapes.py:MisspeltAttribute", "no attribute 'haed'"),
        ("shapes.py:ChangedInPlace", "changed in place"),
        ("shapes.py:HeadsThatDoNotDivide", "divisible by num_heads"),
        ("silent.py:TooManyClasses", "'kind' has 3 classes"),
    ],
)
def test_a_failed_trial_is_explained_in_one_paragraph(model, expected, trial, marked_line):
    config, fold, code = trial(model)
    [[failed]] = run_trials([config], {}, [fold], code, DistributedContext(), CheckpointTimer())
    reason = failed.reason
    assert reason.startswith(marked_line(model) or "forward")
    assert expected in reason
    assert "\n" not in reason


def test_running_out_of_memory_points_to_the_batch_size(trial):
    reason = explain_failure(torch.OutOfMemoryError("CUDA out of memory"), *trial(None), "cuda:0")
    assert "Memory ran out on cuda:0 at a batch size of 32" in reason
