import re
import warnings
from contextlib import ExitStack

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import feedline as fl
from feedline.tabular.encoding.encoders import Encoders

ROWS, GENES = 120, [f"gene{n}" for n in range(20)]
Y = np.arange(ROWS) % 2
X = np.random.default_rng(0).poisson(0.7, (ROWS, len(GENES))).astype("float32")


@pytest.fixture(autouse=True)
def object_strings():
    """This release of anndata cannot write the text of pandas 3."""
    with ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):
            stack.enter_context(pd.option_context("future.infer_string", False))
        yield
        with warnings.catch_warnings(action="ignore"):
            stack.close()


@pytest.fixture
def saved(tmp_path):
    def saved(data, name="cells.h5ad"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        data.copy().write_h5ad(tmp_path / name, compression="gzip")
        return tmp_path / name

    return saved


def cells(matrix=X, genes=GENES, **obs):
    index = np.random.default_rng(0).permutation(ROWS).astype(str)
    with warnings.catch_warnings(action="ignore"):
        return anndata.AnnData(
            matrix, pd.DataFrame({"y": Y, **obs}, index), pd.DataFrame(index=genes)
        )


def rows_of(data, name="X"):
    return np.concatenate([table[name] for table in (data.train, data.validation, data.test)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("source", ["file", "object", "view", "backed"])
def test_x_is_a_vector_and_the_index_is_no_input(form, source, saved, streaming):
    expected = rows_of(fl.encode({"X": X, "y": Y}, "y"))
    streaming(2000)
    given = cells(form(X))
    with warnings.catch_warnings(action="ignore"):
        if source in ("file", "backed"):
            given = saved(given) if source == "file" else anndata.read_h5ad(saved(given), "r")
    data = fl.encode(given[np.arange(ROWS)] if source == "view" else given, "y")
    assert list(data.schema.inputs) == ["X"]
    np.testing.assert_allclose(rows_of(data), expected, rtol=1e-6)


def test_obs_keeps_its_types_and_is_checked_as_any_table(saved):
    order = np.arange(ROWS)
    given = cells(
        leiden=pd.Categorical(Y + 2 * (order % 3)),
        donor=[f"D{n // 10}" for n in order],
        batch=pd.Categorical([None, "a", "b"] * 40),
        doublet=pd.array([True, None, False, False, False] * 24),
        total=pd.array([None, 3, 8, 4, 1] * 24),
    )
    given.layers["counts"], given.obsm["X_pca"], given.raw = X, X[:, :2], given
    for source in (saved(given), given):
        with pytest.warns(UserWarning, match="subjects|leak") as caught:
            data = fl.encode(source, "y", meta="obs_names")
        assert "'leiden' alone gives the label 'y' away" in str(caught[-1].message)
        assert "12 subjects in 'donor'" in data.split
        assert "not layers['counts'], obsm['X_pca'], raw" in data.notices[0]
        types = {name: (c.type, c.flagged) for name, c in data.schema.inputs.items()}
        assert types == {
            "X": ("vector", False),
            **dict.fromkeys(["leiden", "batch"], ("category", False)),
            **dict.fromkeys(["doublet", "total"], ("number", True)),
        }
        assert sorted(rows_of(data, "obs_names")) == sorted(given.obs_names)


def test_without_x_the_table_is_obs(saved):
    given = cells(None, depth=X[:, 0])
    for source in (saved(given), given):
        assert list(fl.encode(source, "y").schema.inputs) == ["depth"]


def test_new_rows_are_matched_by_their_var_names(saved, tmp_path):
    fl.encode(saved(cells()), "y").encoders.save(tmp_path / "encoders")
    transform = Encoders.load(tmp_path / "encoders").transform
    expected = transform(cells())["X"]
    more = cells(np.c_[X[:, :2] + 1, X[:, ::-1]], ["other", "other", *GENES[::-1]])
    for source in (more, saved(more, "more.h5ad")):
        np.testing.assert_array_equal(transform(source)["X"], expected)
    for source, cause in (
        (cells()[:, 2:], "lacks 2 of the 20 features of the training rows: 'gene0', 'gene1'"),
        (cells(X, [name.upper() for name in GENES]), "lacks 20 .* begin with 'GENE0'"),
        (cells(np.c_[X, X[:, :1]], [*GENES, "gene3"]), "'gene3' is not unique"),
        ({"X": X}, "have no names"),
        ({"X": sparse.csr_array(X)}, "have no names"),
    ):
        with pytest.raises(fl.DataError, match=cause):
            transform(source)


def test_repeated_var_names_must_keep_their_order():
    genes = ["twice", "twice", *GENES[2:]]
    transform = fl.encode(cells(X, genes), "y").encoders.transform
    assert len(transform(cells(X, genes))) == ROWS
    with pytest.raises(fl.DataError, match="'twice' is not unique"):
        transform(cells(X, genes[::-1]))


def test_other_var_names_are_other_data():
    fl.encode(cells(), "y")
    assert fl.encode(cells(X, GENES[::-1]), "y").encoders.saved.hints.features["X"][0] == "gene19"


@pytest.mark.slow
def test_a_run_does_not_resume_after_its_var_names_were_corrected(saved, tmp_path):
    experiment = {"data": {"path": str(saved(cells())), "labels": "y"}, "model": {"class": "mlp"}}
    fl.tune(experiment, out=tmp_path / "run", trials=1, epochs=1, jobs=1)
    saved(cells(X, GENES[::-1]))
    with pytest.raises(fl.RunError, match="features have other names"):
        fl.tune(experiment, out=tmp_path / "run", trials=2, epochs=1, jobs=1)


def test_the_parts_of_a_folder_are_matched_too(saved):
    saved(cells()[:60], "parts/1.h5ad")
    folder = saved(cells()[60:, ::-1], "parts/2.h5ad").parent
    np.testing.assert_array_equal(rows_of(fl.encode(folder, "y")), rows_of(fl.encode(cells(), "y")))
    saved(cells(np.c_[X, X[:, :1]], [*GENES, "more"]), "parts/3.h5ad")
    with pytest.raises(fl.DataError, match="have 20 and 21 features"):
        fl.encode(folder, "y")


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix])
def test_a_damaged_h5ad_file_names_the_cause(form, saved):
    path = saved(cells(form(X)))
    with h5py.File(path, "r+") as file:
        file["X/indices"][7] = 10**6
    with pytest.raises(fl.DataError, match="indices outside its shape"):
        fl.encode(path, "y")
    with h5py.File(path, "r+") as file:
        del file["obs"]
    with pytest.raises(fl.DataError, match=r"not an \.h5ad file"):
        fl.encode(path, "y")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(fl.DataError, match=r"truncated file.* cut short"):
        fl.encode(path, "y")


def rewrite(file, key, values=None, **settings):
    attrs = dict(file[key].attrs)
    del file[key]
    file.create_dataset(key, data=values, **settings).attrs.update(attrs)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "u1"])
