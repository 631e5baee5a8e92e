"""Shards on a server: what is fetched, what faults do, and where credentials stay."""

import gc
import hashlib
import json
import os
import pickle
import random
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, cycle, islice, repeat

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_fixtures import (
    KEY,
    SECRET,
    UNEVEN,
    as_table,
    folder_size,
    global_batches,
    plain,
    request,
    write_shards,
)
from fsspec.implementations.memory import MemoryFileSystem

import feedline as fl
from feedline.data.corpus.shards import clients, files

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "web")


def group_starts(folder):
    """Each row group's number among all, by its file and the place at which it begins."""
    starts = [
        (path.name, group.column(0).dictionary_page_offset)
        for path in sorted(folder.iterdir())
        for metadata in [pq.read_metadata(path)]
        for group in map(metadata.row_group, range(metadata.num_row_groups))
    ]
    return {start: number for number, start in enumerate(starts)}


def test_global_batches_are_those_of_local_files_on_any_ranks(bucket, folder, new_machine):
    url, expected = bucket.upload(folder), global_batches(fl.Shards(folder), 1)
    assert sorted(chain(*expected[0])) == list(range(sum(UNEVEN)))
    listed = [f"{url}/{number:03}.parquet" for number in range(3)]
    for ranks, location in enumerate((url, f"{url}/", f"{url}/*.parquet", listed), 1):
        new_machine()
        assert global_batches(bucket.shards(location), ranks) == expected


def test_a_pattern_in_a_missing_bucket_names_the_bucket(bucket):
    with pytest.raises(ValueError, match="or its bucket does not exist"):
        bucket.shards("s3://absent/*.parquet")


def test_saved_tables_and_plain_http(bucket, folder, tmp_path):
    as_table(30).save(tmp_path / "tables" / "code.table")
    data = fl.Shards(bucket.upload(tmp_path / "tables"))  # The environment has the credentials.
    assert str(data[:]) == str(as_table(30)[:])
    bucket.upload(folder)
    bucket.client.put_object_acl(Bucket=bucket.name, Key="web/002.parquet", ACL="public-read")
    data = fl.Shards(f"{bucket.endpoint}/{bucket.name}/web/002.parquet")
    assert data[:]["id"].tolist() == [203, 204, 205]


def test_a_machine_reads_only_footers_to_open_and_only_once(bucket, tmp_path):
    folder = write_shards(tmp_path / "web", [300] * 3, 100, longest=400)
    url, fetches = bucket.upload(folder), bucket.proxy.fetches
    bucket.shards(url)
    assert 0 < sum(fetch.size for fetch in fetches) < folder_size(folder) / 50
    fetches.clear()
    assert (len(fl.Pack(bucket.shards(url), "tokens", 8)) > 0, fetches) == (True, [])
    list(fl.Loader(bucket.shards(url, columns=["id"]), 100))
    assert sum(fetch.size for fetch in fetches) < folder_size(folder) / 20


