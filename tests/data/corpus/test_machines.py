"""Ranks under torchrun, as machines with a cache each. This file is also their script."""

import faulthandler
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

import feedline as fl

BLOCKS, BLOCK_ROWS, BATCH = 16 * 20, 24, 192
ROWS = BLOCKS * BLOCK_ROWS
CASES = {
    # The case's files, its ranks, whether those share one machine, and the most work in corpora.
    "stored-4": ("s3", 4, False, 1.25),
    "processed-4": ("parquet", 4, False, 1.25),
    "processed-3": ("parquet", 3, False, 1.5),
    "compressed-4": ("jsonl.gz", 4, False, 1.25),
    "together-4": ("parquet", 4, True, 1.0),
}


def as_tokens(batch):
    """Stand in for a tokenizer, and note the rows that it was given."""
    with Path(os.environ["LOG"]).open("a") as log:
        log.write(f"{batch['id'][0]}\n")
    return {"tokens": [[row] * (row % 5 + 2) for row in batch["id"]]}


def loader_of(case, folder, url, options, **ranks):
    files = CASES[case][0]
    data = fl.Shards(url, storage_options=options) if files == "s3" else fl.Shards(folder / files)
    if not case.startswith("stored"):
        data = fl.Pack(data.map(as_tokens, batched=True), "tokens", 4)
    return fl.Loader(data, global_batch_size=BATCH, shuffle=True, seed=0, **ranks)


def rows_of(loader):
    for batch in loader:
        rows = next(iter(batch.values())).tolist()
        yield rows if loader.current.weight else []


def run_rank(folder, url, options):
    from feedline.data.corpus.steps import functions

    functions._FunctionStep._repeat = lambda *arguments, **options: None  # It would be counted.
    faulthandler.dump_traceback_later(300, exit=True)  # A hang shows where it is.
    dist.init_process_group("gloo")
    rank, found = dist.get_rank(), {}
    groups = {4: None, 3: dist.new_group([0, 1, 2])}
    for case, (_, ranks, is_shared, _) in CASES.items():
        os.environ["FEEDLINE_CACHE"] = str(folder / f"{case}-{0 if is_shared else rank}")
        os.environ["LOG"] = str(folder / f"{case}.log")
        if rank < ranks:
            loader, found[case] = loader_of(case, folder, url, options, group=groups[ranks]), []
            dist.barrier(groups[ranks])
            for rows in rows_of(loader):
                found[case].append(rows)
                dist.all_reduce(torch.zeros(1), group=groups[ranks])
        dist.barrier()
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def files_of(suffix):
    """Yield the content of each file. Each row group, or each compressed file, is a block."""
    for ids in np.arange(ROWS).reshape(4 if suffix == "parquet" else BLOCKS, -1):
        if suffix == "parquet":
            pq.write_table(pa.table({"id": ids}), sink := pa.BufferOutputStream(), BLOCK_ROWS)
            yield sink.getvalue().to_pybytes()
        else:
            yield gzip.compress("".join(f'{{"id": {row}}}\n' for row in ids).encode())


@pytest.mark.slow
def test_machines_fetch_and_process_little_more_than_their_share(
    bucket, python, tmp_path, monkeypatch
):
    for suffix in ("jsonl.gz", "parquet"):
        (tmp_path / suffix).mkdir()
        for number, content in enumerate(files_of(suffix)):
            (tmp_path / suffix / f"{number:03}.{suffix}").write_bytes(content)
    url = bucket.upload(tmp_path / "parquet")
    launch = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=4"]
    done = subprocess.run(
        [python.path, *launch, __file__, tmp_path, url, json.dumps(bucket.options)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    # The preloaded Python has imported the launcher already, about which `-m` warns.
    assert all("<frozen runpy>" in line for line in done.stderr.splitlines() if "Warning" in line)
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    footers = map(pq.read_metadata, (tmp_path / "parquet").iterdir())
    groups = (footer.row_group(n) for footer in footers for n in range(BLOCKS // 4))
    largest = max(group.column(0).total_compressed_size for group in groups)
    monkeypatch.setenv("LOG", os.devnull)
    for case, (suffix, ranks, _, most) in CASES.items():
        if suffix == "s3":
            work = sum(64 < fetch.size <= largest for fetch in bucket.proxy.fetches)
        else:
            work = len((tmp_path / f"{case}.log").read_text().splitlines())
        assert BLOCKS <= work <= most * BLOCKS, case
        steps = zip(*(each[case] for each in found[:ranks]), strict=True)
        batches = [[row for part in step for row in part] for step in steps]
        monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / f"{case}-0"))
        alone = loader_of(case, tmp_path, url, bucket.options, rank=0, world_size=1)
        assert batches == list(rows_of(alone))


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
