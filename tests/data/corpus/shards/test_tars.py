"""WebDataset's tars: how files make rows, and what a damaged tar is told."""

import io
import tarfile

import pyarrow as pa
import pytest

import feedline as fl
from feedline.data.corpus.shards.formats import tars

pytestmark = pytest.mark.usefixtures("small_blocks")

ROWS = [
    {"__key__": f"v1.0/{n}", "jpg": bytes([n]) * 40 * n, "seg.png": b"%d" % n} for n in range(30)
]
FILES = [(f"{row['__key__']}.{end}", row[end]) for row in ROWS for end in ("jpg", "seg.png")]


def tar(files, mtime=0):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in files:
            member = tarfile.TarInfo(name)
            if data in (tarfile.DIRTYPE, tarfile.LNKTYPE) and name.startswith("special"):
                member.type, data = data, b""
            member.size, member.mtime = len(data), mtime
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "codec"), [("a.tar", None), ("a.tgz", "gzip"), ("a.tar.zst", "zstd")]
)
def test_neighbouring_files_make_a_row(tmp_path, read, catalog, name, codec):
    others = [("special.d", tarfile.DIRTYPE), ("README", b"a"), ("v1.0/._0.jpg", b"b")]
    # A fraction of a second, like a long name, goes into an extended header.
    content = tar([*others, *FILES, ("é" * 200 + ".JPG", b"c")], mtime=0.5)
    (tmp_path / name).write_bytes(pa.compress(content, codec, asbytes=True) if codec else content)
    assert read(tmp_path) == [*ROWS, {"__key__": "é" * 200, "jpg": b"c", "seg.png": None}]
    listed = catalog(tmp_path)
    row = int(listed.arrow(0, 3, True)["seg.png"][1].as_py())
    assert listed.where(0, 3, 1) == f"row {row} of {tmp_path / name}"


def test_an_extension_that_comes_late_is_kept(tmp_path, read):
    (tmp_path / "a.tar").write_bytes(tar([*FILES, ("v1.0/29.txt", b"late")]))
    assert list(fl.Loader(fl.Shards(tmp_path), 3))[-1]["txt"] == [None, None, b"late"]
    assert read(tmp_path, ["jpg", "txt"]) == [
        {"jpg": row["jpg"], "txt": b"late" if row is ROWS[-1] else None} for row in ROWS
    ]


WHOLE = tar(FILES)
HEADER = WHOLE.index(b"v1.0/20.seg.png")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:HEADER], "truncated or damaged: .* row 20 .*a header is cut"),
        (WHOLE[: HEADER + 100], "truncated or damaged: .* row 20 .*a header is cut"),
        (WHOLE[: HEADER + 513], "truncated or damaged: .* row 20 .*ends within v1.0/20.seg.png"),
        (WHOLE[: HEADER + 600], "truncated or damaged: .* row 20"),
        (WHOLE[:HEADER] + b"x" + WHOLE[HEADER + 1 :], "damaged: .* row 20 .*garbled"),
        (WHOLE + WHOLE, "damaged: .* row 29 .*more data follows"),
        (pa.compress(WHOLE, "gzip", asbytes=True)[:-4], "truncated or damaged: .* row 29"),
        (b"no tar" * 100, "truncated or damaged: .* row 0"),
        (tar([*FILES, ("big.jpg", bytes(5001))]), "5,001 bytes, over the limit of 5,000.* row 29"),
        (tar([*FILES, FILES[-1]]), "a second file v1.0/29.seg.png .* row 29"),
        (tar([("special.jpg", tarfile.LNKTYPE)]), "a link .*special.jpg.*--hard-dereference"),
        (tar([FILES[0], FILES[2], FILES[1]]), r"v1.0/0.\* are not next to each other.*--sort"),
    ],
    ids=range(12),
)
def test_a_bad_tar_is_named_with_its_row(tmp_path, read, monkeypatch, content, message):
    monkeypatch.setattr(tars, "LARGEST_MEMBER", 5000)
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(fl.DataError, match=message) as caught:
        read(tmp_path)
    assert "a.tar" in str(caught.value)
