import pickle

import pytest
import safetensors.torch
import torch

from feedline.errors import ModelError, RunError
from feedline.training.checkpoint import pack, unpack


def test_nested_values_come_back_with_their_types():
    tree = {"a": [1, 2.5, None, ("x", True)], 3: {"b": 2**70}}
    assert unpack(pack(tree)) == tree


def test_weights_are_an_ordinary_safetensors_file_even_when_tied():
    weight = torch.arange(6.0).view(2, 3)
    state = {"encoder.weight": weight, "decoder.weight": weight.T}
    torch.testing.assert_close(safetensors.torch.load(pack(state)), state)


def test_an_object_is_refused_instead_of_pickled():
    with pytest.raises(ModelError, match="a set at 'extra/seen'"):
        pack({"extra": {"seen": {1}}})


@pytest.mark.parametrize("content", [b"", pack([torch.ones(9)])[:-1], pickle.dumps(print)])
def test_anything_else_is_called_damaged(content):
    with pytest.raises(RunError, match="cut short or damaged"):
        unpack(content)
