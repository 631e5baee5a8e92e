"""Finding and reading shards through fsspec, with retries."""

import os
import re
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import fsspec
from tenacity import (
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_before_delay,
    wait_exponential,
)

from feedline.common import stages
from feedline.data.corpus.shards.clients import Client, connect
from feedline.data.corpus.shards.faults import explained, failure, is_outage, is_timeout, masked
from feedline.data.corpus.shards.listing import list_files
from feedline.errors import ArgumentError, DataError, WorkFailed

S = TypeVar("S")
T = TypeVar("T")

RETRY_SECONDS = 60.0
# Until a listing has succeeded, a wrong address is likelier than an outage.
LISTING_RETRY_SECONDS = 5.0

_QUEUED_FOR_THREAD = 4
_SERVER = re.compile(r"([^/]*://[^/]*)?")


@dataclass(frozen=True, repr=False)
class Shard:
    """A file that `url` led to. The value of its `stamp`, such as an ETag, changes when it does."""

    url: str
    path: str
    size: int
    stamp: tuple[str, str] | None
    is_local: bool

    def __repr__(self) -> str:
        """Name the file, without any credential that its URL holds."""
        has_scheme = self.is_local or "://" in self.path
        return masked(self.path if has_scheme else f"{self.url.partition('://')[0]}://{self.path}")


class FileSystems:
    """Access to files with the user's `storage_options`. Each process has clients of its own, so
    it can be pickled and forked.

    Only a `patient` call tries again. Background threads make none, since an exit waits for them.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._clients: dict[Hashable, Client] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._options, self._clients = state["_options"], {}

    def find(
        self,
        suffixes: tuple[str, ...],
        data_files: Callable[[str, list[str]], list[str]],
        url: str,
        patient: bool,
    ) -> list[Shard]:
        """Return the file at `url`, the files that it matches, or a folder's files with `suffixes`.

        They are sorted by name. Of a folder's files, `data_files` chooses.
        """
        client = self._client(url)

        def choose(names: list[str]) -> list[str]:
            return data_files(masked(url), [n for n in names if n.lower().endswith(suffixes)])

        def described() -> list[Shard]:
            client.refresh()
            shards = []
            for name, info in sorted(list_files(client, self._path(url), choose).items()):
                if info.get("size") is None:  # The listing gives no sizes.
                    info = client.system.info(name)
                if info["type"] != "directory":
                    stamp = next(iter(client.stamps(info).items()), None)
                    shards.append(Shard(url, name, info["size"], stamp, client.is_local))
            return shards

        seconds = LISTING_RETRY_SECONDS if patient else 0
        if not (shards := self._retrying(described, url, masked(url), seconds)):
            bucket = ", or its bucket does not exist" if url.startswith(("s3", "gs")) else ""
            raise DataError(
                f"There are no shards at {masked(url)}{bucket}. Give a file, a pattern such as "
                f"'folder/*.parquet', or a folder with files that end in {', '.join(suffixes)}."
            )
        return shards

    def beside(self, shard: Shard, suffix: str, patient: bool) -> Shard | None:
        """Return the file whose name differs from the shard's only in its `suffix`, if any."""
        system, path = self._client(shard.url).system, shard.path.rpartition(".")[0] + suffix

        def look() -> Shard | None:
            try:
                return Shard(shard.url, path, system.info(path)["size"], None, shard.is_local)
            except FileNotFoundError as error:
                if is_outage(error):
                    raise
                return None

        return self._retrying(look, shard.url, repr(shard), RETRY_SECONDS if patient else 0)

    def read(
        self, shard: Shard, spans: Sequence[tuple[int, int]], patient: bool, *, verify: bool = False
    ) -> list[bytes]:
        """Read the bytes of each span. With `verify`, make sure that they are the listed file's."""
        client = self._client(shard.url)

        def check() -> None:
            info = client.current(shard.path)
            if info["size"] not in (None, shard.size):
                raise _changed(shard, f", from {shard.size:,} to {info['size']:,} bytes")
            # A listing may have given another kind of stamp than this request does.
            if shard.stamp and client.stamps(info).get(shard.stamp[0]) not in (
                None,
                shard.stamp[1],
            ):
                raise _changed(shard)

        def span(start: int, stop: int) -> bytes:
            if start == stop:  # HTTP has no empty range.
                return b""
            content = client.read(shard.path, start, stop)
            stages.note_fetched(len(content))
            if len(content) != stop - start:
                problem = f"{len(content):,} bytes came for a range of {stop - start:,}"
                raise OSError(problem) if len(content) < stop - start else ValueError(problem)
            return content

        def read() -> list[bytes]:
            try:
                contents = [span(start, stop) for start, stop in spans]
            except Exception as error:
                if not is_timeout(error):  # The range may lie past the end of a shortened file.
                    check()
                raise
            if verify:
                check()
            return contents

        return self._retrying(read, shard.url, repr(shard), RETRY_SECONDS if patient else 0)

    def _client(self, url: str) -> Client:
        """Return the client for a URL's server. Threads share one only if it is asynchronous."""
        shared = os.getpid(), url if "::" in url else _SERVER.findall(url)[0]
        own = shared, threading.get_ident()
        if client := self._clients.get(shared) or self._clients.get(own):
            return client
        try:
            client = connect(url, self._options)
            return self._clients.setdefault(shared if client.system.async_impl else own, client)
        except ImportError as error:
            hint = " Run: pip install 'feedline[s3]'." if url.startswith(("s3:", "s3a:")) else ""
            problem = f"{error}.{hint}"
        except Exception as error:
            problem = f"{explained(error, url, self._options)}. Check the URL and storage_options."
        raise ArgumentError(f"Cannot open {masked(url)}: {problem}")

    def _path(self, url: str) -> str:
        """Return the name that the URL's file system has for it."""
        if "::" in url:
            return str(fsspec.url_to_fs(url, **self._options)[1])
        return str(fsspec.core.strip_protocol(url))

    def _retrying(self, action: Callable[[], T], url: str, name: str, seconds: float) -> T:
        def attempt() -> T:
            try:
                return action()
            except Exception as error:
                described = failure(error, name, url, self._options)
            raise described  # The client's error may quote a credential, so it is not the cause.

        # A jitter would draw from the generator that the user's code is seeded with.
        return Retrying(
            retry=retry_if_exception_type(WorkFailed),
            wait=wait_exponential(0.1, max=10),
            # One stalled request may use up all the seconds.
            stop=stop_before_delay(seconds) & stop_after_attempt(2 if seconds else 1),
            reraise=True,
        )(attempt)


def _changed(shard: Shard, how: str = "") -> DataError:
    return DataError(
        f"The shard {shard} has changed since it was opened{how}. Put the old file back, or open "
        "the shards again and start a new epoch."
    )


def in_parallel(
    function: Callable[[S, bool], T], items: Sequence[S], threads: int = 16
) -> Iterator[T]:
    """Yield `function(item, patient)` in order. What fails in a thread is done again here."""
    if len(items) == 1:
        yield function(items[0], True)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        futures = (pool.submit(function, item, False) for item in items)
        queued = deque(islice(futures, _QUEUED_FOR_THREAD * threads))
        for item in items:
            queued.extend(islice(futures, 1))
            future = queued.popleft()
            yield function(item, True) if future.exception() else future.result()
    finally:
        pool.shutdown(cancel_futures=True)
