import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from feedline.common.usercode import Code
from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.cache.entry import restore

COLUMNS = {"x": [row * 1.5 for row in range(20)], "z": ["a", "b", "", "c"] * 5, "y": [0, 1] * 10}

# It tells each stage on its output, and stops at the one that it is given until its input ends.
CHILD = """
import sys
from pathlib import Path
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.spec import DataSpec
from feedline.common.usercode import Code

def progress(stage, done, total):
    print(stage.split()[0], flush=True)
    if stage == sys.argv[2]:
        sys.stdin.read()

spec, source = DataSpec(labels="y"), Path(sys.argv[1])
prepared = cache.prepare(spec, source=source, code=Code(), progress=progress)
print(prepared.cached, prepared.fingerprint, sorted({"torch", "sklearn"} & set(sys.modules)))
"""


@pytest.fixture
def start(write):
    children = []

    def start(pause, until):
        command = [sys.executable, "-c", CHILD, path, pause]
        children.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        assert f"{until}\n" in children[-1].stdout
        return children[-1]

    path = write(COLUMNS)
    yield start
    for child in children:
        with child:
            child.kill()


def test_the_same_content_is_not_encoded_again(prepare, write):
    first, stages = prepare(COLUMNS), []
    again = prepare(write(COLUMNS, "moved.csv"), progress=lambda *step: stages.append(step))
    assert (first.cached, again.cached, stages) == (False, True, [])
    for name in ("fingerprint", "source_digest", "spec", "notices", "warnings", "summary"):
        assert getattr(again, name) == getattr(first, name)
    assert again.folds[0].schema == first.folds[0].schema


def test_a_frame_is_known_by_its_content(prepare):
    frame = pl.DataFrame(COLUMNS)
    prepare(frame)
    assert prepare(pl.concat([frame[:7], frame[7:]], rechunk=False)).cached
    assert not prepare(frame.with_columns(pl.col("z").replace("c", "d"))).cached


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"folds": 2},
        {"inputs": ["x"]},
        {"inputs": {"x": "rank", "z": None}},
        {"labels": {"y": "number"}},
        {"split": {"test": 0.3}},
        {"read": {"missing": ["c"]}},
    ],
    ids=str,
)
def test_other_settings_make_a_new_entry(prepare, change):
    assert prepare(COLUMNS).fingerprint != prepare(COLUMNS, **change).fingerprint
    assert len(cache.entries()) == 2


def test_an_edit_that_keeps_size_and_time_makes_a_new_entry(prepare, write):
    path = write(COLUMNS)
    first, stat = prepare(path), path.stat()
    path.write_text(path.read_text().replace("28.5", "28.6"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepare(path).fingerprint != first.fingerprint


def test_another_format_version_makes_a_new_entry(prepare, monkeypatch):
    prepare(COLUMNS)
    monkeypatch.setattr(cache.entry, "FORMAT_VERSION", 0)
    assert not prepare(COLUMNS).cached
    assert len(cache.entries()) == 2


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(prepare, write):
    path = write(COLUMNS)
    with pytest.raises(DataError, match="changed while it was read"):
        prepare(path, progress=lambda stage, *_: stage == "Encoding" and path.write_text("x,y\n"))
    assert list(cache.location().iterdir()) == []


def flip(path):
    content = bytearray(path.read_bytes())
    content[70] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("name", ["entry.json", "0/encoders.json", "0/train.table"])
def test_a_damaged_entry_is_rebuilt(prepare, name, damage):
    fingerprint = prepare(COLUMNS).fingerprint
    damage(cache.location() / cache.entries()[0].key / name)
    again = prepare(COLUMNS)
    assert (again.cached, again.fingerprint) == (False, fingerprint)
    assert prepare(COLUMNS).cached


@pytest.mark.slow
def test_two_processes_encode_once_and_import_neither_torch_nor_sklearn(start):
    first = start(pause="Encoding", until="Encoding")
    second = start(pause="", until="Waiting")
    assert len(cache.clear().kept) == 1
    built, found = (child.communicate()[0].splitlines()[-1].split() for child in (first, second))
    assert (built[0], found[0]) == ("False", "True")
    assert built[1:] == found[1:] == [built[1], "[]"]


def test_a_killed_process_leaves_nothing_that_is_used_or_blocks(start, prepare):
    child = start(pause="Encoding", until="Encoding")
    child.kill()
    child.wait()
    assert [(entry.source, entry.in_use) for entry in cache.entries()] == [(None, False)]
    prepared = prepare(COLUMNS)
    assert (prepared.cached, len(prepared.folds[0].train)) == (False, 14)


def test_clearing_spares_what_is_in_use_and_what_is_not_ours(prepare, write):
    prepare(COLUMNS, seed=1)
    table = prepare(COLUMNS).folds[0].train
    foreign = write("mine", "cache/encoded/notes/a.txt")
    gc.collect()
    cleared = cache.clear()
    assert (len(cleared.removed), len(cleared.kept)) == (1, 1)
    assert len(pickle.loads(pickle.dumps(table))) == 14
    del table
    gc.collect()
    assert len(cache.clear().removed) == 1
    assert list(cache.location().iterdir()) == [foreign.parent]


def test_an_entry_describes_itself(prepare, tmp_path):
    assert cache.entries() == []
    prepare(COLUMNS, folds=2)
    (entry,) = cache.entries()
    assert (entry.source, entry.labels) == (str(tmp_path / "data.csv"), ("y",))
    assert (entry.rows, entry.folds, entry.size > 1000) == (20, 2, True)


def test_a_cache_that_cannot_be_written_names_the_variable(prepare, write, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(write("", "a file")))
    with pytest.raises(ArgumentError, match="Set FEEDLINE_CACHE"):
        prepare(COLUMNS)


def test_progress_reaches_the_end_of_each_stage(prepare, streaming):
    streaming(64)
    steps = []
    prepare(COLUMNS, progress=lambda stage, done, total: steps.append((stage, done / total)))
    assert dict(steps) == {"Reading": 1, "Encoding": 1}
    assert len(steps) > 4


def test_the_summary_is_json_that_describes_each_column(prepare):
    summary = prepare(COLUMNS | {"id": range(20), "note": ["n"] * 20}, meta="note").summary
    assert json.loads(json.dumps(summary, allow_nan=False)) == {
        "rows": {"train": 14, "validation": 3, "test": 3},
        "unlabelled": 0,
        "folds": 1,
        "split": {
            "kind": "random",
            "reason": "at random, since the table shows no subjects and no time order.",
            "clusters": "sets of equal rows",
        },
        "columns": [
            {"name": "x", "role": "input", "type": "number", "missing": 0, "range": [0, 28.5]},
            {
                "name": "z",
                "role": "input",
                "type": "category",
                "missing": 5,
                "class_count": 3,
                "classes": ["a", "b", "c"],
            },
            {
                "name": "y",
                "role": "label",
                "type": "category",
                "missing": 0,
                "class_count": 2,
                "classes": ["0", "1"],
                "counts": [7, 7],
            },
            {"name": "note", "role": "meta"},
            {"name": "id", "role": "left out", "reason": "an id that numbers the rows"},
        ],
    }


def test_the_sample_of_format_1_opens_and_is_what_its_source_encodes_as(prepare, tmp_path):
    """If this fails because the encoding has changed, raise the format's version."""
    folder = shutil.copytree(Path(__file__).parent / "samples" / "entry-1", tmp_path / "entry")
    (stored,), (fresh,) = restore(folder, None, Code()).folds, prepare(COLUMNS).folds
    assert (stored.schema, stored.train.fingerprint) == (fresh.schema, fresh.train.fingerprint)
