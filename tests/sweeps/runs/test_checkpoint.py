import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from feedline.errors import ModelError, RunError
from feedline.sweeps.runs.checkpoint import pack, unpack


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


SAMPLE = (Path(__file__).with_name("samples") / "checkpoint-2.safetensors").read_bytes()


def test_a_stored_file_of_format_2_opens():
    tree = unpack(SAMPLE)
    assert (tree["weight"].tolist(), tree["place"]) == ([0, 1, 2], (1, [None, "x"]))


def test_a_change_to_any_byte_is_noticed():
    for index, byte in enumerate(SAMPLE):
        for other in {0, byte ^ 1, byte ^ 3} - {byte}:
            with pytest.raises(RunError):
                unpack(SAMPLE[:index] + bytes([other]) + SAMPLE[index + 1 :])
