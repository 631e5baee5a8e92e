"""Shuffled epochs over Parquet shards of 64 to 512 tokens a row, from a disk and from S3.

    python benchmarks/corpora.py speed [--s3] [--rows 200000] [--rounds 3] [--only NAME ...]
    python benchmarks/corpora.py opening [--s3]
    python benchmarks/corpora.py bounded [--s3] [--rows 200000]

Each reader is a process of its own with an empty cache and no workers, and gives padded batches of
256 rows. Its first epoch includes opening the data. The S3 server is moto, on the loopback. LitData
takes part if it can be imported, and reads a copy in its own format.
"""

import argparse
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from isolation import OFFLINE, alone
from torch.utils.data import DataLoader

import feedline as fl

BATCH, SHARD_ROWS, GROUP_ROWS = 256, 10_000, 2_500
CERTIFY = [
    *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"),
    *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
]


def write_shards(folder, rows, shard_rows=SHARD_ROWS):
    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(rows // shard_rows):
        offsets = np.append(0, random.integers(64, 513, shard_rows).cumsum()).astype(np.int32)
        # As in text, a token's frequency falls with its rank.
        tokens = (50_000 ** random.random(offsets[-1])).astype(np.int32)
        table = pa.table({"tokens": pa.ListArray.from_arrays(offsets, tokens)})
        pq.write_table(table, folder / f"{number:05}.parquet", row_group_size=GROUP_ROWS)


def write_litdata(source, folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=SHARD_ROWS)
    for number, row in enumerate(fl.Shards(source)):
        cache[number] = row["tokens"]
    cache.done()
    cache.merge()


@contextmanager
def served(root, names, s3, secure=False):
    """Give the location of each name in `root`. With `s3`, a folder is copied to a server."""
    locations = {name: str(root / name) for name in names}
    if not s3:
        yield locations
        return
    import boto3

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    if secure:
        key, certificate = str(root / "key.pem"), str(root / "certificate.pem")
        files = ["-keyout", key, "-out", certificate]
        subprocess.run([*CERTIFY, *files], check=True, capture_output=True)
        os.environ.update(AWS_CA_BUNDLE=certificate, SSL_CERT_FILE=certificate)
        command += [f"--ssl-cert={certificate}", f"--ssl-key={key}"]
    os.environ["AWS_ENDPOINT_URL"] = f"{'https' if secure else 'http'}://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            client = boto3.client("s3")
            for name in [name for name in names if (root / name).is_dir()]:
                locations[name] = f"s3://{name}/data"
                client.create_bucket(Bucket=name)
                for path in (root / name).iterdir():
                    client.put_object(Bucket=name, Key=f"data/{path.name}", Body=path.read_bytes())
            yield locations
        finally:
            server.kill()


def padded(rows):
    rows = list(rows)
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for target, row in zip(tokens, rows, strict=True):
        target[: len(row)] = row
    return {"tokens": torch.from_numpy(tokens)}


def table(location):
    return fl.Loader(fl.Table.open(location), BATCH, shuffle=True, seed=0)


def shards(location):
    return fl.Loader(fl.Shards(location), BATCH, shuffle=True, seed=0)


def packed(location):
    return fl.Loader(
        fl.Pack(fl.Shards(location), "tokens", 2048, separator=0), 32, shuffle=True, seed=0
    )


def shuffled_stream(location):
    from datasets import config, load_dataset

    config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Its 5 s after a pass would swamp a short epoch.
    stream = load_dataset("parquet", data_files=f"{location}/*", split="train", streaming=True)
    return stream.shuffle(seed=0, buffer_size=8 * GROUP_ROWS)


def row_by_row(stream):
    return DataLoader(stream, BATCH, collate_fn=lambda rows: padded(r["tokens"] for r in rows))


def hugging_face(location):
    """As usually written: tensors under a DataLoader."""
    return row_by_row(shuffled_stream(location).with_format("torch"))


def hugging_face_lists(location):
    return row_by_row(shuffled_stream(location))


def hugging_face_iter(location):
    """Its fastest way: whole batches from Arrow, without a DataLoader."""
    batches = shuffled_stream(location).with_format("numpy").iter(BATCH)
    return (padded(batch["tokens"]) for batch in batches)


def litdata(location):
    from litdata import StreamingDataLoader, StreamingDataset

    logging.disable()
    data = StreamingDataset(location, shuffle=True, seed=0)
    return StreamingDataLoader(data, batch_size=BATCH, collate_fn=padded)


# The module to import before the clock starts, and the copy of the data that each reads.
READERS = {
    table: ("feedline.data.loader", "corpus.table"),
    shards: ("feedline.data.corpus.shards.source", "parquet"),
    packed: ("feedline.data.corpus.shards.source", "parquet"),
    hugging_face: ("datasets", "parquet"),
    hugging_face_lists: ("datasets", "parquet"),
    hugging_face_iter: ("datasets", "parquet"),
    litdata: ("litdata", "chunks"),
}


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def epochs(reader, location, count):
    """Return each epoch's tokens, and its seconds on the clock and on the CPU."""
    for module in (READERS[reader][0], "feedline.data.loader", "s3fs", "boto3"):
        __import__(module)
    began, results = clocks(), []
    loader = reader(location)
    for _ in range(count):
        tokens = sum(np.count_nonzero(batch["tokens"].numpy()) for batch in loader)
        results.append((tokens, clocks() - began))
        began = clocks()
    return results


def speed(root, options):
    write_shards(root / "parquet", options.rows)
    fl.Table.from_frame(pq.read_table(root / "parquet")).save(root / "corpus.table")
    tokens = fl.Table.open(root / "corpus.table").nbytes // 4 - 2 * (options.rows + 1)
    readers = [r for r in READERS if r.__name__ in options.only and find_spec(READERS[r][0])]
    if litdata in readers:
        alone(write_litdata, root / "parquet", root / "chunks")
    runs = {reader: [] for reader in readers}
    names = {READERS[reader][1] for reader in readers}
    # LitData's client takes only HTTPS.
    with served(root, names, options.s3, secure=True) as locations:
        for reader in readers * options.rounds:
            module, name = READERS[reader]
            count = 1 if module == "datasets" else 2  # A stream keeps nothing for a later epoch.
            results = alone(epochs, reader, locations[name], count)
            assert all(0 <= tokens - seen < 2048 for seen, _ in results), (tokens, results)
            runs[reader].append([options.rows / 1e3 / seconds for _, seconds in results])
    print("Thousand documents a second, and in brackets a second of the reader's CPU time")
    print(f"{'':20}{'first epoch':>16}{'later':>16}")
    for reader, rates in runs.items():
        cells = (f"{wall:.1f} ({cpu:.1f})" for wall, cpu in np.median(rates, 0))
        print(f"{reader.__name__:20}" + "".join(f"{cell:>16}" for cell in cells))


def open_twice(location):
    for module in ("feedline.data.corpus.shards.source", "feedline.data.loader", "s3fs"):
        __import__(module)
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        shards(location)
        seconds.append(time.perf_counter() - began)
    return seconds


def opening(root, options):
    counts = {f"shards-{count}": count for count in (100, 1_000, 10_000)}
    for name, count in counts.items():
        write_shards(root / name, 4 * count, 4)
    print("Seconds to open, as the first process of a machine and as a later one")
    with served(root, counts, options.s3) as locations:
        for name, location in locations.items():
            first, later = alone(open_twice, location)
            print(f"{name:14}{first:8.2f}{later:8.2f}", flush=True)


def peaks(location, limit):
    """Return how far the process's memory grows in an epoch, and the cache's largest size."""
    loader = fl.Loader(fl.Shards(location, cache_limit=limit), BATCH, shuffle=True, seed=0)
    process = psutil.Process()
    memory, disk = [process.memory_info().rss], []
    for _ in loader:
        memory.append(process.memory_info().rss)
        with suppress(FileNotFoundError):
            files = Path(os.environ["FEEDLINE_CACHE"]).rglob("*")
            disk.append(sum(path.stat().st_size for path in files if path.is_file()))
    return max(memory) - memory[0], max(disk)


def bounded(root, options):
    decoded = options.rows * (288 * 4 + 8)
    sizes = {f"limit-times-{times}": options.rows * times // 5 for times in (5, 15, 30, 60)}
    for name, rows in sizes.items():
        write_shards(root / name, rows)
    print(f"With a cache limit of {decoded / 5e6:.1f} MB")
    with served(root, sizes, options.s3) as locations:
        for name, location in locations.items():
            memory, disk = alone(peaks, location, decoded // 5)
            print(f"{name}: {memory / 1e6:.0f} MB more memory, {disk / 1e6:.1f} MB of disk")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (speed, opening, bounded)}
    names = [reader.__name__ for reader in READERS]
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=cases)
    parser.add_argument("--rows", type=int, default=200_000, help=f"a multiple of {SHARD_ROWS}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--s3", action="store_true", help="read from the server, not the disk")
    arguments = parser.parse_args()
    os.environ.update(OFFLINE)
    with tempfile.TemporaryDirectory() as temporary:
        cases[arguments.case](Path(temporary), arguments)