def test_a_resume_at_any_step_fetches_only_its_own_window(bucket, tmp_path, new_machine, settle):
    folder = write_shards(tmp_path / "web", [90, 30])
    url, numbers, options = bucket.upload(folder), group_starts(folder), {"global_batch_size": 10}
    local = fl.Shards(folder, window=3)
    expected, _ = global_batches(local, 1, **options)
    for step in range(12):
        _, state = global_batches(local, 1, step, **options)
        new_machine()
        data = bucket.shards(url, window=3)
        bucket.proxy.fetches.clear()
        assert global_batches(data, 2, 1, state, **options)[0] == [expected[step]]
        settle()
        window = {row // 10 for rows in expected[step // 3 * 3 :][:3] for row in rows}
        fetched = sorted(numbers[name, start] for name, start, _ in bucket.proxy.fetches)
        assert set(fetched) <= window
        assert len(set(fetched)) == len(fetched) > 0


def test_the_next_window_is_fetched_while_the_loop_works(bucket, tmp_path):
    data = bucket.shards(bucket.upload(write_shards(tmp_path / "web", [400], 40)), window=2)
    bucket.proxy.fetches.clear()
    stream, deadline = iter(fl.Loader(data, 8, shuffle=True, seed=0)), time.monotonic() + 60
    list(islice(stream, 2))
    while len(bucket.proxy.fetches) < 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(bucket.proxy.fetches) == 4


RANK = """
import json, sys
import feedline as fl

url, limit, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
data = fl.Shards(url, cache_limit=limit, window=4)
loader = fl.Loader(data, global_batch_size=20, shuffle=True, seed=1, rank=rank, world_size=4)
for batch in loader:
    print(json.dumps(batch["id"].tolist()), flush=True)
    input()
"""


@pytest.mark.usefixtures("preloaded")
def test_four_ranks_fetch_the_data_once_and_stay_within_the_limit(bucket, tmp_path, new_machine):
    folder = write_shards(tmp_path / "web", [1700, 0, 300], 20, longest=400)
    expected, _ = global_batches(fl.Shards(folder, window=4), 1, global_batch_size=20)
    url, cache, limit = bucket.upload(folder), new_machine(), as_table(2000, 400).nbytes // 5
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        commands = [[sys.executable, "-c", RANK, url, str(limit), str(rank)] for rank in range(4)]
        ranks = [stack.enter_context(subprocess.Popen(line, **pipes)) for line in commands]
        for rows in expected:  # In lockstep, as under DDP.
            assert [row for rank in ranks for row in json.loads(rank.stdout.readline())] == rows
            assert folder_size(cache) <= limit
            for rank in ranks:
                print(file=rank.stdin, flush=True)
    assert [rank.returncode for rank in ranks] == [0] * 4
    assert 0.9 < sum(fetch.size for fetch in bucket.proxy.fetches) / folder_size(folder) <= 1.1


def test_forked_workers_leave_the_connections_of_their_parent_alone(bucket, folder, monkeypatch):
    monkeypatch.setattr(files, "RETRY_SECONDS", 0)
    url = bucket.upload(folder)
    data = bucket.shards(url, window=2)
    collecting = {"num_workers": 2, "worker_init_fn": lambda _: gc.collect()}
    assert global_batches(data, 1, **collecting) == global_batches(fl.Shards(folder, window=2), 1)
    connections = len(bucket.proxy.connections)
    assert len(bucket.shards(f"{url}/002.parquet")) == 3
    assert len(bucket.proxy.connections) == connections


@pytest.mark.parametrize("fault", ["drop", "cut", "throttle"])
def test_a_faulty_server_changes_no_batch(bucket, tmp_path, fault):
    folder = write_shards(tmp_path / "web", [60, 0, 25])
    url, expected = bucket.upload(folder), list(map(plain, fl.Loader(fl.Shards(folder), 16)))
    # The first faults outlast the client's own attempts.
    bucket.proxy.faults = chain([None] * 4, [fault] * 8, cycle([None, None, None, fault]))
    before = random.getstate()
    assert list(map(plain, fl.Loader(bucket.shards(url), 16))) == expected
    assert random.getstate() == before


def test_a_server_that_restarts_changes_no_batch(bucket, folder):
    url, (expected, _) = bucket.upload(folder), global_batches(fl.Shards(folder, window=2), 1)
    stream = iter(fl.Loader(bucket.shards(url, window=2), 16, shuffle=True, seed=1))
    seen = list(islice(stream, 2))
    bucket.proxy.stop()
    (restart := threading.Timer(1.5, bucket.proxy.start)).start()
    assert [batch["id"].tolist() for batch in (*seen, *stream)] == expected
    restart.join()


def test_retries_end_and_the_pass_goes_on_from_its_state(bucket, folder, monkeypatch):
    monkeypatch.setattr(files, "RETRY_SECONDS", 0.5)
    loader = fl.Loader(bucket.shards(bucket.upload(folder)), 10)
    bucket.proxy.stop()
    with pytest.raises(fl.FeedlineError, match=r"000.parquet, and trying again did not help"):
        list(loader)
    bucket.proxy.start()
    loader.load_state_dict(loader.state_dict())
    assert [row for batch in loader for row in batch["id"].tolist()] == list(range(sum(UNEVEN)))


def test_missing_truncated_and_changed_shards_are_named(bucket, folder):
    url, name = bucket.upload(folder), f"s3://{bucket.name}/web/002.parquet"
    data, content = bucket.shards(url), (folder / "002.parquet").read_bytes()
    bucket.put("web/002.parquet", content[:10] + bytes([content[10] ^ 1]) + content[11:])
    with pytest.raises(fl.FeedlineError, match=f"{name} has changed since it was opened. Put"):
        data[-1]
    bucket.put("web/002.parquet", content[:100])
    with pytest.raises(fl.FeedlineError, match=f"{name} has changed .* to 100 bytes"):
        data[-1]
    with pytest.raises(fl.FeedlineError, match=f"{name} is truncated"):
        bucket.shards(url)
    bucket.client.delete_object(Bucket=bucket.name, Key="web/002.parquet")
    with pytest.raises(fl.FeedlineError, match=f"{name} is missing"):
        data[-1]
    bucket.put("web/002.parquet", content)
    assert data[-1]["id"] == 205
    for location in (name.replace("002", "7"), "s3://no-bucket/web", "s3://no-bucket/web/*.pq"):
        with pytest.raises(fl.FeedlineError, match=f"is missing|no shards at {location[:-4]}"):
            bucket.shards(location)


def failure(action):
    with pytest.raises(fl.FeedlineError) as caught:
        action()
    text = "".join(traceback.format_exception(caught.value))
    assert (KEY in text, SECRET in text) == (False, False)
    return str(caught.value)


def test_wrong_credentials_are_named_and_not_shown(bucket, folder, s3_server):
    url = bucket.upload(folder)
    data = bucket.shards(url)
    switch = s3_server, "POST", "/moto-api/reset-auth", {"Content-Type": "text/plain"}
    request(*switch, b"0")  # The server now checks keys, and it has issued none.
    try:
        for location in (url, f"{url}/*.parquet", f"{url}/000.parquet"):
            message = failure(lambda location=location: bucket.shards(location))
            assert message.startswith(f"Access to {location} was denied")
            assert "Check the credentials" in message
        assert "000.parquet was denied" in failure(lambda: data[0])
    finally:
        request(*switch, b"inf")


def test_a_message_shows_no_credential_wherever_it_was_given(bucket, monkeypatch):
    monkeypatch.setattr(files, "LISTING_RETRY_SECONDS", 0)
    host, bucket.proxy.faults = bucket.endpoint.removeprefix("http://"), repeat("throttle")
    for url in (f"http://{KEY}:{SECRET}@{host}/a.pq", f"http://{host}/a.pq?signature={SECRET}"):
        assert f"{host}/a.pq" in failure(lambda url=url: fl.Shards(url))
    for options in ({"secret_key": SECRET}, {"client_kwargs": {"region_name": f"{SECRET}!"}}):
        options |= bucket.options
        assert "storage_options" in failure(
            lambda o=options: fl.Shards(bucket.url, storage_options=o)
        )


def count_ids(trial, data):
    loader = fl.Loader(data, 50, shuffle=True)
    trial.track(loader=loader)
    trial.report(total=sum(int(batch["id"].sum()) for batch in loader))


@pytest.mark.usefixtures("preloaded")
def test_no_credential_reaches_a_state_the_cache_or_a_run(bucket, folder, new_machine, tmp_path):
    cache, data = new_machine(), bucket.shards(bucket.upload(folder))
    settings = {"metric": "total", "mode": "min", "trials": 2, "jobs": 2, "quiet": True}
    trainable = fl.with_parameters(count_ids, data=data)
    run = fl.sweep(trainable, {"x": {"uniform": [0, 1]}}, out=tmp_path / "run", **settings)
    assert run.best["metrics"]["total"] == sum(range(sum(UNEVEN)))
    mix = fl.Mix({"web": fl.Pack(data, "tokens", 8)}, {"web": 1})
    states = [fl.Loader(each, 4, repeat=True).state_dict() for each in (data, mix)]
    written = [path for top in (cache, run.path) for path in top.rglob("*") if path.is_file()]
    everything = repr([states, data, mix, written, [path.read_bytes() for path in written]])
    assert (KEY in everything, SECRET in everything) == (False, False)


@pytest.fixture
def public(bucket, folder):
    """A URL at which plain HTTP gives the rows 203 to 205."""
    bucket.upload(folder)
    bucket.client.put_object_acl(Bucket=bucket.name, Key="web/002.parquet", ACL="public-read")
    return f"{bucket.endpoint}/{bucket.name}/web/002.parquet"


@pytest.mark.parametrize("fault", ["drop", 429, 503])
def test_an_http_outage_is_waited_out_and_is_no_missing_file(bucket, public, fault, monkeypatch):
    bucket.proxy.faults = iter([fault] * 4)
    data = fl.Shards(public)
    bucket.proxy.faults = iter([None, *[fault] * 4])  # The check after the download meets it.
    assert data[0]["id"] == 203
    monkeypatch.setattr(files, "LISTING_RETRY_SECONDS", 0)
    bucket.proxy.faults = repeat(fault)
    assert "trying again did not help" in failure(lambda: fl.Shards(public))


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "was denied"), (403, "was denied"), (404, "is missing"), (400, "Check the URL")],
)
def test_a_refusal_over_http_is_not_tried_again(bucket, public, status, message):
    data = fl.Shards(public)
    for action in (lambda: fl.Shards(public), lambda: data[0]):
        bucket.proxy.faults = iter([status] * 3)  # A second attempt would succeed.
        assert message in failure(action)


