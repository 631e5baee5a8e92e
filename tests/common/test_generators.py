import ctypes
import random
from unittest import mock

import numpy as np
import pytest
import torch

from feedline.common import generators
from feedline.common.generators import borrowed_generators, seed_generators

CPU = torch.device("cpu")


def draws():
    return random.random(), np.random.randn(), np.random.rand(700).tolist(), torch.rand(1).item()


@pytest.fixture
def writes():
    """The writes into NumPy's memory, with the layout yet to be checked."""
    generators._twister_layout_is_known.cache_clear()
    with mock.patch("ctypes.memmove", wraps=ctypes.memmove) as memmove:
        yield memmove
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


def test_a_known_layout_of_numpys_state_is_copied_directly(writes):
    assert_borrowing_changes_no_draw()
    assert writes.call_count == 2


def test_another_layout_of_numpys_state_is_never_written_to(writes, monkeypatch):
    read = generators._twister_bytes
    monkeypatch.setattr(generators, "_twister_bytes", lambda g: read(g)[-4:] + read(g)[:-4])
    assert_borrowing_changes_no_draw()
    assert not writes.called
