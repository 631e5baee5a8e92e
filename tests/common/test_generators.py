import random

import numpy as np
import pytest
import torch

from feedline.common import generators
from feedline.common.generators import borrowed_generators, seed_generators

CPU = torch.device("cpu")


def draws():
    return random.random(), np.random.randn(), np.random.rand(700).tolist(), torch.rand(1).item()


@pytest.fixture(autouse=True)
def unchecked_layout():
    generators._twister_layout_is_known.cache_clear()
    yield
    generators._twister_layout_is_known.cache_clear()


def assert_borrowing_changes_no_draw():
    seed_generators(1, CPU)
    expected = [draws(), draws()]
    seed_generators(1, CPU)
    for values in expected:  # The second time, NumPy holds a spare normal value.
        with borrowed_generators(CPU):
            seed_generators(2, CPU)
            draws()
        assert draws() == values


def test_the_installed_numpy_has_the_layout_that_is_copied_directly():
    assert_borrowing_changes_no_draw()
    assert generators._twister_layout_is_known()


def test_another_layout_of_numpys_state_changes_no_draw(monkeypatch):
    read = generators._twister_bytes  # Written back as they are read here, they would spoil it.
    monkeypatch.setattr(generators, "_twister_bytes", lambda g: read(g)[-4:] + read(g)[:-4])
    assert_borrowing_changes_no_draw()