def test_a_file_that_has_shrunk_is_named_over_http(bucket, public):
    data = fl.Shards(public)
    bucket.client.put_object(Bucket=bucket.name, Key="web/002.parquet", Body=b"", ACL="public-read")
    assert "has changed since it was opened" in failure(lambda: data[0])


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_a_stall_is_given_up_and_a_slow_download_is_not(
    bucket, public, protocol, monkeypatch, new_machine
):
    monkeypatch.setattr(clients, "STALL_SECONDS", 1.0)
    url = public if protocol == "http" else f"{bucket.url}/web/002.parquet"
    data = fl.Shards(url)
    bucket.proxy.faults = iter(["stall"])
    assert data[0]["id"] == 203
    new_machine()
    data, bucket.proxy.faults = fl.Shards(url), repeat("crawl")
    assert data[0]["id"] == 203


def test_the_users_own_timeouts_are_kept(bucket, public):
    s3 = clients.connect(bucket.url, {"config_kwargs": {"read_timeout": 99}}).system
    assert (s3.config_kwargs["read_timeout"], s3.config_kwargs["connect_timeout"]) == (99, 20)
    given = {"client_kwargs": {"timeout": None}}
    assert clients.connect(public, given).system.client_kwargs == {"timeout": None}
    assert clients.connect(f"simplecache::{public}", {}).system.fs.client_kwargs["timeout"].connect


