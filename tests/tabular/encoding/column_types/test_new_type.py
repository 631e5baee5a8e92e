"""A new type of column needs its class and one entry in the registry, and nothing else."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.cli.summary import print_columns
from feedline.data.table.columns import Dense, Ragged, offsets_of
from feedline.errors import ArgumentError
from feedline.tabular.encoding.column_types import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.encoding.spec import INPUT_TYPES, RegisteredType
from feedline.tabular.encoding.staging.column import absent, text_of
from feedline.tabular.training.batches import _padded
from feedline.tabular.training.model import Wiring

ROWS = {
    "note": ["b a", "c", "a c b", "a"] * 5,
    "tint": [f"ff00{row:02x}" for row in range(20)],
    "y": ["no", "yes"] * 10,
}


@dataclass(frozen=True)
class WordsColumn(ColumnType):
    words: tuple[str, ...]
    length: int

    @classmethod
    def fit(cls, column, spec, training, code):
        cells = [cell for piece in column.among(training) for cell in piece.drop_nulls()]
        return cls(tuple(sorted({word for cell in cells for word in cell.split()})), spec.length)

    @property
    def layout(self):
        return InputLayout("vector", (self.length,), integer=True, ragged=True)

    def transform(self, piece):
        rows = [(cell or "").split() for cell in text_of(piece)]
        ids = np.array([self.words.index(word) + 1 for row in rows for word in row], np.int16)
        return Encoded(Ragged(ids, offsets_of(np.array(list(map(len, rows))))), absent(piece))

    @classmethod
    def describe(cls, column, low, high):
        return {"longest": int(high)}


@dataclass(frozen=True)
class ColourColumn(ColumnType):
    layout = InputLayout("vector", (3,))

    @classmethod
    def fit(cls, column, spec, training, code):
        return cls()

    def transform(self, piece):
        channels = np.array([list(bytes.fromhex(cell)) for cell in piece], np.uint8)
        return Encoded(Dense(channels), absent(piece))


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.setitem(INPUT_TYPES, "words", RegisteredType(f"{__name__}:WordsColumn", {"length"}))
    monkeypatch.setitem(INPUT_TYPES, "colour", RegisteredType(f"{__name__}:ColourColumn"))
    return {"note": {"type": "words", "length": 4}, "tint": "colour"}


def test_a_new_type_is_encoded_saved_loaded_and_given_to_a_model(inputs, tmp_path):
    class Net(torch.nn.Module):
        def forward(self, note, note_lengths, tint): ...

    fl.encode(ROWS, "y", inputs=inputs).encoders.save(tmp_path)
    encoders = Encoders.load(tmp_path)
    assert encoders.saved.encoders["note"] == WordsColumn(("a", "b", "c"), 4)

    table = encoders.transform({"note": ["c a", "b"], "tint": ["ff0000", "0000ff"]})
    batch = _padded(next(iter(fl.Loader(table, 2, device="cpu"))), encoders.schema)
    arguments = Wiring.of(Net(), encoders.schema).arguments(batch)
    assert {name: (values.dtype, values.tolist()) for name, values in arguments.items()} == {
        "note": (torch.int64, [[3, 1], [2, 0]]),
        "note_lengths": (torch.int64, [2, 1]),
        "tint": (torch.float32, [[1, 0, 0], [0, 0, 1]]),
    }
    (matrix,) = Wiring.of(torch.nn.Identity(), encoders.schema).arguments(batch).values()
    assert matrix.tolist() == [[3, 1, 0, 0, 1, 0, 0], [2, 0, 0, 0, 0, 0, 1]]


def test_a_new_type_is_described(inputs, prepare, capsys):
    prepared = prepare(ROWS, inputs=inputs)
    assert prepared.summary["columns"][0]["longest"] == 5
    print_columns(prepared.folds[0].schema)
    assert "note input words int64 [B, 4]" in " ".join(capsys.readouterr().out.split())


def test_a_new_type_takes_only_its_own_settings(inputs):
    with pytest.raises(
        ArgumentError, match="'length' is a setting of type sequence or interval or text or words"
    ):
        fl.encode(ROWS, "y", inputs={"tint": {"type": "colour", "length": 3}})
