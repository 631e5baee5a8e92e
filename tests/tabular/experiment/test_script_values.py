"""A table's sweep follows what the script has set, or refuses."""

import importlib
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import feedline as fl
from feedline.errors import ModelError

pytestmark = pytest.mark.slow

CONFIG = """
import time, torch
RATE, UNUSED, BEGAN, NOISE = 1.0, 1, time.time(), torch.rand(())
"""
MODEL = """
import torch
import table_config
from table_config import NOISE
SCALE, _cache = 1.0, {}

class Net(torch.nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.began = _cache.setdefault("began", table_config.BEGAN)
        with open("precisions", "a") as precisions:
            print(torch.get_float32_matmul_precision(), file=precisions)

    def forward(self, x):
        return self.layer(x.view(-1, 1)) * table_config.RATE * SCALE + self.shift + NOISE
"""


@pytest.fixture
def modules(tmp_path, monkeypatch, preloaded):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("table_config.py").write_text(CONFIG)
    Path("table_model.py").write_text(MODEL)
    yield map(importlib.import_module, ["table_config", "table_model"])
    del sys.modules["table_config"], sys.modules["table_model"]


def tune(model):
    frame = pl.DataFrame({"x": np.linspace(0, 1, 60), "y": np.linspace(1, 2, 60) ** 2})
    experiment = {"data": {"labels": ["y"]}, "resources": {"gpus": 0}}
    return fl.tune(experiment, data=frame, model=model, trials=1, epochs=1, jobs=1, out="run")


@pytest.mark.parametrize(
    "name", ["table_config.RATE", "table_model.SCALE", "table_model.Net.shift"]
)
def test_a_value_that_the_script_has_changed_is_refused(modules, monkeypatch, name):
    _, model = modules
    monkeypatch.setattr(name, 0.1)
    with pytest.raises(ModelError, match=rf"Net uses {name}, .*model\.params"):
        tune(model.Net)


def test_so_it_is_for_a_model_of_the_script(modules):
    config, model = modules
    config.RATE = 0.1
    with pytest.raises(ModelError, match=r"Own uses table_config\.RATE"):
        tune(type("Own", (model.Net,), {"__module__": "__main__"}))


def test_another_default_dtype_is_refused(modules):
    _, model = modules
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(ModelError, match=r"default dtype to torch\.float64"):
            tune(model.Net)
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_differs_by_itself_is_accepted_and_options_reach_the_trials(modules):
    config, model = modules
    config.UNUSED = 2
    model.Net()
    torch.set_float32_matmul_precision("high")
    try:
        Path("precisions").unlink()
        assert tune(model.Net).best is not None
    finally:
        torch.set_float32_matmul_precision("highest")
    assert Path("precisions").read_text().split()[-1] == "high"
