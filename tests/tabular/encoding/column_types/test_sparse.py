import pickle
import tracemalloc
from array import array
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse

import feedline as fl
from feedline.errors import ArgumentError
from feedline.tabular.encoding.encoders import Encoders

ROWS = 120
Y = np.arange(ROWS) % 2


def counts(width=30):
    """Some features are always zero, nearly always zero, constant, or never zero."""
    values = np.random.default_rng(0).poisson(0.4, (ROWS, width)).astype(float)
    values[:, :3] = 0, 0, 7
    values[5, 1] = 40
    values[:, 3] += 100 + Y
    return values


def encoded(x, **settings):
    return fl.encode({"x": x, "y": Y}, "y", **settings)


def assert_same_rows(found, expected):
    for split in ("train", "validation", "test"):
        one, other = getattr(found, split), getattr(expected, split)
        np.testing.assert_allclose(one["x"], other["x"], rtol=1e-6, atol=1e-7)
        np.testing.assert_array_equal(one["x_missing"], other["x_missing"])


def untidy(values):
    """Each entry is split in two, in falling order, and beside an explicit zero."""
    rows = [np.r_[np.flatnonzero(row)[::-1].repeat(2), 0] for row in values]
    data = np.concatenate([row[at] / 2 for row, at in zip(values, rows, strict=True)])
    ends = np.cumsum([0, *map(len, rows)])
    return sparse.csr_matrix((data, np.concatenate(rows), ends), values.shape)