def test_a_client_outside_the_instance_cache_is_made_once_and_freed(bucket, folder, settle):
    url = bucket.upload(folder)
    data = fl.Shards(url, storage_options=bucket.options | {"skip_instance_cache": True})
    gc.collect()
    before = len(clients._live)
    assert len(data[:]["id"]) == sum(UNEVEN)
    assert len(clients._live) == before
    assert len(bucket.proxy.connections) < 20
    assert pickle.loads(pickle.dumps(data))._source.files.systems._clients == {}
    del data
    gc.collect()
    assert len(clients._live) == before - 1


@pytest.fixture
def serve(new_machine, monkeypatch):
    """A function that serves `answer(path)`, some headers and a body, and returns the address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            headers, body = self.server.answer(self.path)
            if asked := self.headers["Range"]:
                start, last = map(int, asked.removeprefix("bytes=").split("-"))
                body = body[start : last + 1]
            self.send_response_only(206 if asked else 200)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    def start(answer):
        server.answer = answer
        return f"http://127.0.0.1:{server.server_port}"

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield start
        server.shutdown()


def parquet(ids, group=10):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": ids}), sink, row_group_size=group, compression="none")
    return sink.getvalue().to_pybytes()


def test_urls_that_differ_in_their_query_share_no_cache_and_store_no_secret(serve, new_machine):
    cache, same_age = new_machine(), {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    address = serve(lambda path: (same_age, parquet([int(path[-1])])))
    address = address.replace("//", f"//me:{KEY}@")
    for limit in (None, "1MB"):
        for number in range(2):
            data = fl.Shards(f"{address}/get?sig={SECRET}&file={number}", cache_limit=limit)
            for each in (data, data.filter(lambda row: True)):
                assert [batch["id"].tolist() for batch in fl.Loader(each, 1)] == [[number]]
    everything = repr([(path, path.is_file() and path.read_bytes()) for path in cache.rglob("*")])
    assert (KEY in everything, SECRET in everything) == (False, False)


def test_the_hub_is_not_listed_again_for_each_row_group(serve, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_OFFLINE", False)
    stored = {"large.parquet": parquet(range(200)), "small.parquet": parquet(range(200, 400))}
    calls = []

    def answer(path):
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in stored.items()}
        if "/resolve/" in path:
            name = path.rpartition("/")[2]
            return {"ETag": f'"{digests[name]}"'}, stored[name]
        calls.append(path)
        large, small = (
            {"type": "file", "path": name, "size": len(stored[name]), "oid": digests[name]}
            for name in stored
        )
        large |= {"oid": "pointer", "lfs": {"oid": large["oid"], "size": 1, "pointerSize": 1}}
        return {}, json.dumps([large, small] if "/tree/" in path else {"id": "me/web"}).encode()

    options = {"endpoint": serve(answer), "token": False}
    data = fl.Shards("hf://datasets/me/web/*.parquet", storage_options=options)
    assert all("/datasets/me/web" in path for path in calls)
    calls.clear()
    assert [int(data[row]["id"]) for row in range(10, 390, 10)] == list(range(10, 390, 10))
    assert calls == []
    for name, row in zip(stored, (0, 399), strict=True):
        stored[name] = stored[name][:10] + b"x" + stored[name][11:]
        assert f"{name} has changed" in failure(lambda row=row: data[row])


def test_a_store_that_reports_as_gcsfs_does(new_machine):
    described = {"etag": "a", "generation": "1"}

    class Store(MemoryFileSystem):
        protocol = "gcslike"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gcslike://"))

        def info(self, path, **options):
            if not described:
                raise OSError(f"Forbidden: {path}")
            return super().info(path) | described

    fsspec.register_implementation("gcslike", Store, clobber=True)
    Store().pipe(url := f"gcslike://{os.getpid()}.parquet", parquet(range(30)))
    data = fl.Shards(url)
    described["etag"] = "b"  # Only its metadata was edited.
    assert data[0]["id"] == 0
    described["generation"] = "2"
    assert "has changed" in failure(lambda: data[10])
    described.clear()
    assert "was denied" in failure(lambda: data[20])
