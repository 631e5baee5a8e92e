import errno
import itertools
import math
import os
import pickle
import random
import time
import uuid
from collections import UserDict, defaultdict
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from step_fixtures import context, origins, run, values

import feedline as fl
from feedline.data.corpus.steps.functions import Filter, Map
from feedline.data.corpus.values import mixed_array
from feedline.errors import ArgumentError

NUMBERS = {"n": list(range(40))}
TYPED = {
    "small": pa.array([1, None], pa.int8()),
    "huge": pa.array([[2**64 - 1], []], pa.list_(pa.uint64())),
    "half": pa.array([[0.5, math.inf], [1, 2]], pa.list_(pa.float32(), 2)),
    "nothing": pa.array([None, None], pa.large_string()),
    "category": pa.array(["a", "b"]).dictionary_encode(),
    "price": pa.array([Decimal("1.50"), None], pa.decimal128(10, 2)),
    "days": pa.array([[date(2020, 1, 2)], None], pa.large_list(pa.date32())),
    "time": pa.array([datetime(2020, 1, 2), None], pa.timestamp("ms", "UTC")),
    "pairs": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int16())),
    "mixed": mixed_array([b"a", [1]]),
    "meta": pa.array([{"id": 1}, None], pa.struct({"id": pa.int16(), "tag": pa.string()})),
}


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("prefix", ["", "new_"])
def test_columns_that_are_passed_through_keep_their_types(batched, prefix):
    step = Map(lambda row: {prefix + name: value for name, value in row.items()}, batched)
    output = run(step, TYPED)
    assert origins(output) == [100, 101]
    for name, column in TYPED.items():
        assert output[prefix + name].combine_chunks().equals(column), name


def test_a_changed_column_keeps_its_type_only_where_nothing_is_lost():
    def change(row):
        row["meta"]["new"] = 2
        row["ids"].append(7)
        return row | {"a": row["a"] + 1, "b": row["b"] * 1000, "c": row["c"] / 2}

    columns = dict.fromkeys("abc", pa.array([1], pa.int8()))
    columns |= {"meta": [{"old": 1}], "ids": pa.array([[1]], pa.list_(pa.uint16()))}
    output = run(Map(change), columns)
    [row] = output.drop_columns("__origin__").to_pylist()
    assert row == {"a": 2, "b": 1000, "c": 0.5, "meta": {"old": 1, "new": 2}, "ids": [1, 7]}
    assert output.schema.types[:3] == [pa.int64(), pa.int64(), pa.float64()]
    assert output["ids"].type == columns["ids"].type


def test_arrays_tensors_and_mappings_keep_their_dtypes_and_shapes():
    def make(row):
        n = row["n"]
        return UserDict(
            image=torch.full((3, 2, 2), n, dtype=torch.uint8),
            ids=np.arange(n, dtype=np.int16) if n != 1 else None,
            score=torch.tensor(0.5, requires_grad=True),
            varying=np.ones((1, n), np.float32),
            inner=UserDict(box=torch.ones(1, 2, dtype=torch.int32)),
            words=np.array(["a", "bc"]),
        )

    output = run(Map(make), {"n": [0, 1, 2]})
    assert output.schema.types[:-1] == [
        pa.list_(pa.list_(pa.list_(pa.uint8(), 2), 2)),
        pa.list_(pa.int16()),
        pa.float32(),
        pa.list_(pa.list_(pa.float32())),
        pa.struct({"box": pa.list_(pa.list_(pa.int32()))}),
        pa.list_(pa.string()),
    ]
    assert values(output)["image"][2] == np.full((3, 2, 2), 2).tolist()
    assert values(output)["ids"] == [[], None, [0, 1]]


def test_rows_with_differing_keys_lose_nothing():
    output = run(Map(lambda row: {f"k{row['n']}": 1, "in": {f"k{row['n']}": 2}}), {"n": [0, 1]})
    inner = [{"k0": 2, "k1": None}, {"k0": None, "k1": 2}]
    assert values(output) == {"k0": [1, None], "in": inner, "k1": [None, 1]}


def test_a_column_may_mix_types():
    mixed = ["a", 1, None, [2.5, "b"], 2**70]
    output = run(Map(lambda row: {"x": mixed[row["n"]]}), {"n": range(5)})
    assert values(output) == {"x": mixed}


def test_a_batch_may_have_any_length():
    words = Map(lambda batch: {"word": " ".join(batch["text"]).split()}, batched=True)
    output = run(words, {"text": ["a b", "c"]})
    assert (values(output), origins(output)) == ({"word": ["a", "b", "c"]}, [100] * 3)
    assert len(run(words, {"text": [""]})) == 0
    grid = Map(lambda batch: {"x": np.ones((3, 2), np.int8)}, batched=True)
    assert run(grid, NUMBERS)["x"].type == pa.list_(pa.int8())


