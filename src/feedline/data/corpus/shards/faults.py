"""What a store's error means for the user, told without showing a credential."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

from feedline.data.table.convert import is_instance
from feedline.errors import ArgumentError, DataError, FeedlineError, WorkFailed

_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|_KEY")
_SECRET_IN_URL = re.compile(r"(?<=://)([^/\s]+)(?=@)|(?<=\?)([^\s'\"]*=[^\s'\"]*)")
_TRANSIENT = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS


def failure(error: Exception, name: str, url: str, options: Mapping[str, Any]) -> Exception:
    """Describe an error in reading `name`. It is a `WorkFailed` only if a retry may help."""
    if isinstance(error, FeedlineError):
        return type(error)(str(error))
    error = _origin(error)
    cause, status = explained(error, url, options), _status(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status in (404, 410):
        return DataError(f"{name} is missing. Check the path, or put the file back.")
    if _is_denial(error):
        return DataError(
            f"Access to {name} was denied ({cause}). Check the credentials in storage_options "
            "or in the environment, and that they may list and read these files. A signed URL "
            "may have expired."
        )
    if not is_outage(error) and (status >= 400 or isinstance(error, TypeError | ValueError)):
        return ArgumentError(f"Cannot read {name}: {cause}. Check the URL and storage_options.")
    return WorkFailed(
        f"Cannot read {name}, and trying again did not help: {cause}. Check the address and "
        "the server. A saved loader state resumes at its batch."
    )


def is_outage(error: Exception) -> bool:
    """Tell whether the server certainly could not answer, as opposed to saying no."""
    error = _origin(error)
    if status := _status(error):
        return status >= 500 or status in _TRANSIENT
    is_throttled = isinstance(error, OSError) and error.errno == errno.EBUSY
    return is_throttled or _is_named(error, "Timeout|Connect")


def is_timeout(error: Exception) -> bool:
    return _is_named(_origin(error), "Timeout")


def explained(error: Exception, url: str, options: Mapping[str, Any]) -> str:
    """Return the error's type and text, without the secrets of the URL, options or environment."""
    text = f"{type(error).__name__}: {error}".rstrip(".: ")
    secrets = [*_strings(options)]
    secrets += [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for found in _SECRET_IN_URL.finditer(url):
        secrets += re.split("[:&=]", found[0])
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return masked(text)


def masked(text: str) -> str:
    """Hide the user, the password and the query of each URL.

    >>> masked("https://me:word@host/a.parquet?signature=abc")
    'https://***@host/a.parquet?***'
    """
    return _SECRET_IN_URL.sub("***", text)


def _origin(error: Exception) -> Exception:
    """fsspec's HTTP client raises a `FileNotFoundError` from any error."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and isinstance(cause, Exception):
        is_network = isinstance(cause, TimeoutError) or is_instance(cause, "aiohttp", "ClientError")
        return cause if is_network else error
    return error


def _status(error: Exception) -> int:
    """Return the HTTP status of an error from aiohttp, httpx, requests or gcsfs, or else 0."""
    response = getattr(error, "response", None)
    for owner, name in ((error, "status"), (response, "status_code"), (error, "code")):
        if isinstance(status := getattr(owner, name, None), int):
            return status
    return 0


def _is_denial(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or _status(error) in (401, 403)
        or _is_named(error, "(No|Partial|Default)CredentialsError")
        or (type(error) is OSError and str(error).startswith("Forbidden: "))  # From gcsfs.
    )


def _is_named(error: Exception, pattern: str) -> bool:
    """Each client has its own classes of errors, but they use the same words."""
    return any(re.search(pattern, kind.__name__) for kind in type(error).__mro__)


def _strings(value: Any) -> Iterator[str]:
    """Yield all the text in some options, apart from the server's address."""
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key != "endpoint_url"]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
