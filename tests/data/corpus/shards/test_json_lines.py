"""JSON Lines give what Python's json gives, or an error with the line."""

import gzip
import json
import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from corpus_fixtures import plain
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.data.corpus.shards import decoders
from feedline.data.corpus.shards.formats import json_lines

pytestmark = pytest.mark.usefixtures("small_blocks")

ROWS = [{"id": n, "text": f"é{n} " * (n * 7 % 40 if n != 30 else 3000)} for n in range(200)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write(path, content):
    """Compress in two members, which are cut within a line."""
    if codec := {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}.get(path.suffix):
        halves = content[: len(content) // 2], content[len(content) // 2 :]
        content = b"".join(pa.compress(half, codec, asbytes=True) for half in halves)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson.gz", "a.json.zst", "a.JSONL.zstd"])
@pytest.mark.parametrize(
    "content",
    [
        lines(ROWS),
        b"\xef\xbb\xbf" + lines(ROWS).replace(b"\n", b"\r\n").rstrip(),
        b"\n" + lines(ROWS).replace(b"\n", b"\n \n\n "),
        json.dumps(ROWS, indent=2).encode(),
    ],
    ids=["plain", "windows", "blanks", "array"],
)
def test_each_way_of_writing_gives_the_rows(tmp_path, read, name, content):
    write(tmp_path / name, content)
    assert read(tmp_path) == ROWS


@settings(deadline=None, max_examples=30, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from([12, 13, 999, 1000, 1999, 2000, 2001, 4000]), min_size=1))
def test_each_line_is_in_one_stretch(tmp_path, read, sizes):
    rows = [{"t": str(n % 10) * (size - 10)} for n, size in enumerate(sizes)]
    assert read(write(tmp_path / "a.jsonl", lines(rows))) == rows


@pytest.mark.parametrize(
    "values",
    [
        ["2020-01-01", "2020-01-01T10:00:00Z", None],
        [[{"day": "2020-01-01"}], []],
        [2**63 + 1, 1],
        [2**70 + 1, -1],
        [[2**60 + 1, 0.5], [1]],
        [1, None],
        [1, "1", True, None, [2], {"a": 3}],
        [0.5, True],
        [[0.5, True]],
        ["half a pair \ud83d", "\0", ""],
        [[None, 1], [None, None, 2]],
        [[None, "a"], []],
        [[[1], []], [[2, 3]]],
        [{}, {}],
    ],
    ids=ascii,
)
def test_values_stay_as_they_are(tmp_path, read, values):
    rows = [{"x": value} for value in values]
    assert repr(read(write(tmp_path / "a.jsonl", lines(rows)))) == repr(rows)


def test_later_blocks_take_the_types_of_the_first(tmp_path, read):
    first = {"text": "a", "score": 0.5, "ids": [1], "tags": [], "note": None, "meta": {"url": "u"}}
    later = {"text": None, "score": 2, "ids": [], "tags": ["b"], "note": {"a": 1}, "meta": None}
    write(tmp_path / "0.jsonl", lines([first]))
    write(tmp_path / "1.jsonl", b"")
    write(tmp_path / "2.jsonl.gz", lines([later, {"score": 1, "unused": None}]))
    later["meta.url"] = later.pop("meta")
    empty = dict.fromkeys(later) | {"score": 1, "ids": []}
    assert read(tmp_path)[1:] == [later, empty]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"id": 1, "text": "cut', "no valid JSON object in {} .*Invalid control character"),
        (b'{"id": 1} {"id": 2}', "no valid JSON object in {} .*Extra data"),
        (b'{"id": 1, "text": "\xff"}', "no valid JSON object in {} .*utf-8"),
        (b"null", "no valid JSON object in {} .*it has null"),
        (b'{"text": "%s"}' % (b"a" * 70_000), "more than 60,000 bytes in {}"),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named(tmp_path, read, monkeypatch, name, line, message):
    monkeypatch.setattr(json_lines, "LONGEST_LINE", 60_000)
    path = write(tmp_path / name, b"%s\n%s\n%s" % (lines(ROWS[:150]), line, lines(ROWS[150:])))
    with pytest.raises(fl.DataError, match=message.format(f"line 152 of {path}")):
        read(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"id": 1.5}, {"id": 1.5}),
        ({"id": None}, {"id": None}),
        ({"id": "7", "text": 5}, {"id": "7", "text": 5}),
        ({"score": True, "ids": [0.5]}, {"score": True, "ids": [0.5]}),
        ({"new": 5, "meta": {"url": "u", "new": [1]}}, {"new": 5, "meta.new": [1]}),
        ({"meta": "none"}, {"meta": "none", "meta.url": None}),
    ],
    ids=ascii,
)
def test_a_row_outside_the_sample_changes_only_its_own_batch(tmp_path, change, expected):
    rows = [row | {"score": 0.5, "ids": [1], "meta": {"url": "u"}} for row in ROWS]
    usual = fl.Shards(write(tmp_path / "a.jsonl.gz", lines(rows)))
    rows[150] = rows[150] | change
    data = fl.Shards(write(tmp_path / "b.jsonl.gz", lines(rows)))
    assert data.types == usual.types
    batches, others = (list(fl.Loader(each, 4)) for each in (data, usual))
    found, other = plain(batches.pop(37)), plain(others.pop(37))
    assert repr(batches) == repr(others)
    for name, value in expected.items():
        other.setdefault(name, [None] * 4)[2] = value
    assert found == other
    assert [repr(found[name][2]) for name in expected] == list(map(repr, expected.values()))
    mixed = fl.Loader(fl.Mix({"a": usual, "b": data}, {"a": 1, "b": 1}), 302, repeat=True)
    batch = plain(next(iter(mixed)))
    assert {name: batch[name][-1] for name in expected} == expected