def test_a_filter_keeps_rows_as_they_are():
    for step in (
        Filter(lambda row: row.pop("small")),
        Filter(lambda batch: np.array([n is not None for n in batch["small"]]), batched=True),
    ):
        output = run(step, TYPED)
        assert origins(output) == [100]
        assert output.select(list(TYPED)).equals(pa.table(TYPED)[:1])
    assert len(run(Filter(lambda row: None), TYPED)) == 0


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Map(lambda row: row if row["n"] < 3 else None), "returned None at row 103 of a.jsonl"),
        (Map(lambda row: [1], on_error="skip"), "type list at row 100.*the new row as a dict"),
        (Map(lambda row: {1: 2}), "returned the key 1"),
        (Map(lambda row: {"x": Image.new("L", (1, 1))}), "type Image as 'x'.*cache=False"),
        (Map(lambda row: {"x": row["n"] != 7 or object()}), "type object as 'x' at row 107"),
        (Map(lambda batch: {"a": [1], "b": [1, 2]}, True), "returned 1 for 'a', 2 for 'b'"),
        (Map(lambda batch: {"a": "text"}, True), "type str for 'a'"),
        (Map(lambda batch: batch["n"][39] and 1 / 0, True), "failed at row 100"),
        (Map(lambda b: 1 / 0 if len(b["n"]) > 30 else b, True, "skip"), "the batch from row 100"),
        (Filter(lambda batch: True, True), "type bool for the 40 rows"),
        (Filter(lambda batch: [True], True), "returned 1 values for the 40 rows"),
    ],
)
def test_a_wrong_result_is_named(step, message):
    with pytest.raises(fl.DataError, match=message):
        run(step, NUMBERS)


def divide(row):
    return {"n": row["n"], "x": 1 / (row["n"] % 17 - 5)}


def divide_all(batch):
    return {"n": batch["n"], "x": [1 / (n % 17 - 5) for n in batch["n"]]}


@pytest.mark.parametrize(("function", "batched"), [(divide, False), (divide_all, True)])
def test_an_error_names_its_row_or_skips_it(function, batched):
    for step in (Map(function, batched), Filter(function, batched)):
        with pytest.raises(fl.DataError, match=r"divide.* at row 105 of a\.jsonl") as raised:
            run(step, NUMBERS)
        assert isinstance(raised.value.__cause__, ZeroDivisionError)
    output = run(Map(function, batched, "skip"), NUMBERS, block := context())
    assert values(output)["n"] == [n for n in range(40) if n not in (5, 22, 39)]
    assert origins(output) == [100 + n for n in values(output)["n"]]
    assert len(block.skipped) == 3
    assert block.skipped[1] == 122
    assert len(run(Map(function, batched, "skip"), {"n": [5, 22]})) == 0


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "error", [MemoryError(), OSError(errno.ENOSPC, "full"), ConnectionResetError(), ImportError()]
)
def test_a_failure_of_the_machine_is_never_skipped(error, wrapped, batched):
    def fail(row):
        if wrapped:
            raise RuntimeError("The download failed.") from error
        raise error

    with pytest.raises(RuntimeError if wrapped else type(error)):
        run(Map(fail, batched, "skip"), NUMBERS)


def generators():
    return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random() < 2,
        lambda: np.random.rand() < 2,
        lambda: torch.rand(()).item() < 2,
        lambda: np.random.default_rng().random(),
        random.Random(0).random,
        time.perf_counter_ns,
        lambda: uuid.uuid4().hex,
        itertools.count().__next__,
    ],
)
def test_a_random_map_is_refused(draw, batched):
    before = generators()
    with pytest.raises(fl.DataError, match="cache=False"):
        run(Map(lambda row: {"x": [draw()]}, batched), NUMBERS)
    assert generators() == before


def test_a_filter_that_rarely_draws_or_that_remembers_rows_is_refused():
    own, seen = np.random.default_rng(0), set()
    for keep in (
        lambda row: own.random() < 0.998,
        lambda row: row["n"] not in seen and not seen.add(row["n"]),
    ):
        with pytest.raises(fl.DataError, match="other results when it was run again"):
            run(Filter(keep), {"n": list(range(2000))})


def test_nan_and_a_generator_that_the_row_seeds_are_not_random():
    own = random.Random()

    def noise(row):
        own.seed(row["n"])
        return {"x": own.random(), "y": float("nan"), "z": np.array([np.nan])}

    assert len(run(Map(noise), NUMBERS)) == 40


def test_the_identity_changes_with_a_variable_and_not_through_use():
    memo, settings, weights = defaultdict(int), {"factor": 2}, torch.zeros(5000)

    def scale(row):
        memo[row["n"]] = row["n"] * settings["factor"]
        return {"n": memo[row["n"]], "w": weights[0]}

    step = Map(scale)
    identities, description = [step.identity()], step.describe()
    assert Map(scale).identity() == identities[0] != Map(scale, on_error="skip").identity()
    run(step, {"n": list(range(1100))})
    assert step.identity() == identities[0]
    settings["factor"] = 3
    run(step, NUMBERS)
    identities.append(step.identity())
    weights += 1
    assert len({*identities, step.identity()}) == 3
    assert Map(divide).describe() == description != Filter(divide).describe()


def test_a_copy_has_the_same_identity():
    step = Map(divide)
    assert step.identity() == pickle.loads(pickle.dumps(step)).identity()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["text"], "takes a function"), ([len, 8], "batched must"), ([len, True, "no"], "on_error")],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        Map(*arguments)


def test_a_variable_of_the_environment_counts_and_a_random_hash_is_refused(monkeypatch):
    step = Filter(lambda row: row["lang"] == os.environ["WANTED_LANGUAGE"])
    identities = []
    for language in ("en", "fr", "en"):
        monkeypatch.setenv("WANTED_LANGUAGE", language)
        identities.append(step.identity())
    assert identities[0] == identities[2] != identities[1]
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(fl.FeedlineError, match=r"calls hash\(\).*crc32"):
        Filter(lambda row: hash(row["url"]) % 10)
    Filter(lambda row: row["hash"] % 10)
