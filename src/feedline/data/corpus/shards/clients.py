"""fsspec's clients, set up so that none waits for ever, draws from `random` or breaks at a fork."""

import os
import random
import weakref
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

STALL_SECONDS = 20.0
"""A request fails after so long without a byte. One that keeps moving may take any time."""

_STAMPS = (
    "generation",
    "ETag",
    "etag",
    "blob_id",
    "mtime",
    "LastModified",
    "Last-Modified",
    "created",
)

# A forked child must not collect its parent's clients, since they would close their connections.
_live: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_pinned: list[list[Any]] = []
os.register_at_fork(
    before=lambda: _pinned.append([ref() for ref in _live.valuerefs()]), after_in_parent=_pinned.pop
)


class Client:
    """A file `system` that behaves as fsspec describes. Subclasses are for those that differ."""

    def __init__(self, system: Any) -> None:
        self.system = _live[id(system)] = system
        self.is_local = isinstance(system, LocalFileSystem)
        self._is_refreshed = False

    def refresh(self) -> None:
        """Forget the listings that the file system made before this client, the first time."""
        if not self._is_refreshed:
            self.system.invalidate_cache()
            self._is_refreshed = True

    def read(self, path: str, start: int, stop: int) -> bytes:
        content: bytes = self.system.cat_file(path, start=start, end=stop)
        return content

    def current(self, path: str) -> Mapping[str, Any]:
        """Ask the store for a file's info, whatever an earlier listing said."""
        self.system.invalidate_cache(path)
        info: Mapping[str, Any] = self.system.info(path)
        return info

    def stamps(self, info: Mapping[str, Any]) -> dict[str, str]:
        """Return the values that change when a file does, the most reliable first."""
        found = {key: info[key] for key in _STAMPS if info.get(key)}
        return {
            key: str(value.timestamp() if isinstance(value, datetime) else value).strip('"')
            for key, value in found.items()
        }

    def top(self, path: str) -> str:
        """Return what the names of all folders begin with that can be listed above `path`."""
        return ""


class _HubClient(Client):
    """The Hugging Face Hub lists a whole folder to describe one file, and rations such listings."""

    def __init__(self, system: Any) -> None:
        from huggingface_hub import get_hf_file_metadata

        super().__init__(system)
        self._metadata = get_hf_file_metadata

    def read(self, path: str, start: int, stop: int) -> bytes:
        try:  # The default cache would fetch megabytes past the range.
            content: bytes = self.system.cat_file(path, start=start, end=stop, cache_type="none")
        except FileNotFoundError:  # This thread's listing may be older than the file.
            self.system.invalidate_cache(path)
            raise
        return content

    def current(self, path: str) -> Mapping[str, Any]:
        if path.startswith("buckets/"):
            return super().current(path)
        found = self._metadata(self.system.url(path), token=self.system.token)
        return {"size": found.size, "blob_id": found.etag}

    def stamps(self, info: Mapping[str, Any]) -> dict[str, str]:
        """A download's ETag is the SHA-256 of a large file, and git's hash of another."""
        digest = info["lfs"]["sha256"] if info.get("lfs") else info.get("blob_id")
        return {"hash": digest} if digest else super().stamps(info)

    def top(self, path: str) -> str:
        return str(self.system.resolve_path(path).root)


def connect(url: str, options: Mapping[str, Any]) -> Client:
    """Return a client for `url`, with our defaults for what the user's `options` leave open."""
    options = dict(options)
    protocols = [link.partition("://")[0] for link in url.split("::") if "://" in link]
    for protocol in protocols:  # In a chain, each file system has its options under its name.
        own = dict(options.get(protocol) or {})
        given = own | options if url.startswith(f"{protocol}://") else own
        if defaults := _defaults(protocol, given):
            options |= defaults if given is not own else {protocol: own | defaults}
    if protocols[-1:] in (["gs"], ["gcs"]):
        options = _google_options() | options
    system = fsspec.url_to_fs(url, **options)[0]
    if url.startswith(("s3://", "s3a://")):
        system.retries = 2  # s3fs nests its attempts, so its five would wait out 25 stalls.
    return _HubClient(system) if url.startswith("hf://") else Client(system)


def _defaults(protocol: str, given: Mapping[str, Any]) -> dict[str, Any]:
    def configured(*names: str) -> dict[str, Any]:
        return {k: v for name in names for k, v in fsspec.config.conf.get(name, {}).items()}

    if protocol in ("s3", "s3a"):
        config = (configured("s3", "s3a") | dict(given)).get("config_kwargs") or {}
        # botocore's own retries would draw from the generator of the user's code.
        once = {"retries": {"total_max_attempts": 1}}
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout"), STALL_SECONDS)
        return {"config_kwargs": once | timeouts | config}
    if protocol in ("http", "https"):
        given = configured("http", "https") | dict(given)
        session = given.get("client_kwargs") or {}
        if "get_client" not in given:
            return {"client_kwargs": {"timeout": _stall_timeout()} | session}
    if protocol in ("gs", "gcs"):
        given = configured("gs", "gcs") | dict(given)
        if "requests_timeout" not in given and "timeout" not in (given.get("session_kwargs") or {}):
            return {"requests_timeout": _stall_timeout()}
    return {}


def _stall_timeout() -> Any:
    import aiohttp

    return aiohttp.ClientTimeout(total=None, connect=STALL_SECONDS, sock_read=STALL_SECONDS)


def _google_options() -> dict[str, str]:
    """Keep gcsfs from the user's generator, and from gRPC, whose channels do not survive a fork."""
    if not fsspec.get_filesystem_class("gs").__module__.startswith("gcsfs."):
        return {}
    from gcsfs import core, retry

    retry.random = random.Random()  # No option turns off the jitter of its retries.
    if "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" in os.environ:  # The user has decided about gRPC.
        return {}
    fsspec.register_implementation("gcs-json", core.GCSFileSystem, clobber=True)
    return {"protocol": "gcs-json"}