FORMS = {
    **{name: getattr(sparse, name) for name in ("csr_matrix", "csc_array", "coo_array")},
    **{name: getattr(sparse, name) for name in ("lil_matrix", "dok_array", "bsr_array")},
    "int16": lambda values: sparse.csr_array(values.astype(np.int16)),
    "float32": lambda values: sparse.csr_array(values.astype(np.float32)),
    "untidy": untidy,
    "torch": lambda values: torch.tensor(values).to_sparse(),
    "torch bfloat16": lambda values: torch.tensor(values).bfloat16().to_sparse(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_encoded_as_the_dense_matrix(form):
    data = encoded(FORMS[form](counts()))
    assert "x: sparse float32[30]" in repr(data.train)
    dense = encoded(counts())
    assert data.schema == dense.schema
    assert_same_rows(data, dense)


def test_the_given_matrix_is_not_changed():
    matrix = untidy(counts())
    before = matrix.indices.copy()
    encoded(matrix)
    np.testing.assert_array_equal(matrix.indices, before)


@pytest.mark.parametrize("settings", [{}, {"standardize": False}, {"shape": [5, 6]}])
def test_gaps_and_settings_are_as_in_the_dense_matrix_through_the_disk(settings, streaming):
    values = counts()
    values[::7, 4] = values[3] = values[:, 9] = np.nan
    inputs = {"x": {"type": "vector", **settings}}
    dense = encoded(values, inputs=inputs)
    streaming(2000)
    data = encoded(sparse.csr_array(values), inputs=inputs)
    assert data.schema == dense.schema
    assert_same_rows(data, dense)
    for name in ("mean", "scale", "fill", "low", "high"):
        found, expected = (getattr(d.encoders.saved.encoders["x"], name) for d in (data, dense))
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12)
    for trained in (data, dense):  # New rows may have either form.
        one, other = (
            trained.encoders.transform({"x": x}) for x in (values, sparse.csr_array(values))
        )
        np.testing.assert_array_equal(one["x"], other["x"])


def test_only_training_rows_are_fitted_and_a_rare_feature_gives_no_warning(recwarn):
    values, sides = counts(), ["train"] * 100 + ["validation"] * 20
    values[110, 0], values[111, 5] = 9, 150
    columns = {"x": sparse.csr_array(values), "y": Y, "side": sides}
    data = fl.encode(columns, "y", split={"column": "side"})
    mean = data.encoders.saved.encoders["x"].mean
    np.testing.assert_allclose(mean, values[:100].mean(axis=0), atol=1e-8)
    assert not data.validation["x"][:, 0].any()
    assert not recwarn.list
    values[0, 5] = 1e9
    with pytest.warns(UserWarning, match="1 value.* far outside"):
        data.encoders.transform({"x": sparse.csr_array(values[:1])})
    with pytest.warns(UserWarning, match="another unit"):
        data.encoders.transform({"x": sparse.csr_array(counts() * 10)})


def expression(rows):
    """These are the same cells after each usual step of preprocessing."""
    rng = np.random.default_rng(0)
    raw = rng.poisson(rng.lognormal(-1, 1, 150) * rng.lognormal(0, 0.4, (rows, 1))).astype(float)
    logs = np.log1p(raw * 1e4 / raw.sum(axis=1, keepdims=True))
    return {"counts": raw, "logs": logs, "scaled": (logs - logs.mean(axis=0)) / logs.std(axis=0)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize(
    ("trained", "held"),
    [("counts", "whole numbers, and none"), ("logs", "fractions, and none"), ("scaled", "some")],
)
def test_rows_that_were_preprocessed_in_another_way_get_a_warning(form, trained, held, tmp_path):
    stages = expression(2 * ROWS)
    encoded(form(stages[trained][:ROWS])).encoders.save(tmp_path)
    transform = Encoders.load(tmp_path).transform
    for stage, values in stages.items():
        for rows in (values[ROWS:], values[-1:]):
            warns = pytest.warns(UserWarning, match=f"preprocessed in another way.*{held}")
            with nullcontext() if stage == trained else warns:
                transform({"x": form(rows)})


@pytest.mark.parametrize("form", [np.array, sparse.csr_array, lambda values: values[:, 6]])
def test_counts_that_are_not_standardised_stay_whole_when_they_are_bounded(form):
    values, kind = counts(), "number" if form(counts()).ndim == 1 else "vector"
    data = encoded(form(values), inputs={"x": {"type": kind, "standardize": False}})
    values[0, 6] = 9
    rows = data.encoders.transform({"x": form(values)})["x"]
    assert counts()[:, 6].max() < np.atleast_1d(rows[0])[6 if kind == "vector" else 0] < 9
    np.testing.assert_array_equal(rows, rows.round())


def test_copies_stay_on_one_side_as_in_the_dense_matrix():
    values = counts()[:60].repeat(2, axis=0)
    data = encoded(untidy(values))
    assert_same_rows(data, encoded(values))
    assert not {row.tobytes() for row in data.train["x"]} & {r.tobytes() for r in data.test["x"]}


def test_bad_matrices_name_the_cause():
    values = counts()
    values[17, 8] = np.inf
    with pytest.raises(fl.DataError, match=r"row 18, column 'x'.* is infinite"):
        encoded(sparse.csr_array(values))
    read = {"infinity": "missing"}
    assert_same_rows(encoded(sparse.csr_array(values), read=read), encoded(values, read=read))
    matrix = sparse.csr_array(counts())
    with pytest.raises(fl.DataError, match="has 29 numbers, but the column's vectors have 30"):
        encoded(matrix).encoders.transform({"x": matrix[:, 1:]})
    with pytest.raises(fl.DataError, match="is complex128"):
        encoded(matrix * 1j)
    with pytest.raises(fl.DataError, match="does not form a table"):
        encoded(matrix[:50])
    for transposed in (matrix.T, counts().T):
        with pytest.raises(fl.DataError, match=r"shape \[30, 120\].* Transpose it"):
            encoded(transposed)
    with pytest.raises(fl.DataError, match=r"is a sparse matrix.* fl\.encode"):
        fl.Loader({"x": matrix, "y": Y}, 8)
    with pytest.raises(fl.DataError, match="only be an input of the type vector"):
        encoded(matrix, inputs={"x": "category"})
    with pytest.raises(ArgumentError, match="Give a dict of columns"):
        fl.encode(matrix, "y")


def test_a_sparse_label_is_read_as_the_dense_one():
    data = fl.encode({"x": counts(), "y": sparse.csr_array(Y[:, None])}, "y")
    np.testing.assert_array_equal(data.train["y"], encoded(counts()).train["y"])
    tasks = counts()[:, 5:9] > 0
    one, other = (fl.encode({"x": counts(), "y": y}, "y") for y in (sparse.csr_array(tasks), tasks))
    assert one.schema["y"].form == "multilabel"
    assert one.train.fingerprint == other.train.fingerprint


def test_sparse_columns_of_pandas_are_numbers_unless_they_are_too_many():
    frame = pd.DataFrame({"x": pd.arrays.SparseArray(counts()[:, 6], fill_value=0), "y": Y})
    assert_same_rows(fl.encode(frame, "y"), encoded(counts()[:, 6]))
    large = pd.DataFrame.sparse.from_spmatrix(sparse.csr_array((2_000_000, 100)))
    with pytest.raises(fl.DataError, match=r"sparse\.to_coo"):
        fl.encode(large, "0")


def test_the_table_is_saved_selected_and_loaded_as_any_other(tmp_path):
    table = encoded(sparse.csr_array(counts())).train
    rows, part = table["x"], table.select([5, 2, 9])
    part.save(tmp_path / "part.table")
    opened = fl.Table.open(tmp_path / "part.table", verify=True)
    assert (opened.fingerprint, opened.nbytes) == (part.fingerprint, part.nbytes)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(opened))["x"], rows[[5, 2, 9]])
    np.testing.assert_array_equal(part[1]["x"], rows[2])
    batches = [batch["x"] for batch in fl.Loader(table, batch_size=32)]
    np.testing.assert_array_equal(torch.cat(batches), rows)
    with pytest.raises(fl.DataError, match="'x' is sparse"):
        len(fl.Shards(str(tmp_path / "part.table")))
    with pytest.raises(fl.DataError, match="'x' is sparse"):
        list(fl.Loader(fl.Mix({"a": table, "b": part}, {"a": 1, "b": 1}), batch_size=4))
    with pytest.raises(fl.DataError, match="'x' is sparse"):
        len(fl.Pack(table, column="x", length=4))


