import numpy as np
import polars as pl
import pytest

from feedline.data.table.format import HEADER
from feedline.tabular.encoding import blocks, profile
from feedline.tabular.encoding.rules import ENCODING_VERSION
from feedline.tabular.encoding.spec import ReadSpec
from feedline.tabular.encoding.splits import SPLITS
from feedline.tabular.encoding.staging import column

ROWS = 60


def mixed_frame():
    """Numbers with gaps, outliers, constants and repeated rows, among columns of other types."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(9, ROWS)).round(4)
    numbers[1, ::7] = np.nan
    numbers[[2, 5, 6], -1] = 1e6
    numbers[3], numbers[4] = np.tile([0.0, -0.0], ROWS // 2), 2.5
    columns = {f"x{index}": values for index, values in enumerate(numbers)}
    frame = pl.DataFrame(columns, nan_to_null=True).with_columns(
        x1_missing=rng.integers(0, 9, ROWS),
        y=rng.integers(0, 2, ROWS),
        side=pl.Series(["train"] * 40 + ["test"] * 10 + ["validation"] * 10),
    )
    frame.insert_column(3, pl.Series("kind", ["a", "b", "c"] * (ROWS // 3)))
    return pl.concat([frame, frame.head(2).with_columns(side=pl.lit("validation"))])


def outcome(prepared):
    tables = [getattr(prepared.folds[0], split) for split in SPLITS]
    texts = prepared.notices, prepared.warnings, prepared.summary
    return prepared.fingerprint, [table.columns for table in tables], *texts


@pytest.mark.parametrize("version", range(1, ENCODING_VERSION + 1))
@pytest.mark.parametrize("streamed", [False, True])
def test_blocks_give_what_single_columns_do(
    prepare, write, streaming, monkeypatch, tmp_path, streamed, version
):
    def encoded(cache):
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / cache))
        return prepare(path, meta="side", split={"column": "side"}, read=ReadSpec().under(version))

    def formats(cache):
        headers = [path.read_bytes() for path in (tmp_path / cache).rglob("*.table")]
        return {HEADER.unpack_from(header)[1] for header in headers}

    path = write(mixed_frame().write_csv())
    if streamed:
        streaming(1000)
    expected = encoded("single")
    assert "2 of 12 validation rows" in " ".join(expected.warnings)
    assert ("1 in 'x2', 1 in 'x5', 1 in 'x6'" in " ".join(expected.warnings)) == (version > 1)
    for module in (blocks, profile):
        monkeypatch.setattr(module, "MANY_COLUMNS", 5)
    monkeypatch.setattr(column, "_BLOCK_VALUES", 4 * ROWS)
    built, cached = encoded("blocks"), encoded("blocks")
    assert outcome(built) == outcome(cached) == outcome(expected)
    assert (cached.cached, formats("single"), formats("blocks")) == (True, {1}, {3})
