import datetime
import subprocess
import sys
import threading
from textwrap import dedent

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from torch.utils.data import Subset, TensorDataset

import feedline as fl
from feedline.data.sharing.identity import Digests

SOURCE = """
import torch
SCALE, UNUSED = 2, 5

class Net(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return x * SCALE if x in {"a", "b", "c"} else 7

def train(trial, rate=0.1):
    return Net()(trial)
"""


def changed(before, now):
    return sorted(name for name in before | now if before.get(name) != now.get(name))


def parts_of(source):
    variables = {"__name__": "__main__"}
    exec(dedent(source), variables)
    return Digests(function=variables["train"]).parts


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("import torch", "# A comment.\n\nimport torch", []),
        ("2, 5", "2, 6", []),
        ("2, 5", "3, 5", ["SCALE"]),
        ("else 7", "else 8", ["the code of Net.forward"]),
        ("0.1", "0.2", ["the code of train"]),
    ],
)
def test_an_edit_changes_the_part_that_it_is_in(old, new, named):
    assert changed(parts_of(SOURCE), parts_of(SOURCE.replace(old, new))) == named


def test_another_process_finds_the_same_digests():
    source = SOURCE.replace("import torch", "").replace("torch.nn.Module", "")
    source = source.replace("@torch.no_grad()", "")
    script = f"{source}\nfrom feedline.data.sharing.identity import Digests\n"
    script += "print(Digests(function=train).parts)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == (
        f"{parts_of(source)}\n"
    )


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (lambda n: np.arange(6).reshape(2, 3).T * n, True),
        (lambda n: {"x": [torch.full((3,), n, dtype=torch.bfloat16)]}, True),
        (lambda n: fl.Table({"x": [n, 2]}), True),
        (lambda n: fl.Loader({"x": [n, 2]}), True),
        (lambda n: pd.DataFrame({"x": [0.5], "text": ["a" * n]}), True),
        (lambda n: pd.Series([0], index=[n]), True),
        (lambda n: pl.DataFrame({"x": [[n, None]], "text": [None]}), True),
        (lambda n: pa.table({"x": [str(n)]}), True),
        (lambda n: scipy.sparse.coo_array([[0, n]]), True),
        (lambda n: [torch.relu, torch.tanh][n - 1], True),
        (lambda n: [torch.float16, torch.bfloat16][n - 1], True),
        (lambda n: datetime.date(2000, 1, n), True),
        (lambda n: torch.nn.Sequential(torch.nn.Dropout(1 / n)), True),
        (lambda n: torch.nn.Dropout().train(n == 1), False),
        (lambda n: fl.lazy(pytest.fail, n), True),
        (lambda n: TensorDataset(torch.zeros(n)), True),
        (lambda n: Subset(TensorDataset(torch.zeros(9) + n), [0]), False),
        (lambda n: fl.lazy(threading.Lock), False),
    ],
)
def test_bound_values_count_by_content_and_other_datasets_by_length(make, counts):
    def parts(n):
        with fl.with_parameters(lambda trial, data: None, data=make(n)) as bound:
            return Digests(function=bound).parts

    assert changed(parts(1), parts(1)) == []
    assert changed(parts(1), parts(2)) == (["data"] if counts else [])


def test_any_tensor_has_a_digest():
    grid = torch.arange(4.0).reshape(2, 2)
    odd = [grid[:1, 1], torch.tensor([1j]).conj(), torch.zeros(0, 2), torch.nn.LazyLinear(2)]
    plain = [torch.ones(1), torch.tensor([1j]).conj().resolve_conj(), *odd[2:]]
    assert Digests(value=odd).parts == Digests(value=plain).parts


def test_a_class_that_is_looked_up_by_name_counts():
    def parts(answer):
        models = type(sys)("models")
        exec(f"class Net:\n    _WIDTH = {answer}", vars(models))
        return Digests(function=lambda name: getattr(models, name)).parts

    assert changed(parts(1), parts(2)) == ["the code of Net"]


def test_imports_within_a_function_are_named_in_full():
    variables = {"__name__": "project.train", "__package__": "project"}
    exec("def train():\n    from . import nets\n    from other import losses", variables)
    assert Digests(f=variables["train"]).imports == {
        *("project", "project.nets", "other", "other.losses")
    }
