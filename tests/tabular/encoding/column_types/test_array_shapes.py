"""Arrays of several dimensions keep their shape in every kind of source, and new rows must fit."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import feedline as fl
from feedline.sweeps.runs.upgrade import as_begun_in
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.encoding.encoders.direct import DirectEncoder

# Each position is 0 in half of the rows and 1 in the others, so that no value is an outlier.
IMAGES = np.random.default_rng(0).permuted(np.indices((20, 3, 4, 5))[0] % 2.0, axis=0)
CHANNELS_LAST = IMAGES.transpose(0, 2, 3, 1).copy()
LABELS = [0, 1] * 10


def records(cells):
    return [{"img": cell, "y": label} for cell, label in zip(cells, LABELS, strict=False)]


SOURCES = {
    "polars": lambda cells: pl.DataFrame({"img": cells, "y": LABELS}),
    "pandas": lambda cells: pd.DataFrame({"img": list(cells), "y": LABELS}),
    "pandas of lists": lambda cells: pd.DataFrame({"img": cells.tolist(), "y": LABELS}),
    "records": records,
    "records of lists": lambda cells: records(cells.tolist()),
}


def encode(source, **options):
    return fl.encode(source, "y", inputs={"img": {"type": "vector", **options}})


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_new_rows_have_the_shape_of_the_training_rows_or_are_flat(source):
    assert fl.encode(source(IMAGES), "y").schema["img"].shape == (3, 4, 5)
    encoders = encode(source(IMAGES), standardize=False).encoders
    for cells in (IMAGES, IMAGES.reshape(20, 60), IMAGES[:, None]):
        np.testing.assert_allclose(encoders.transform(source(cells))["img"], IMAGES, rtol=1e-6)
    with pytest.raises(fl.DataError, match=r"'img' .* \[4, 5, 3\], but .* \[3, 4, 5\]"):
        encoders.transform(source(CHANNELS_LAST))


@pytest.mark.parametrize("stated", [[60], [12, 5]])
def test_a_stated_shape_does_not_hide_that_of_the_training_rows(stated, tmp_path):
    encode(records(IMAGES), shape=stated).encoders.save(tmp_path)
    encoders = Encoders.load(tmp_path)
    assert encoders.transform(records(IMAGES))["img"].shape == (20, *stated)
    with pytest.raises(fl.DataError, match=r"\[4, 5, 3\], but .* \[3, 4, 5\]"):
        encoders.transform(records(CHANNELS_LAST))
    direct = DirectEncoder([encoders.saved])
    assert direct.encode(pl.DataFrame({"img": IMAGES})) is not None
    assert direct.encode(pl.DataFrame({"img": CHANNELS_LAST})) is None


def test_a_stated_shape_in_another_order_is_refused():
    with pytest.raises(
        fl.DataError, match=r"\[4, 5, 3\], and data.inputs.img.shape is \[3, 4, 5\]"
    ):
        encode(records(CHANNELS_LAST), shape=[3, 4, 5])


@pytest.mark.parametrize("source", [list, pd.DataFrame])
def test_cells_may_be_missing_or_flat_but_not_of_two_shapes(source):
    encoders = encode(records(IMAGES), standardize=False).encoders
    rows = encoders.transform(source(records([None, IMAGES[1].ravel(), np.nan, IMAGES[3]])))
    assert rows["img_missing"].tolist() == [True, False, True, False]
    np.testing.assert_allclose(rows["img"][1::2], IMAGES[[1, 3]], rtol=1e-6)
    with pytest.raises(fl.DataError, match=r"\[3, 4, 5\] in row 1, .* \[4, 5, 3\] in row 2"):
        encoders.transform(source(records([IMAGES[0], CHANNELS_LAST[1]])))


def test_an_earlier_run_still_leaves_out_the_pandas_column():
    frame = pd.DataFrame({"img": [*IMAGES, *-IMAGES], "x": np.cos(range(40)), "y": LABELS * 2})
    with as_begun_in(2), pytest.warns(UserWarning, match="img"):
        assert list(fl.encode(frame, "y").schema.inputs) == ["x"]


def test_arrays_in_a_column_that_is_no_vector_input_may_have_any_shapes():
    rows = [row | {"other": np.ones((2, 3) if row["y"] else (3, 2))} for row in records(IMAGES)]
    assert len(encode(rows).encoders.transform(rows)) == 20
