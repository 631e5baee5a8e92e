import csv
import io

import numpy as np
import pytest

from feedline.common.usercode import Code
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.reading import chunk
from feedline.tabular.encoding.spec import DataSpec
from feedline.tabular.encoding.staging import spool


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def streaming(monkeypatch):
    """Call it to make a small file go the way of a large one: in many chunks, through the disk."""

    def start(chunk_bytes=256):
        monkeypatch.setattr(chunk, "CHUNK_BYTES", chunk_bytes)
        monkeypatch.setattr(spool, "MEMORY_BYTES", 0)

    return start


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or a dict of columns as CSV, and returns the path."""

    def write(content, name="data.csv"):
        if isinstance(content, dict):
            text = io.StringIO()
            rows = zip(*content.values(), strict=True)
            csv.writer(text, lineterminator="\n").writerows([list(content), *rows])
            content = text.getvalue()
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def prepare(tmp_path, write):
    """Encodes a path, a frame, or what `write` takes. The label is `y` unless one is given."""

    def prepare(source, *, seed=0, folds=1, progress=None, final=False, **settings):
        if isinstance(source, dict | str | bytes):
            source = write(source)
        spec = DataSpec.model_validate({"labels": "y", **settings})
        return cache.prepare(
            spec,
            source=source,
            code=Code(tmp_path),
            seed=seed,
            folds=folds,
            progress=progress,
            meta=True,
            final=final,
        )

    return prepare


@pytest.fixture
def labelled():
    """Adds a label of two classes to some columns."""

    def labelled(**columns):
        rows = len(next(iter(columns.values())))
        return {**columns, "y": ["no", "yes"] * (rows // 2) + ["no"] * (rows % 2)}

    return labelled


@pytest.fixture
def in_order(prepare, labelled):
    """Encodes one input `x`, with the last two rows held out. Returns the result and all of `x`."""

    def in_order(cells, spec=None, **settings):
        sides = ["train"] * (len(cells) - 2) + ["validation"] * 2
        columns = labelled(x=cells, side=sides)
        prepared = prepare(columns, inputs={"x": spec}, split={"column": "side"}, **settings)
        fold = prepared.folds[0]
        return prepared, [
            np.asarray(row).tolist() for t in (fold.train, fold.validation) for row in t["x"]
        ]

    return in_order