@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix, sparse.csc_matrix])
def test_the_types_and_attributes_of_other_writers_are_read(form, dtype, saved):
    with h5py.File(path := saved(cells(form(X))), "r+") as file:
        types = {"X/data": dtype, "X/indices": ">u8", "X/indptr": "u8"}
        for key, stored in ({"X": dtype} if form is np.array else types).items():
            rewrite(file, key, file[key][:].astype(stored))
        attrs = file["X"].attrs
        attrs["encoding-type"] = np.bytes_(kind := attrs["encoding-type"])
        if dtype == "u1" and form is not np.array:
            attrs.update(h5sparse_format=kind[:3], h5sparse_shape=attrs.pop("shape"))
            del attrs["encoding-type"]
    np.testing.assert_array_equal(rows_of(fl.encode(path, "y")), rows_of(fl.encode(cells(), "y")))


def test_a_matrix_that_is_damaged_or_half_written_is_never_zeros_or_left_out(saved):
    given = cells(sparse.csr_matrix(X), depth=X[:, 0])
    with h5py.File(path := saved(given), "r+") as file:
        rewrite(file, "X/data", shape=given.X.nnz, dtype="f4", chunks=(100,))
        file["X/data"][:500] = given.X.data[:500]
    with pytest.raises(fl.DataError, match="some values of X were never written"):
        fl.encode(path, "y")
    with h5py.File(saved(cells()), "r+") as file:
        rewrite(file, "X", shape=X.shape, dtype="f4")
    with pytest.raises(fl.DataError, match="X was never written"):
        fl.encode(path, "y")
    for ends in (given.X.indptr.clip(20), given.X.indptr.clip(max=20)):
        with h5py.File(saved(given), "r+") as file:
            file["X/indptr"][:] = ends
        with pytest.raises(fl.DataError, match="indptr of X does not fit its values"):
            fl.encode(path, "y")
    with h5py.File(saved(given)) as file:
        header = h5py.h5o.get_info(file["X"].id).addr
    content = path.read_bytes()
    path.write_bytes(content[:header] + b"\xff" * 16 + content[header + 16 :])
    with pytest.raises(fl.DataError, match="If it is damaged"):
        fl.encode(path, "y")


def test_nothing_in_obs_takes_the_place_of_x():
    given = cells()
    given.obs.index.name = "X"
    data = fl.encode(given, "y", inputs="X")
    assert data.encoders.transform(given)["X"].shape == X.shape
    for name in ("X", " X"):
        with pytest.raises(fl.DataError, match="has a column 'X', as the matrix"):
            fl.encode(cells(**{name: Y}), "y")


