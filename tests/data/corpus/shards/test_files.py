"""Shards on an S3 server: what is fetched, what faults do, and where credentials stay."""

import gc
import json
import random
import subprocess
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from itertools import chain, cycle, islice, repeat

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

import feedline as fl
from feedline.data.corpus.shards import files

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
