"""Files of tokens: Megatron's pairs, and flat arrays."""

import os
import struct

import numpy as np
import pytest
import torch
from corpus_fixtures import as_table, check_any_ranks, document

import feedline as fl
from feedline.data.corpus.shards.formats import tokens

TOKENS = np.arange(65_000, 65_500, dtype=np.uint16)


@pytest.fixture(autouse=True)
def small_blocks(new_machine, monkeypatch):
    monkeypatch.setattr(tokens, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(tokens, "_POINTERS_READ", 7)


def write_megatron(prefix, documents, dtype="<u2"):
    lengths, count = np.array(list(map(len, documents)), "<i4"), len(documents)
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], count, count + 1)
    parts = lengths, pointers, np.arange(count + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(header + b"".join(part.tobytes() for part in parts))
    np.concatenate(documents).astype(dtype).tofile(prefix.with_suffix(".bin"))


@pytest.mark.parametrize("pattern", ["", "*"])
def test_megatrons_rows_are_its_sequences(tmp_path, pattern):
    documents = [document(n, 50) for n in range(60)]
    write_megatron(tmp_path / "a", documents[:52])
    write_megatron(tmp_path / "b", documents[52:], "<i4")
    data = fl.Shards(tmp_path / pattern)
    assert [row["tokens"].tolist() for row in data] == [each.tolist() for each in documents]
    ours, tables = (fl.Pack(each, "tokens", 16)[:] for each in (data, as_table(60, 50)))
    assert all(np.array_equal(ours[name], tables[name]) for name in tables)


def write_llm_c(path):
    header = np.array([20240520, 1, len(TOKENS), *[0] * 253], "<i4")
    path.write_bytes(header.tobytes() + TOKENS.tobytes())


@pytest.mark.parametrize(
    ("name", "write", "dtype"),
    [
        ("a.npy", lambda path: np.save(path, TOKENS), None),
        ("a.npy", lambda path: np.save(path, TOKENS.astype(">i4").reshape(50, 10)), None),
        ("a.npy", TOKENS.tofile, np.uint16),
        ("a.bin", TOKENS.tofile, "uint16"),
        ("a.bin", write_llm_c, None),
    ],
)
def test_a_flat_file_is_packed_for_an_embedding(tmp_path, name, write, dtype):
    write(tmp_path / name)
    pack = fl.Pack(fl.Shards(tmp_path, dtype=dtype), "tokens", 24)
    [batch] = fl.Loader(pack, len(pack))
    assert batch["tokens"].dtype == torch.int64
    assert batch["tokens"].tolist() == TOKENS[:480].reshape(20, 24).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["megatron", "npy"])
def test_tokens_come_once_on_any_ranks(tmp_path, kind):
    for name, part in zip("ab", np.split(TOKENS, [450]), strict=True):
        if kind == "npy":
            np.save(tmp_path / name, part)
        else:
            write_megatron(tmp_path / name, np.array_split(part, 7))
    pack = fl.Pack(fl.Shards(tmp_path, lanes=4, window=2), "tokens", 4)
    rows = check_any_ranks(pack, "tokens", ranks=(2, 3, 4, 20))
    assert sorted(rows) == TOKENS.reshape(-1, 4).tolist() != rows


def test_another_dtype_is_other_data(tmp_path):
    TOKENS.tofile(tmp_path / "a.bin")
    sizes = [len(fl.Pack(fl.Shards(tmp_path, dtype=d), "tokens", 1)) for d in ("uint16", "uint32")]
    assert sizes == [500, 250]


def cut(name, write):
    def harm(folder):
        write(folder / name)
        os.truncate(folder / name, 45)

    return harm


def pair(path):
    write_megatron(path, [TOKENS] * 3)


@pytest.mark.parametrize(
    ("write", "dtype", "message"),
    [
        (cut("a.bin", TOKENS.tofile), None, "a.bin has no header .* dtype='uint16'"),
        (cut("a.bin", TOKENS.tofile), "uint16", "45 bytes are no whole number of uint16"),
        (cut("a.bin", TOKENS.tofile), "float32", "dtype must be a type of integers"),
        (cut("a.bin", pair), None, "a.bin is truncated .* 45 bytes instead of 3,000"),
        (cut("a.idx", pair), None, "a.idx is truncated .* too short for its 3 sequences"),
        (cut("a.bin", write_llm_c), None, "a.bin is truncated .* instead of 2,024"),
        (cut("a.npy", lambda path: np.save(path, TOKENS)), None, "a.npy is truncated"),
        (lambda folder: np.save(folder / "a.npy", np.ones(3)), None, "holds float64 .* fl.Table"),
    ],
)
def test_a_bad_file_is_refused_at_once(tmp_path, write, dtype, message):
    write(tmp_path)
    with pytest.raises(fl.FeedlineError, match=message):
        fl.Shards(tmp_path, dtype=dtype)
