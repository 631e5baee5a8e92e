import pickle

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.common.usercode import Code
from feedline.errors import DataError, ModelError, RunError
from feedline.tabular.encoding.encoders import Encoders

SOURCE = """
import re
from collections import Counter

import numpy as np


class Frequency:
    def __init__(self, scale=1):
        self.scale, self.vowels = scale, re.compile("[aeiou]")

    def fit(self, values):
        self.counts, self.weights = Counter(values), np.array([self.scale, 1], np.float32)

    def transform(self, values):
        return [self.weights * (self.counts[v], len(self.vowels.findall(v))) for v in values]


class Longest:
    def fit(self, values):
        self.load_state_dict({"longest": max(map(len, values))})

    def state_dict(self):
        return {"longest": 1 / self.share(1)}

    def load_state_dict(self, state):
        self.share = lambda length: length / state["longest"]

    def transform(self, values):
        return [self.share(len(value)) for value in values]


class Forgetful:
    def fit(self, values):
        self.function = lambda value: len(value)

    def transform(self, values):
        return list(map(self.function, values))


class Short:
    def transform(self, values):
        return [1.0]


class Failing:
    def transform(self, values):
        return [float(value) for value in values]


class Undefined:
    def transform(self, values):
        return [np.nan if value == "zoo" else 0 for value in values]


class Ids:
    def transform(self, values):
        return np.array([2**24 + len(value) for value in values], np.int32)


class KeptIds(Ids):
    keep_dtype = True


class Uneven:
    def transform(self, values):
        return [[ord(letter) for letter in value if letter != "b"] for value in values]


class Letters(Uneven):
    keep_dtype = ragged = True


class Content:
    reads_files = True

    def transform(self, values):
        return [float(np.loadtxt(path)) for path in values]
"""
CELLS = ["aa", "b", "aa", "", "zoo", "b"]


@pytest.fixture(autouse=True)
def source(write):
    return write(SOURCE, "mine.py")


def test_the_class_is_fitted_on_training_values_and_never_sees_a_missing_one(in_order):
    prepared, values = in_order(CELLS, {"type": "mine.py:Frequency", "params": {"scale": 10}})
    assert values == [[20, 2], [10, 0], [20, 2], [0, 0], [0, 2], [10, 0]]
    column = prepared.folds[0].schema["x"]
    assert (column.form, column.shape, column.flagged) == ("vector", (2,), True)


@pytest.mark.parametrize(("name", "expected"), [("Frequency", [[2, 2]]), ("Longest", [1])])
def test_what_it_learned_is_saved_as_data(in_order, tmp_path, name, expected):
    (fitted,) = in_order(CELLS, f"mine.py:{name}")[0].encoders
    fitted.save(tmp_path / "saved")
    for encoders in (
        Encoders.load(tmp_path / "saved", Code(tmp_path)),
        pickle.loads(pickle.dumps(fitted)),
    ):
        assert encoders.transform({"x": ["aa"]})["x"].tolist() == expected


def test_an_edit_to_its_source_makes_a_new_cache_entry(in_order, source):
    in_order(CELLS, "mine.py:Frequency")
    assert in_order(CELLS, "mine.py:Frequency")[0].cached
    source.write_text(SOURCE.replace("[aeiou]", "[b]"))
    assert in_order(CELLS, "mine.py:Frequency")[1][1] == [1, 1]


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("Forgetful", ModelError, "cannot hold the attribute 'function'"),
        ("Short", ModelError, r"got 3 values and gave the shape \(1,\)"),
        ("Failing", ModelError, "transform failed with ValueError"),
        ("Uneven", ModelError, "or set ragged = True"),
        ("Counter", ModelError, "is no encoder"),
        ("Undefined", DataError, "line 6, column 'x': 'zoo' becomes NaN"),
    ],
)
def test_a_class_that_breaks_the_contract_is_refused(in_order, name, error, message):
    with pytest.raises(error, match=message):
        in_order(CELLS, f"mine.py:{name}")


def test_integers_stay_integers_only_if_the_class_asks(in_order):
    prepared, values = in_order(CELLS, "mine.py:KeptIds")
    (fold,) = prepared.folds
    assert (fold.train["x"].dtype, fold.schema["x"].dtype) == (np.int32, "int64")
    assert values[:4] == [2**24 + 2, 2**24 + 1, 2**24 + 2, 0]
    assert in_order(CELLS, "mine.py:Ids")[0].folds[0].train["x"].dtype == np.float32


def test_rows_may_be_ragged(in_order, streaming):
    streaming(chunk_bytes=16)
    prepared, values = in_order(CELLS, "mine.py:Letters")
    assert values == [[97, 97], [], [97, 97], [], [122, 111, 111], []]
    assert prepared.folds[0].schema["x"].shape == (3,)
    with pytest.warns(UserWarning, match="1 row.* cut to 3 values"):
        table = prepared.encoders[0].transform({"x": ["aaaac", "c"]})
    assert [row.tolist() for row in table["x"]] == [[97, 97, 97], [99]]


def test_the_cache_notices_the_files_that_a_class_reads(in_order, write):
    cells = ["in/a.txt", "", "in/a.txt", "in/a.txt", "in/a.txt"]
    with pytest.raises(DataError, match=r"line 2, column 'x': 'in/a\.txt' names no file"):
        in_order(cells, "mine.py:Content")
    for number in (1, 2):
        write(str(number), "in/a.txt")
        assert in_order(cells, "mine.py:Content")[1][:2] == [number, 0]
    assert in_order(cells, "mine.py:Content")[0].cached


def letters_in(vocabulary):
    class Letters:
        keep_dtype = ragged = True

        def transform(self, values):
            return [[vocabulary[letter] for letter in value] for value in values]

    return Letters


def test_a_class_from_python_is_known_by_its_code_and_the_values_that_it_uses(labelled, tmp_path):
    columns = labelled(x=["a" * n for n in range(1, 21)])
    for code in (1, 2, 1):
        data = fl.encode(columns, "y", inputs={"x": letters_in({"a": code})})
        assert data.train["x"][0][0] == code
    assert len(list(tmp_path.glob("cache/encoded/*/"))) == 2

    data.encoders.save(tmp_path / "saved")
    with pytest.raises(ModelError, match=r"encoders=\[Letters\]"):
        Encoders.load(tmp_path / "saved")
    loaded = Encoders.load(tmp_path / "saved", encoders=[letters_in({"a": 1})])
    assert loaded.transform({"x": ["a"]})["x"][0].tolist() == [1]


def test_a_class_from_python_feeds_a_model_ragged_integers(labelled, tmp_path, foreground):
    seen = []

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.letters = torch.nn.Embedding(3, 2, padding_idx=0)

        def forward(self, x, x_lengths):
            seen.append((x.dtype, x.shape[1] - int(x_lengths.max())))
            return self.letters(x).sum(1)

    columns, encoder = labelled(x=["a" * n for n in range(1, 21)]), letters_in({"a": 1})
    experiment = {
        "data": {"labels": "y", "inputs": {"x": {"type": encoder}}},
        "train": {"batch_size": 4, "epochs": 1},
    }
    run = fl.tune(experiment, data=columns, model=Net, out=tmp_path / "run", trials=1, quiet=True)
    assert set(seen) == {(torch.int64, 0)}
    with pytest.raises(RunError, match=r"fl\.Run\(path, encoders=\[Letters\]\)"):
        fl.Run(run.path, model=Net).predict(columns)
    again = fl.Run(run.path, model=Net, encoders=[encoder])
    assert again.predict(columns).equals(run.predict(columns))
    assert again.replay(0, data=columns)["state"] == "complete"
