"""Any table, written in any dialect, reads back equal."""

import gzip
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.tabular.encoding.column_types import keep_for, parse_columns
from feedline.tabular.encoding.reading import chunk
from feedline.tabular.encoding.reading.source import open_reader
from feedline.tabular.encoding.spec import InputSpec, ReadSpec
from feedline.tabular.encoding.staging.spool import Spool
from feedline.tabular.encoding.staging.stage import Stage, silent

# A word starts and ends with a letter that no spelling of missing has.
WORDS = st.text("abé€ ,;|\t\n\"'=7.", max_size=6).map("x{}z".format)
CENTS = st.integers(-(10**9), 10**9)


@st.composite
def tables(draw):
    kinds = draw(st.lists(st.sampled_from(["category", "number"]), min_size=1, max_size=4))
    cells = [st.none() | (WORDS if kind == "category" else CENTS) for kind in kinds]
    rows = draw(st.lists(st.tuples(CENTS, *cells), min_size=1, max_size=12))
    return {f"é {index}": kind for index, kind in enumerate(["number", *kinds])}, rows


DIALECTS = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t|"),
        "quote": st.sampled_from("\"'"),
        "quote_all": st.booleans(),
        "marks": st.sampled_from([("", "."), ("", ","), (",", "."), (".", ","), (" ", ",")]),
        "missing": st.sampled_from(["", "NA", "N/A", "null", "NaN", "?"]),
        "padding": st.sampled_from(["", " "]),
        "ending": st.sampled_from(["\n", "\r\n", "\r"]),
        "blank_lines": st.booleans(),
        "title": st.sampled_from(["", "Results\n", "Results of 2024\n\n"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "gzip": st.booleans(),
    }
)


def saved(names, rows, dialect):
    separator, quote, padding = dialect["separator"], dialect["quote"], dialect["padding"]
    marks = str.maketrans(dict(zip(",.", dialect["marks"], strict=True)))

    def spelled(cell):
        if isinstance(cell, int):
            cell = f"{cell / 100:,.2f}".translate(marks)
        cell = dialect["missing"] if cell is None else cell
        if dialect["quote_all"] or {separator, quote, "\n"} & set(cell):
            cell = quote + cell.replace(quote, quote * 2) + quote
        return padding + cell + padding

    lines = [separator.join(map(spelled, row)) + "\n" for row in [names, *rows]]
    text = dialect["title"] + ("\n" * dialect["blank_lines"]).join(lines)
    content = text.replace("\n", dialect["ending"]).encode(dialect["encoding"])
    return gzip.compress(content) if dialect["gzip"] else content


def read_back(content, types):
    specs = {name: InputSpec(type=kind) for name, kind in types.items()}
    with tempfile.TemporaryDirectory() as folder, Spool() as spool:
        (path := Path(folder, "table")).write_bytes(content)
        reader = open_reader(path, ReadSpec(), types)
        assert reader.columns == list(types)
        keeps = {name: keep_for(spec) for name, spec in specs.items()}
        stage = Stage(reader, keeps, ReadSpec(), spool, silent)
        parse_columns(stage, specs)
        columns = [[cell for piece in stage[name] for cell in piece] for name in types]

    def original(cell):
        if isinstance(cell, float):
            return None if np.isnan(cell) else round(cell * 100)
        return cell

    return [tuple(map(original, row)) for row in zip(*columns, strict=True)]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(tables(), DIALECTS, st.sampled_from([101, 1 << 20]))
def test_any_table_in_any_dialect_reads_back_equal(table, dialect, chunk_bytes):
    types, rows = table
    with mock.patch.object(chunk, "CHUNK_BYTES", chunk_bytes):
        assert read_back(saved(list(types), rows, dialect), types) == rows
