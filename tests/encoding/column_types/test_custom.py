import pickle

import pytest

from feedline.encoding.encoders import Encoders
from feedline.errors import DataError, ModelError
from feedline.usercode import Code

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
        ("Counter", ModelError, "is no encoder"),
        ("Undefined", DataError, "line 6, column 'x': 'zoo' becomes NaN"),
    ],
)
def test_a_class_that_breaks_the_contract_is_refused(in_order, name, error, message):
    with pytest.raises(error, match=message):
        in_order(CELLS, f"mine.py:{name}")
