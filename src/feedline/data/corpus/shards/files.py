"""Listing and reading shards through fsspec, with retries, and without showing a credential."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem
from tenacity import Retrying, retry_if_exception_type, stop_before_delay, wait_exponential

from feedline.data.table.convert import is_instance
from feedline.errors import ArgumentError, DataError, FeedlineError, WorkFailed

S = TypeVar("S")
T = TypeVar("T")

RETRY_SECONDS = 60.0
# Until a listing has succeeded, a wrong address is likelier than an outage.
LISTING_RETRY_SECONDS = 5.0

_STAMPS = ("ETag", "etag", "blob_id", "mtime", "LastModified", "Last-Modified", "created")
_QUEUED = 512
_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|_KEY")
_SECRET_IN_URL = re.compile(r"(?<=://)([^/\s]+)(?=@)|(?<=\?)([^\s'\"]*=[^\s'\"]*)")

# fsspec drops its file systems in a forked child, where they would close the parent's connections.
_connected: dict[int, Any] = {}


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
    """Access to files with the user's `storage_options`. It holds no connection, so it can be
    pickled and forked: fsspec keeps those for each process.

    Only a `patient` call tries again. Background threads make none, since an exit waits for them.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)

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
        system, path = self._locate(url)
        is_local = isinstance(system, LocalFileSystem)

        def matches(pattern: str) -> dict[str, Any]:
            return _local_matches(pattern) if is_local else system.glob(pattern, detail=True)

        def look() -> dict[str, Any]:
            system.invalidate_cache()
            is_literal = is_local and system.exists(path)
            if not is_literal and re.search(r"[*\[]" if "://" in path else r"[*\[?]", path):
                found = matches(path).items()
                return {n: i for n, i in found if _is_hidden(path) or not _is_hidden(n)}
            if (info := system.info(path))["type"] != "directory":
                return {path: info}
            inside = (
                matches(f"{glob.escape(path)}/**") if is_local else system.find(path, detail=True)
            )
            names = [name for name in inside if _is_shard(name.removeprefix(path), suffixes)]
            return {name: inside[name] for name in data_files(masked(url), names)}

        def described() -> list[Shard]:
            shards = []
            for name, info in sorted(look().items()):
                if info.get("size") is None:  # The listing gives no sizes.
                    info = system.info(name)
                if info["type"] != "directory":
                    stamp = next(iter(_stamps(info).items()), None)
                    shards.append(Shard(url, name, info["size"], stamp, is_local))
            return shards

        seconds = LISTING_RETRY_SECONDS if patient else 0
        if not (shards := self._retrying(described, url, masked(url), seconds)):
            raise DataError(
                f"There are no shards at {masked(url)}. Give a file, a pattern such as "
                f"'folder/*.parquet', or a folder with files that end in {', '.join(suffixes)}."
            )
        return shards

    def beside(self, shard: Shard, suffix: str, patient: bool) -> Shard | None:
        """Return the file whose name differs from the shard's only in its `suffix`, if any."""
        system, path = self._locate(shard.url)[0], shard.path.rpartition(".")[0] + suffix

        def look() -> Shard | None:
            try:
                return Shard(shard.url, path, system.info(path)["size"], None, shard.is_local)
            except FileNotFoundError:
                return None

        return self._retrying(look, shard.url, repr(shard), RETRY_SECONDS if patient else 0)

    def read(
        self, shard: Shard, spans: Sequence[tuple[int, int]], patient: bool, *, verify: bool = False
    ) -> list[bytes]:
        """Read the bytes of each span. With `verify`, make sure that they are the listed file's."""
        system = self._locate(shard.url)[0]

        def check() -> None:
            system.invalidate_cache(shard.path)
            info = system.info(shard.path)
            if info["size"] != shard.size:
                raise _changed(shard, f", from {shard.size:,} to {info['size']:,} bytes")
            # A listing may have given another kind of stamp than this request does.
            if shard.stamp and _stamps(info).get(shard.stamp[0]) not in (None, shard.stamp[1]):
                raise _changed(shard)

        def span(start: int, stop: int) -> bytes:
            if start == stop:  # HTTP has no empty range.
                return b""
            content: bytes = system.cat_file(shard.path, start=start, end=stop)
            if len(content) != stop - start:
                problem = f"{len(content):,} bytes came for a range of {stop - start:,}"
                raise OSError(problem) if len(content) < stop - start else ValueError(problem)
            return content

        def read() -> list[bytes]:
            try:
                contents = [span(start, stop) for start, stop in spans]
            except OSError:
                check()
                raise
            if verify:
                check()
            return contents

        return self._retrying(read, shard.url, repr(shard), RETRY_SECONDS if patient else 0)

    def _locate(self, url: str) -> tuple[Any, str]:
        options, is_s3 = self._options, url.startswith(("s3://", "s3a://"))
        try:
            if is_s3:  # botocore's own retries would draw from the generator of the user's code.
                given = (fsspec.config.conf.get("s3", {}) | options).get("config_kwargs") or {}
                once = {"retries": {"total_max_attempts": 1}}
                options = options | {"config_kwargs": once | given}
            system, path = fsspec.url_to_fs(url, **options)
            _connected[id(system)] = system
            return system, path
        except ImportError as error:
            hint = " Run: pip install 'feedline[s3]'." if is_s3 else ""
            problem = f"{error}.{hint}"
        except Exception as error:
            problem = f"{self._explained(error, url)}. Check the URL and storage_options."
        raise ArgumentError(f"Cannot open {masked(url)}: {problem}")

    def _retrying(self, action: Callable[[], T], url: str, name: str, seconds: float) -> T:
        def attempt() -> T:
            try:
                return action()
            except Exception as error:
                failure = self._failure(error, url, name)
            raise failure  # The client's error may quote a credential, so it is not even the cause.

        # A jitter would draw from the generator that the user's code is seeded with.
        return Retrying(
            retry=retry_if_exception_type(WorkFailed),
            wait=wait_exponential(0.1, max=10),
            stop=stop_before_delay(seconds),
            reraise=True,
        )(attempt)

    def _failure(self, error: Exception, url: str, name: str) -> Exception:
        """Describe an error. It is a `WorkFailed` only if a retry may help."""
        if isinstance(error, FeedlineError):
            return type(error)(str(error))
        cause = self._explained(error, url)
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return DataError(f"{name} is missing. Check the path, or put the file back.")
        if isinstance(error, PermissionError) or any(
            is_instance(error, "botocore.exceptions", kind)
            for kind in ("NoCredentialsError", "PartialCredentialsError")
        ):
            return DataError(
                f"Access to {name} was denied ({cause}). Check the credentials in storage_options "
                "or in the environment, and that they may list and read these files."
            )
        if isinstance(error, TypeError | ValueError):
            return ArgumentError(f"Cannot read {name}: {cause}. Check the URL and storage_options.")
        return WorkFailed(
            f"Cannot read {name}, and trying again did not help: {cause}. Check the address and "
            "the server. A saved loader state resumes at its batch."
        )

    def _explained(self, error: Exception, url: str) -> str:
        text = f"{type(error).__name__}: {error}".rstrip(".")
        secrets = [*_strings(self._options)]
        secrets += [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
        for found in _SECRET_IN_URL.finditer(url):
            secrets += re.split("[:&=]", found[0])
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return masked(text)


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
        for start in range(0, len(items), _QUEUED):
            some = items[start : start + _QUEUED]
            futures = [pool.submit(function, item, False) for item in some]
            for item, future in zip(some, futures, strict=True):
                yield function(item, True) if future.exception() else future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _is_shard(relative: str, suffixes: tuple[str, ...]) -> bool:
    """Writers keep their own files, such as `_SUCCESS` and `_temporary/`, beside the data."""
    return relative.endswith(suffixes) and not re.search(r"(^|/)[._]", relative)


def _is_hidden(path: str) -> bool:
    return path.rpartition("/")[2].startswith(("_", "."))


def _local_matches(pattern: str) -> dict[str, Any]:
    """Follow links to folders, which fsspec passes over, but enter each folder only once."""
    real_folder = cache(os.path.realpath)
    names: dict[tuple[str, str], str] = {}
    for name in sorted(glob.glob(pattern, recursive=True), key=lambda n: (len(n), n)):  # noqa: PTH207
        folder, _, file = name.rpartition("/")
        names.setdefault((real_folder(folder), file), name)
    return {name: {} for name in names.values()}


def _stamps(info: Mapping[str, Any]) -> dict[str, str]:
    found = {key: info[key] for key in _STAMPS if info.get(key)}
    return {
        k: str(v.timestamp() if isinstance(v, datetime) else v).strip('"') for k, v in found.items()
    }


def _strings(value: Any) -> Iterator[str]:
    """Yield all the text in some options, apart from the server's address."""
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key != "endpoint_url"]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)


def masked(text: str) -> str:
    """Hide the user, the password and the query of each URL.

    >>> masked("https://me:word@host/a.parquet?signature=abc")
    'https://***@host/a.parquet?***'
    """
    return _SECRET_IN_URL.sub("***", text)
