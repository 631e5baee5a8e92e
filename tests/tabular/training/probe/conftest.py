import inspect
from pathlib import Path

import numpy as np
import pytest

from feedline import Table
from feedline.common.usercode import Code
from feedline.tabular.encoding.schema import Fold, Input, Label, Schema
from feedline.tabular.training.config import TrialConfig

ROWS = 300
CODE = Code(Path(__file__).parent / "models")
INPUTS = {
    "age": Input("age", "number", "number", (), "age?"),
    "dose": Input("dose", "number", "number", (), "dose?"),
    "site": Input("site", "category", "category", (), "site?", classes=("a", "b", "c")),
    "assay": Input("assay", "vector", "vector", (6,), "assay?"),
    "dna": Input("dna", "sequence", "sequence", (20, 4), "dna?", alphabet="ACGT"),
}
LABELS = {
    "kind": Label("kind", "category", "kind?", classes=("x", "y", "z"), counts=(100, 100, 100)),
    "rare": Label("rare", "category", "rare?", classes=("no", "yes"), counts=(294, 6), positive=1),
    "price": Label("price", "number", "price?", mean=50.0, scale=9.0),
    **{f"task{n}": Label(f"task{n}", "number", f"task{n}?", complete=False) for n in range(10)},
}


@pytest.fixture(scope="session")
def table():
    random = np.random.default_rng(0)
    numbers = [name for name, column in (INPUTS | LABELS).items() if column.form == "number"]
    columns = {name: random.normal(size=ROWS).astype(np.float32) for name in numbers}
    columns |= {
        "site": random.choice([2, 3, 4], ROWS, p=[0.6, 0.39, 0.01]).astype(np.int32),
        "assay": random.normal(size=(ROWS, 6)).astype(np.float32),
        "dna": [random.integers(1, 5, n, dtype=np.uint8) for n in random.integers(9, 21, ROWS)],
        "kind": np.arange(ROWS) % 3,
        "rare": (np.arange(ROWS) % 50 == 0).astype(np.int64),
    }
    for name in INPUTS | LABELS:
        columns[f"{name}?"] = random.random(ROWS) < (0.9 if name.startswith("task") else 0)
    return Table(columns)


@pytest.fixture(scope="session")
def trial(table):
    """Makes the config, fold and code for a class in `models`, with the `labels` that it names."""

    def make(model, **settings):
        names = getattr(CODE.load(model), "labels", ["kind"]) if model else ["kind", "price"]
        schema = Schema(INPUTS, {name: LABELS[name] for name in names})
        config = TrialConfig(**{"epochs": 1, "batch_size": 32, "model": model or "mlp"} | settings)
        return config, Fold(schema, table, table, table), CODE

    return make


@pytest.fixture(scope="session")
def marked_line():
    """Finds the line of a class in `models` that ends in `# here`, as `file.py:7`."""

    def find(model):
        lines, first = inspect.getsourcelines(CODE.load(model))
        marked = [first + n for n, line in enumerate(lines) if line.endswith("# here\n")]
        return f"{model.partition(':')[0]}:{marked[0]}" if marked else None

    return find