def test_a_name_from_another_part_of_anndata_is_explained(saved):
    given = cells(total_counts=X.sum(axis=1))
    given.layers["counts"], given.obsm["X_pca"], given.raw = X, X[:, :2], given
    for name, fix in {
        "counts": "AnnData(adata.layers['counts'], var=adata.var, obs=adata.obs)",
        "X_pca": "AnnData(adata.obsm['X_pca'], obs=adata.obs)",
        "raw": "AnnData(adata.raw.X, var=adata.raw.var, obs=adata.obs)",
        "gene3": "one of its var_names",
    }.items():
        for source in (saved(given), given):
            with pytest.raises(fl.DataError, match=re.escape(fix)):
                fl.encode(source, "y", inputs=[name])


@pytest.fixture
def npz(tmp_path):
    def npz(**arrays):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return npz


def test_each_array_is_a_column(npz):
    words = np.array(["a", "é", "c"] * 40)
    days = np.datetime64("2024-01-01") + np.random.default_rng(0).permutation(ROWS)
    columns = {"X": X, "image": X.reshape(-1, 4, 5), "word": words, "day": days, "y": Y}
    stored = {"word": np.strings.encode(words), "y": Y[:, None], "X": X.astype(">f4")}
    with pytest.warns(UserWarning, match="Left out 'version': a single value"):
        data = fl.encode(npz(**columns | stored, version=2), "y")
    assert data.train.fingerprint == fl.encode(columns, "y").train.fingerprint
    assert data.schema["image"].shape == (4, 5)


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_scipys_file_is_the_column_x_and_takes_further_arrays(form, npz, tmp_path):
    sparse.save_npz(path := tmp_path / "X.npz", form(X))
    with pytest.raises(fl.DataError, match=r"np.savez\('all.npz', \*\*np.load\('X.npz'\), y="):
        fl.encode(path, "y")
    data = fl.encode(npz(**np.load(path), y=Y), "y")
    np.testing.assert_array_equal(rows_of(data), rows_of(fl.encode({"X": form(X), "y": Y}, "y")))
    assert len(data.encoders.transform(path)) == ROWS


@pytest.mark.filterwarnings("ignore:Left out 'split'")
@pytest.mark.parametrize("cut", [60, 100])
@pytest.mark.parametrize("name", ["{0}_{1}", "{1}_{0}"])
def test_arrays_that_are_named_for_splits_are_joined(npz, name, cut):
    parts = {"test": slice(cut, None), "train": slice(cut)}
    arrays = {name.format(n, s): a[at] for n, a in (("x", X), ("y", Y)) for s, at in parts.items()}
    data = fl.encode(npz(**arrays), "y", inputs={"x": {"type": "vector", "standardize": False}})
    bounds = data.encoders.saved.encoders["x"]
    np.testing.assert_array_equal(data.test["x"], X[cut:].clip(bounds.low, bounds.high).astype("f"))
    np.testing.assert_array_equal(data.test["y"], Y[cut:])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"X": X[1:], "y": Y}, "differ in their rows: 120 in 'y', 119 in 'X'"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "no 'y' for the test rows"),
        ({"x_train": X, "y_train": Y[1:], "x_test": X[1:], "y_test": Y}, "119 in 'y_train'"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, 1:], "y_test": Y}, "splits of 'x'"),
        ({"X": X.astype(object), "y": Y}, "pickled objects, which are never loaded"),
        ({"X": sparse.csr_matrix(X), "y": Y}, r"use scipy\.sparse\.save_npz"),
        ({"X": X * 1j, "y": Y}, "holds complex64"),
    ],
)
def test_arrays_that_form_no_table_name_the_cause(npz, arrays, cause):
    with pytest.raises(fl.DataError, match=cause):
        fl.encode(npz(**arrays), "y")


def test_arrays_that_are_not_listed_may_hold_anything(npz):
    path = npz(X=X, y=Y, genes=GENES, notes=np.array([{}], object))
    assert list(fl.encode(path, "y", inputs="X").schema.inputs) == ["X"]


def test_a_damaged_npz_file_names_the_cause(npz):
    content = (path := npz(X=X, y=Y)).read_bytes()
    np.savez(path, X=X, y=Y)
    narrower = path.read_bytes().replace(b"(120, 20)", b"(120, 10)")
    for damaged in (
        narrower,
        b"",
        content[:20],
        content[:400],
        content[:400] + b"\0\0\0" + content[403:],
    ):
        path.write_bytes(damaged)
        with pytest.raises(fl.DataError, match=r"data\.npz is damaged or cut short"):
            fl.encode(path, "y")
