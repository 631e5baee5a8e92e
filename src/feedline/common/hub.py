"""Downloading a model's files from the Hugging Face hub."""

from collections.abc import Callable, Iterable
from pathlib import Path


def download(name: str, patterns: Iterable[str], failure: Callable[[str], Exception]) -> Path:
    """Return the folder of the files that match `patterns`, or raise `failure(reason)`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's client passes on those of its HTTP library.
        raise failure(str(error).strip().partition("\n")[0]) from error
