import gzip
from datetime import timedelta

import polars as pl
import pyarrow.parquet as pq
import pytest

from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding import output
from feedline.tabular.encoding.output import escape_formulas, write_predictions

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", " =A1"]
HARMLESS = ["-5", "+1.5e-3", "-1,5", "-", "+", "a=b", "", None]


def test_only_what_would_run_is_escaped():
    frame, count = escape_formulas(pl.DataFrame({"=name": FORMULAS + HARMLESS, "n": -1.5}))
    assert frame["'=name"].to_list() == [f"'{cell}" for cell in FORMULAS] + HARMLESS
    assert (count, frame["n"][0]) == (len(FORMULAS) + 1, -1.5)


FRAMES = [pl.DataFrame({"@id": [cell], "p": [-0.5]}) for cell in ("=A1", "b")]


@pytest.mark.parametrize(
    ("name", "raw", "text", "escaped"),
    [
        ("out.csv", False, "'@id,p\n'=A1,-0.5\nb,-0.5\n", 2),
        ("out.tsv", True, "@id\tp\n=A1\t-0.5\nb\t-0.5\n", 0),
        ("out.csv.gz", True, "@id,p\n=A1,-0.5\nb,-0.5\n", 0),
    ],
)
def test_a_csv_is_escaped_unless_it_is_raw(tmp_path, name, raw, text, escaped):
    written = write_predictions(iter(FRAMES), tmp_path / name, raw=raw)
    content = (tmp_path / name).read_bytes()
    assert (gzip.decompress(content) if name.endswith("gz") else content).decode() == text
    assert (written.rows, written.escaped) == (2, escaped)


@pytest.mark.parametrize(
    ("ending", "read"),
    [("parquet", pl.read_parquet), ("arrow", pl.read_ipc), ("jsonl", pl.read_ndjson)],
)
def test_typed_formats_are_not_escaped(tmp_path, ending, read):
    write_predictions(iter(FRAMES), tmp_path / f"out.{ending}", raw=False)
    assert read(tmp_path / f"out.{ending}").equals(pl.concat(FRAMES))


@pytest.mark.parametrize("ending", ["parquet", "arrow", "parquet.gz"])
def test_typed_formats_keep_the_types_of_meta_columns(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(output, "_ROW_GROUP_BYTES", 1)
    types = {"^kind$": pl.Categorical, "level": pl.Enum(["b", "a"]), "huge": pl.List(pl.Int128)}
    frames = [
        pl.DataFrame(
            {"^kind$": [word], "level": [word], "huge": [[2**100]], "took": [timedelta(1)]},
            schema_overrides=types,
        )
        for word in "ab"
    ]
    write_predictions(frames, path := tmp_path / f"out.{ending}")
    content = gzip.decompress(path.read_bytes()) if ending.endswith("gz") else path.read_bytes()
    found = pl.read_ipc(content) if ending == "arrow" else pl.read_parquet(content)
    assert found.rows() == [(word, word, [str(2**100)], timedelta(1)) for word in "ab"]
    kind = pl.String if ending == "arrow" else pl.Categorical
    assert found.dtypes == [kind, types["level"], pl.List(pl.String), pl.Duration]


def test_parquet_gathers_frames_into_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_ROW_GROUP_BYTES", 3 * 8)
    frames = (pl.DataFrame({"p": [float(row)]}) for row in range(7))
    assert write_predictions(frames, tmp_path / "out.parquet").rows == 7
    file = pq.ParquetFile(tmp_path / "out.parquet")
    groups = [file.read_row_group(i)["p"].to_pylist() for i in range(file.num_row_groups)]
    assert groups == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_failure_leaves_the_old_file(write):
    def frames():
        yield FRAMES[0]
        raise DataError("line 3")

    path = write("old", "out/predictions.csv")
    with pytest.raises(DataError):
        write_predictions(frames(), path, raw=False)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match=r"ends in \.csv"):
        write_predictions(FRAMES, tmp_path / "out.xlsx", raw=False)


def test_types_that_a_csv_lacks_are_written_as_text(tmp_path):
    frame = pl.DataFrame({"took": [timedelta(seconds=5)], "pair": [[1, 2]]})
    write_predictions([frame], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == 'took,pair\n0:00:05,"[1, 2]"\n'