@pytest.mark.slow
def test_a_whole_run_never_holds_the_dense_matrix(tmp_path, foreground):
    rows, width = 20_000, 2_000
    matrix = sparse.random_array((rows, width), density=0.002, rng=0, format="csr")
    data = {"x": matrix, "y": np.arange(rows) % 2}
    experiment = {"data": {"labels": "y"}, "model": {"class": "tabular", "params": {"width": 4}}}
    encoded(sparse.csr_array(counts()))  # The imports are not to be counted.
    tracemalloc.start()
    try:
        run = fl.tune(experiment, data=data, out=tmp_path / "run", trials=1, epochs=1, jobs=1)
        assert len(run.predict(data)) == rows
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows * width * 4 * 0.7


class Thing:
    pass


OBJECTS = {
    "objects": [Thing() for _ in Y],
    "one among numbers": [*range(ROWS - 1), Thing()],
    "one among words": ["a"] * (ROWS - 1) + [Thing()],
    "lists of objects": [[Thing()]] * ROWS,
    "sparse rows": list(sparse.csr_matrix(counts())),
    "sparse tensors": [torch.ones(3).to_sparse()] * ROWS,
    "generators": [(n for n in Y) for _ in Y],
    "complex numbers": [1j, 2j] * (ROWS // 2),
    "functions": [len] * ROWS,
    "frames": [pd.DataFrame({"a": [1]})] * ROWS,
    "dicts among words": ["a", {"a": 1}] * (ROWS // 2),
    "dicts": [{"a": int(n)} for n in Y],
}
TABLES = {
    "dict": lambda cells: {"x": cells, "n": counts()[:, 3], "y": Y},
    "pandas": lambda cells: pd.DataFrame({"x": pd.Series(cells), "n": counts()[:, 3], "y": Y}),
    "records": lambda cells: [{"x": x, "n": n / 7, "y": n % 2} for n, x in enumerate(cells)],
    "polars": lambda cells: pl.DataFrame(
        {"x": pl.Series(cells, dtype=pl.Object), "n": counts()[:, 3], "y": Y}
    ),
}


@pytest.mark.filterwarnings("ignore:The input 'n'")
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("kind", OBJECTS)
def test_cells_that_are_objects_are_refused_unless_they_are_not_used(table, kind):
    data = TABLES[table](OBJECTS[kind])
    for inputs in [["x"], {"x": "category"}] + [None] * (kind != "dicts"):
        with pytest.raises(fl.DataError, match="no supported kind of cell"):
            fl.encode(data, "y", inputs=inputs)
    assert list(fl.encode(data, "y", inputs=["n"]).schema.inputs) == ["n"]


@pytest.mark.parametrize("column", [Thing(), len, dict(enumerate(Y)), set(range(ROWS))])
def test_an_object_is_no_column(column):
    with pytest.raises(fl.DataError, match=r"'x' is an object .* no supported kind of column"):
        encoded(column)


@pytest.mark.parametrize("x", [sparse.csr_matrix(counts()).todense(), list(torch.tensor(counts()))])
def test_a_numpy_matrix_and_a_list_of_tensors_are_vectors(x):
    assert_same_rows(encoded(x), encoded(counts()))


@pytest.mark.parametrize("make", [pd.Series, pl.Series, partial(array, "q"), lambda cell: cell])
def test_cells_that_are_series_or_ranges_are_vectors(make):
    ranges = [range(n, n + 3) for n in range(ROWS)]
    assert_same_rows(encoded(list(map(make, ranges))), encoded(np.array(ranges)))


def test_a_generator_is_a_column_of_what_it_yields():
    assert_same_rows(encoded(n for n in counts()[:, 6]), encoded(counts()[:, 6]))
    with pytest.raises(fl.DataError, match="no supported kind of cell"):
        encoded(Thing() for _ in Y)


class Location:
    def __init__(self, number):
        self.path = f"p{number}"

    def __str__(self):
        return self.path

    __fspath__ = __str__


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("make", [Decimal, ip_address, lambda n: Path(f"p{n}"), Location])
def test_values_with_a_spelling_stay_values(table, make):
    data = TABLES[table]([make(n % 3) for n in range(ROWS)])
    classes = fl.encode(data, "y", inputs={"x": "category"}).schema["x"].classes
    assert sorted(classes) == [str(make(n)) for n in range(3)]
