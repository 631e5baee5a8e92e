"""Small corpora, and an S3 server on the loopback behind a proxy that counts and misbehaves."""

import http.client
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl

UNEVEN = (203, 0, 3)
"""The rows of shards that differ widely, of which one is empty, and that are fewer than 4 ranks."""
KEY, SECRET = "AKIAFEEDLINETESTKEY", "a-secret-that-must-not-show"
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Too many requests.</Message></Error>"


def document(row, longest=9):
    return np.random.default_rng(row).integers(1, 30_000, row * 7 % (longest + 1), np.int32)


def write_shards(folder, sizes=UNEVEN, group=10, longest=9, **options):
    """Write Parquet files in which row `n` has the `id` n, and `document(n)` as its `tokens`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for number, ids in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        tokens = pa.array([document(row, longest) for row in ids], pa.list_(pa.int32()))
        table = pa.table({"id": ids, "tokens": tokens})
        pq.write_table(table, folder / f"{number:03}.parquet", row_group_size=group, **options)
    return folder


def as_table(rows, longest=9):
    """The Table that has the rows of `write_shards`."""
    return fl.Table({"id": np.arange(rows), "tokens": [document(n, longest) for n in range(rows)]})


def plain(batch):
    return {name: v if isinstance(v, list) else v.tolist() for name, v in batch.items()}


def global_batches(data, ranks, steps=None, state=None, column="id", **options):
    """Step the loaders of all ranks together. Return the `column` of each step, and the state."""
    options = {"global_batch_size": 16, "shuffle": True, "seed": 1} | options
    loaders = [fl.Loader(data, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    batches = []
    for parts in itertools.islice(zip(*loaders, strict=True), steps):
        real = [part for part, own in zip(parts, loaders, strict=True) if own.current.weight]
        batches.append([row for part in real for row in plain(part)[column]])
    states = [loader.state_dict() for loader in loaders]
    assert states == states[:1] * ranks
    return batches, states[0]


def check_any_ranks(data, column="id", ranks=(2, 3), **options):
    """Check that ranks and a resume change nothing, and return the rows of one pass."""
    options |= {"column": column, "global_batch_size": 12}
    expected, _ = global_batches(data, 1, **options)
    for count in ranks:
        assert global_batches(data, count, **options)[0] == expected
    half = len(expected) // 2
    _, state = global_batches(data, 2, **options | {"steps": half})
    state, rest = json.loads(json.dumps(state)), len(expected) - half
    assert global_batches(data, 3, state=state, **options | {"steps": rest})[0] == expected[half:]
    return [each for batch in expected for each in batch]


def folder_size(folder):
    size = 0
    for path in Path(folder).rglob("*"):
        with suppress(FileNotFoundError):
            size += path.stat().st_size if path.is_file() else 0
    return size


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    """A function that moves to an empty cache folder and returns it. A test begins with one."""

    def move():
        monkeypatch.setenv("FEEDLINE_CACHE", str(folder := tmp_path_factory.mktemp("machine")))
        return folder

    move()
    return move


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks have 2,000 bytes, so that small files have many."""
    from feedline.data.corpus.shards import units
    from feedline.data.corpus.shards.formats import arrow, json_lines, streams, tars

    for module in (streams, json_lines, tars, arrow, units):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2000)


@pytest.fixture
def settle(monkeypatch):
    """A function that waits for the last fetches of the passes that this test has left.

    The threads themselves may last, since they also serve any pass that another test left open.
    """
    from feedline.data.corpus.shards.prefetch import Prefetcher

    running, make_next = set(), Prefetcher._make_next

    def noted(self, queue):
        running.add(threading.get_ident())
        try:
            return make_next(self, queue)
        finally:
            running.discard(threading.get_ident())

    def wait():
        while running:
            time.sleep(0.005)

    monkeypatch.setattr(Prefetcher, "_make_next", noted)
    return wait


class Fetch(NamedTuple):
    name: str
    start: int
    size: int


class Proxy:
    """It notes each range that is fetched. `faults` yields what happens to each next request.

    That is None, "drop", "cut", "throttle", "stall", "crawl" (for 1.5 s), or a status.
    """

    def __init__(self, upstream):
        self.upstream, self.port = upstream, 0
        self.fetches, self.faults, self.connections = [], iter(()), set()
        self.start()

    def start(self):
        self.server = _Server(("127.0.0.1", self.port), _Forwarder)
        self.server.proxy, self.port = self, self.server.server_port
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()
        while self.connections:
            with suppress(OSError):
                self.connections.pop().shutdown(socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.proxy.connections.add(self.connection)
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        proxy = self.server.proxy
        fault = next(proxy.faults, None)
        self.close_connection = fault in ("drop", "cut", "stall")
        if fault == "stall":
            self.rfile.read()  # Until the client hangs up.
        if fault in ("drop", "stall"):
            return
        if isinstance(fault, int):
            status, headers, body = fault, {"Content-Length": 0}, b""
        elif fault == "throttle":
            status, headers, body = 503, {"Content-Length": len(_SLOW_DOWN)}, _SLOW_DOWN
        else:
            status, headers, body = request(proxy.upstream, self.command, self.path, self.headers)
        if status == 206:
            start = int(self.headers["Range"].removeprefix("bytes=").partition("-")[0])
            proxy.fetches.append(Fetch(self.path.rpartition("/")[2], start, len(body)))
        self.send_response_only(status)
        for name in headers.keys() - {"Connection"}:
            self.send_header(name, headers[name])
        self.end_headers()
        if self.command == "GET" and fault == "crawl":
            for piece in np.array_split(np.frombuffer(body, np.uint8), 30):
                self.wfile.write(piece.tobytes())
                time.sleep(0.05)
        elif self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET


def request(port, method, path, headers=(), body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        return response.status, dict(response.headers), response.read()


@pytest.fixture(scope="session")
def s3_server():
    """The port of moto's S3 server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, "The S3 server has not started."
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


class Bucket:
    _numbers = itertools.count()

    def __init__(self, port):
        import boto3

        self.name, self.proxy = f"bucket-{next(self._numbers)}", Proxy(port)
        self.url, self.endpoint = f"s3://{self.name}", f"http://127.0.0.1:{self.proxy.port}"
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint}
        self.client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        self.client.create_bucket(Bucket=self.name)

    def upload(self, folder):
        """Copy the files of a folder to one of its name, and return the URL of that."""
        for path in folder.iterdir():
            self.put(f"{folder.name}/{path.name}", path.read_bytes())
        return f"{self.url}/{folder.name}"

    def put(self, name, content):
        self.client.put_object(Bucket=self.name, Key=name, Body=content)

    def shards(self, url, **options):
        return fl.Shards(url, storage_options=self.options, **options)


@pytest.fixture
def bucket(s3_server, new_machine, tmp_path, monkeypatch):
    """An empty bucket. No client reads the user's settings, or asks any other host."""
    import fsspec

    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    settings = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    made = Bucket(s3_server)
    monkeypatch.setenv("AWS_ENDPOINT_URL", made.endpoint)
    yield made
    made.proxy.stop()
    fsspec.get_filesystem_class("s3").clear_instance_cache()
