"""Shuffled epochs over Parquet shards of 64 to 512 tokens a row, from a disk and from S3.

    python benchmarks/corpora.py speed [--rows 400000] [--rounds 3] [--only NAME ...]
    python benchmarks/corpora.py opening
    python benchmarks/corpora.py bounded [--rows 400000]

Each reader is a process of its own with an empty cache and no workers, and gives padded batches of
256 rows. Its first epoch includes opening the data. The S3 server is moto, on the loopback. LitData
takes part if it can be imported, and reads a copy in its own format.
"""

import argparse
import logging
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

import feedline as fl

BATCH, SHARD_ROWS, GROUP_ROWS = 256, 10_000, 2_500
# No client asks any host but the server that is started here.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "benchmark",
    "AWS_SECRET_ACCESS_KEY": "benchmark",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}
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
def s3_copy(root, names):
    """Start a server, and put each of the named folders into a bucket of its name."""
    import boto3

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # LitData's client takes only HTTPS, so the server gets a certificate that the readers trust.
    key, certificate = str(root / "key.pem"), str(root / "certificate.pem")
    subprocess.run([*CERTIFY, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    os.environ.update(AWS_CA_BUNDLE=certificate, SSL_CERT_FILE=certificate)
    os.environ["AWS_ENDPOINT_URL"] = f"https://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--ssl-cert={certificate}", f"--ssl-key={key}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            client = boto3.client("s3")
            for name in names:
                client.create_bucket(Bucket=name)
                for path in (root / name).iterdir():
                    client.put_object(Bucket=name, Key=f"data/{path.name}", Body=path.read_bytes())
            yield
        finally:
            server.kill()


def alone(function, *arguments):
    """Call the function in a new process, whose caches are empty."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(FEEDLINE_CACHE=cache, HF_HOME=cache, LITDATA_CACHE_DIR=cache)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()


def padded(rows):
    rows = list(rows)
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for target, row in zip(tokens, rows, strict=True):
        target[: len(row)] = row
    return {"tokens": torch.from_numpy(tokens)}


def table(location):
    return fl.Loader(fl.Table.open(location), BATCH, shuffle=True)


def shards(location):
    return fl.Loader(fl.Shards(location), BATCH, shuffle=True)


def packed(location):
    return fl.Loader(fl.Pack(fl.Shards(location), "tokens", 2048, separator=0), 32, shuffle=True)


def shuffled_stream(location):
    from datasets import load_dataset

    stream = load_dataset("parquet", data_files=f"{location}/*", split="train", streaming=True)
    return stream.shuffle(seed=0, buffer_size=8 * GROUP_ROWS)


def hugging_face(location):
    """Under a DataLoader. Rows as lists are faster there than `with_format` makes them."""
    stream = shuffled_stream(location)
    return DataLoader(stream, BATCH, collate_fn=lambda rows: padded(r["tokens"] for r in rows))


def hugging_face_iter(location):
    """Its fastest way: whole batches from Arrow, without a DataLoader."""
    batches = shuffled_stream(location).with_format("numpy").iter(BATCH)
    return (padded(batch["tokens"]) for batch in batches)


def litdata(location):
    from litdata import StreamingDataLoader, StreamingDataset

    logging.disable()
    data = StreamingDataset(location, shuffle=True)
    return StreamingDataLoader(data, batch_size=BATCH, collate_fn=padded)


# The module to import before the clock starts, and the copy of the data that each reads.
READERS = {
    table: ("feedline.loading", "corpus.table"),
    shards: ("feedline.datasets.shards.groups", "parquet"),
    packed: ("feedline.datasets.shards.groups", "parquet"),
    hugging_face: ("datasets", "parquet"),
    hugging_face_iter: ("datasets", "parquet"),
    litdata: ("litdata", "chunks"),
}


def epochs(reader, location, count):
    """Return the seconds and the tokens of each epoch."""
    for module in (READERS[reader][0], "feedline.loading", "s3fs", "boto3"):
        __import__(module)
    began, results = time.perf_counter(), []
    loader = reader(location)
    for _ in range(count):
        tokens = sum(np.count_nonzero(batch["tokens"].numpy()) for batch in loader)
        results.append((time.perf_counter() - began, tokens))
        began = time.perf_counter()
    return results


def speed(root, options):
    write_shards(root / "parquet", options.rows)
    fl.Table.from_frame(pq.read_table(root / "parquet")).save(root / "corpus.table")
    tokens = fl.Table.open(root / "corpus.table").nbytes // 4 - 2 * (options.rows + 1)
    readers = [r for r in READERS if r.__name__ in options.only and find_spec(READERS[r][0])]
    if litdata in readers:
        alone(write_litdata, root / "parquet", root / "chunks")
    cases = [(reader, str(root / READERS[reader][1])) for reader in readers]
    remote = [reader for reader in readers if reader is not table and not options.local]
    cases += [(reader, f"s3://{READERS[reader][1]}/data") for reader in remote]
    runs = {case: [] for case in cases}
    with s3_copy(root, {READERS[reader][1] for reader in remote}):
        for _ in range(options.rounds):
            for reader, location in cases:
                count = 1 if READERS[reader][0] == "datasets" else 2  # It keeps nothing.
                results = alone(epochs, reader, location, count)
                assert all(0 <= tokens - seen < 2048 for _, seen in results), (tokens, results)
                runs[reader, location].append([options.rows / 1e3 / s for s, _ in results])
    print(f"{'Thousand documents a second':30}{'first':>8}{'later':>8}")
    for (reader, location), rates in runs.items():
        label = f"{reader.__name__}, {'S3' if '://' in location else 'local'}"
        medians = map(statistics.median, zip(*rates, strict=True))
        print(f"{label:30}" + "".join(f"{rate:8.1f}" for rate in medians))


def open_twice(location):
    for module in ("feedline.datasets.shards.groups", "feedline.loading", "s3fs"):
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
    with s3_copy(root, () if options.local else counts):
        for name, count in counts.items():
            for location in [str(root / name), f"s3://{name}/data"][: 2 - options.local]:
                first, later = alone(open_twice, location)
                place = "S3" if "://" in location else "local"
                print(f"{count:6} shards, {place:6}{first:8.2f}{later:8.2f}", flush=True)


def peaks(location, limit):
    """Return how far the process's memory grows in an epoch, and the cache's largest size."""
    loader = fl.Loader(fl.Shards(location, cache_limit=limit), BATCH, shuffle=True)
    process, memory, disk = psutil.Process(), [], []
    for _ in loader:
        memory.append(process.memory_info().rss)
        with suppress(FileNotFoundError):
            files = Path(os.environ["FEEDLINE_CACHE"]).rglob("*")
            disk.append(sum(path.stat().st_size for path in files if path.is_file()))
    return max(memory) - memory[0], max(disk)


def bounded(root, options):
    decoded = options.rows * (288 * 4 + 8)
    print(f"With a cache limit of {decoded / 5e6:.0f} MB")
    for times in (5, 15):
        write_shards(folder := root / str(times), options.rows * times // 5)
        memory, disk = alone(peaks, str(folder), decoded // 5)
        print(f"{times} times that: {memory / 1e6:.0f} MB more memory, {disk / 1e6:.1f} MB of disk")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (speed, opening, bounded)}
    names = [reader.__name__ for reader in READERS]
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=cases)
    parser.add_argument("--rows", type=int, default=400_000, help=f"a multiple of {SHARD_ROWS}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--local", action="store_true", help="leave out S3")
    arguments = parser.parse_args()
    os.environ.update(OFFLINE)
    with tempfile.TemporaryDirectory() as temporary:
        cases[arguments.case](Path(temporary), arguments)
