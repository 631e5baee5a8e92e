from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from feedline import Table
from feedline.common.usercode import Code
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.events import Checkpointed, Completed, Failed, Notice, Reported, Restarted
from feedline.sweeps.runs.checkpoint import unpack
from feedline.sweeps.runs.timer import CheckpointTimer
from feedline.tabular.encoding.schema import Fold, Input, Label, Schema
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.runner import run_trials

INPUTS = {
    "dose": Input("dose", "number", "number", (), "dose?", flagged=True),
    "site": Input("site", "category", "category", (), "site?", classes=("a", "b")),
    "assay": Input("assay", "vector", "vector", (3,), "assay?"),
    "dna": Input("dna", "sequence", "sequence", (6, 4), "dna?", alphabet="ACGT"),
}
LABELS = {
    "kind": Label("kind", "category", "kind?", classes=("x", "y", "z"), counts=(5, 3, 2)),
    "price": Label("price", "number", "price?", mean=500.0, scale=20.0),
    "patchy": Label("patchy", "number", "patchy?", complete=False),
}


def rows(count, seed):
    random = np.random.default_rng(seed)
    assay = random.normal(size=(count, 3)).astype(np.float32)
    columns = {
        "dose": random.normal(size=count).astype(np.float32),
        "site": random.integers(2, 4, count, dtype=np.int32),
        "assay": assay,
        "dna": [random.integers(0, 5, n, dtype=np.uint8) for n in random.integers(2, 7, count)],
        "kind": np.digitize(assay[:, 0], [0, 0.85]),
        "price": assay[:, 1].copy(),
        "patchy": assay[:, 2].copy(),
    }
    columns |= {f"{name}?": np.zeros(count, bool) for name in columns}
    columns["dose?"], columns["patchy?"] = random.random((2, count)) < [[0.1], [0.5]]
    columns["patchy"][columns["patchy?"]] = 0
    return Table(columns)


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def make_folds():
    """Folds with these numbers of training rows, whose labels follow from the input `assay`."""

    def make(labels=("kind",), sizes=(150,), inputs=tuple(INPUTS)):
        schema = Schema({n: INPUTS[n] for n in inputs}, {n: LABELS[n] for n in labels})
        return [
            Fold(schema, rows(size, seed), rows(90, 100 + seed), rows(40, 200))
            for seed, size in enumerate(sizes)
        ]

    return make


@dataclass
class Outcome:
    history: list = field(default_factory=list)
    checkpoints: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    notices: list = field(default_factory=list)
    failed: str | None = None
    unfused: str | None = None


def timer_with(seconds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CHECKPOINT_SECONDS", seconds)
        return CheckpointTimer()


@pytest.fixture(scope="session")
def train(make_folds):
    """Trains a trial for each of `variants`, with the other settings in common."""

    def train(
        *variants,
        model=None,
        folds=None,
        fuse=False,
        resume=None,
        checkpoint=False,
        prune=None,
        device="cpu",
        config_type=TrialConfig,
        **settings,
    ):
        settings = {
            "epochs": 3,
            "batch_size": 32,
            "model": "test.py:Net" if model else "mlp",
        } | settings
        configs = [
            config_type(**{"number": n} | settings | v) for n, v in enumerate(variants or [{}])
        ]
        outcomes = {config.number: Outcome() for config in configs}
        stream = run_trials(
            configs,
            resume or {},
            folds or make_folds(),
            Code(objects={"test.py:Net": model}),
            DistributedContext(torch.device(device)),
            timer_with("always" if checkpoint else "inf"),
            fuse=fuse,
        )
        events = next(stream)
        while True:
            pruned = set()
            for event in events:
                outcome = outcomes[configs[0].number if isinstance(event, Notice) else event.trial]
                match event:
                    case Reported():
                        outcome.history.append(event.metrics)
                        if (prune or {}).get(event.trial) == event.step:
                            pruned.add(event.trial)
                    case Checkpointed():
                        outcome.checkpoints.append(event.content)
                    case Completed():
                        outcome.weights = [unpack(content) for content in event.weights]
                    case Failed():
                        outcome.failed = event.reason
                    case Restarted():
                        outcome.unfused = event.reason
                    case Notice():
                        outcome.notices.append(event.text)
            try:
                events = stream.send(pruned)
            except StopIteration:
                return list(outcomes.values()) if variants else outcomes[configs[0].number]

    return train
