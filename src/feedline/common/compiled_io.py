"""Having libraries that open files in compiled code raise the audit event that `open` would."""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple


class _Opener(NamedTuple):
    """A method, or a function that only its own module calls, so that nobody holds the original."""

    name: str
    position: int
    keyword: str
    """That of the path, as `position` is."""
    flags: int = os.O_WRONLY | os.O_TRUNC
    takes_mode: bool = False
    """Whether the path is followed by a `mode`, which replaces `flags` if it is given."""


_POLARS_WRITES = ("avro", "csv", "ipc", "ipc_stream", "json", "ndjson", "parquet")
_POLARS_SINKS = ("csv", "ipc", "ndjson", "parquet")
_POLARS_READS = ("read_csv", "read_parquet", "scan_csv", "scan_parquet")
_FLAGS_OF_MODES = {
    **dict.fromkeys(["r+", "a"], os.O_RDWR),
    **dict.fromkeys(["w", "w-", "x"], os.O_WRONLY | os.O_TRUNC),
}
_waiting = {
    "h5py": [_Opener("File.__init__", 1, "name", os.O_RDONLY, takes_mode=True)],
    "torch.serialization": [_Opener("_open_zipfile_writer", 0, "name_or_buffer")],
    "torch.jit": [_Opener(f"{kind}ScriptModule.save", 1, "f") for kind in ("", "Recursive")],
    "safetensors.torch": [
        _Opener("serialize_file", 1, "filename"),
        _Opener("safe_open", 0, "filename", os.O_RDONLY),
    ],
    "safetensors.numpy": [_Opener("safe_open", 0, "filename", os.O_RDONLY)],
    "tokenizers": [_Opener("Tokenizer.from_file", 0, "path", os.O_RDONLY)],
    "pandas.io.parquet": [_Opener("PyArrowImpl.read", 1, "path", os.O_RDONLY)],
    "polars": [
        *(_Opener(name, 0, "source", os.O_RDONLY) for name in _POLARS_READS),
        *(_Opener(f"DataFrame.write_{kind}", 1, "file") for kind in _POLARS_WRITES),
        *(_Opener(f"LazyFrame.sink_{kind}", 1, "path") for kind in _POLARS_SINKS),
    ],
    "pyarrow.parquet": [
        _Opener("ParquetWriter.__init__", 1, "where"),
        _Opener("ParquetDataset.__init__", 1, "path_or_paths", os.O_RDONLY),
    ],
}


def announce_compiled_io() -> None:
    """Wrap the openers of the libraries that have been imported since the last call."""
    for name in _waiting.keys() & sys.modules.keys():
        for opener in _waiting.pop(name, ()):
            kind, _, function = opener.name.rpartition(".")
            owner = getattr(sys.modules[name], kind, None) if kind else sys.modules[name]
            if original := getattr(owner, function, None):
                setattr(owner, function, _announcing(original, opener))
            else:  # The module may be in the middle of its import.
                _waiting.setdefault(name, []).append(opener)


def _announcing(original: Callable[..., Any], opener: _Opener) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def call(*arguments: Any, **keywords: Any) -> Any:
        path = (*arguments[opener.position :], keywords.get(opener.keyword))[0]
        if isinstance(path, str | os.PathLike):
            mode: Any = (*arguments[opener.position + 1 :], keywords.get("mode"))[0]
            flags = _FLAGS_OF_MODES.get(mode, opener.flags) if opener.takes_mode else opener.flags
            is_dataset = flags == os.O_RDONLY and os.path.isdir(path)  # noqa: PTH112
            files: Iterable[Any] = filter(Path.is_file, Path(path).rglob("*"))
            for file in files if is_dataset else [path]:  # Parquet files may be in a folder.
                sys.audit("open", file, None, flags)
        return original(*arguments, **keywords)

    return call