def test_only_the_wanted_columns_matter(tmp_path, read):
    metas = [{"a": 1, "b": "x"}, {"a": "one", "b": "y"}, "none"]
    rows = [row | {"meta": metas[row["id"] % 3]} for row in ROWS] + [{"id": 200, "late": "z"}]
    found = read(path := write(tmp_path / "a.jsonl", lines(rows)), ["late", "meta.b", "id"])
    assert [row["id"] for row in found] == list(range(201))
    assert [row["meta.b"] for row in found[:3]] == ["x", "y", None]
    assert found[-1] == {"id": 200, "meta.b": None, "late": "z"}
    with pytest.raises(fl.DataError, match=r"no column 'txet'\. Did you mean 'text'"):
        read(path, ["txet"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[1, 2]", "There is 1 in row 0 of .*a.json, and no object"),
        (b'[{"a": 1},\n{"a": }]', "a.json is no valid JSON array .*line 2"),
        (b'{\n"data": []\n}', "line 1 of .*a.json .*Each line must hold one whole object"),
        (b'{"a": 1}\r{"a": 2}\r', "line 1 of .*a.json .*end in a carriage return alone"),
        ('{"a": 1}'.encode("utf-16"), "a.json is in UTF-16"),
    ],
)
def test_other_json_is_explained(tmp_path, read, content, message):
    with pytest.raises(fl.DataError, match=message):
        read(write(tmp_path / "a.json", content))


def test_a_cut_gzip_file_names_the_line_where_it_ends(tmp_path, read):
    stored = gzip.compress(content := lines(ROWS), compresslevel=0)
    line = content.splitlines()[159]
    (path := tmp_path / "a.jsonl.gz").write_bytes(stored[: stored.index(line) + len(line) - 1])
    with pytest.raises(fl.DataError, match=r"a.jsonl.gz is truncated or damaged: line 160 cannot"):
        read(path)


def test_the_digest_is_that_of_any_copy(tmp_path, catalog):
    digest = catalog(path := write(tmp_path / "a.jsonl", lines(ROWS))).digest
    assert catalog(shutil.copy(path, tmp_path / "b.jsonl")).digest == digest
    assert catalog(write(path, lines(ROWS[::-1]))).digest != digest


def test_decoders_continue_and_give_any_block(tmp_path, catalog, spans, monkeypatch):
    listed = catalog(write(tmp_path / "a.jsonl.gz", lines(ROWS)))

    def block(number):
        return listed.arrow(0, number, True)["id"].to_pylist()

    expected, once = [block(0)], len(spans)
    expected += map(block, range(1, 12))
    assert len(spans) == once
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(block, range(11, -1, -1))) == expected[::-1]
    monkeypatch.setattr(decoders, "MOST", 2)
    assert (block(3), len(decoders.DECODERS._idle)) == (expected[3], 2)
    assert listed.arrow(0, 500, True) is None

    def in_child():
        assert (len(decoders.DECODERS._idle), block(4)) == (0, expected[4])

    (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
    child.join()
    assert child.exitcode == 0
