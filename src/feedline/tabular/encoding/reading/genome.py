"""A genome is a FASTA file from which pyfaidx reads any stretch.

Nothing is written beside the file, and an index that is there is not used, since it may be stale.
The index is cached under the digest of the file's content.
"""

import hashlib
import re
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from feedline.common import atomic
from feedline.common.permissions import make_private_folder
from feedline.common.usercode import Code
from feedline.data.sharing.files import lasting_root
from feedline.errors import DataError
from feedline.tabular.encoding.reading.text import TextFile
from feedline.tabular.encoding.rules import Rules

_SETTLED_SECONDS = 3
"""A file that changed more recently may change again without getting another time stamp."""
_COMPLEMENT = str.maketrans("ACGTURYKMBDHVacgturykmbdhv", "TGCAAYRMKVHDBtgcaayrmkvhdb")


def reverse_complement(letters: str) -> str:
    return letters.translate(_COMPLEMENT)[::-1]


@dataclass(frozen=True)
class Genome:
    name: str
    """This is the path as the experiment gives it."""
    path: str
    digest: str

    @classmethod
    def locate(cls, name: str, code: Code) -> "Genome":
        """Find the file where a run found it, or else relative to the experiment."""
        if place := code.places.get(place_key(name)):
            path = _found_again(name, place)
        elif not (path := (code.root / Path(name).expanduser()).absolute()).is_file():
            raise DataError(
                f"The genome {path} is no file. Give a FASTA file, relative to the experiment file."
            )
        return cls(name, str(path), _digest(path))

    def open(self) -> Any:
        """Return a `pyfaidx.Faidx` of the file, which must still have the same content."""
        path = _found_again(self.name, self.path)
        if _digest(path) != self.digest:
            raise DataError(
                f"The genome {path} has changed since the model's windows were cut from it. "
                "Restore it, or give the windows' letters in place of their coordinates."
            )
        try:
            import pyfaidx
        except ImportError:
            raise DataError("An interval needs an extra: pip install 'feedline[bio]'.") from None
        cached = indexes() / f"{self.digest}.fai"
        try:
            # The open file outlives the folder.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                plain, index = _plain(path, Path(folder)), Path(folder, "genome.fai")
                with suppress(OSError):
                    shutil.copyfile(cached, index)
                is_new = not index.exists()
                opened = pyfaidx.Faidx(plain, indexname=index, as_raw=True)
                weakref.finalize(opened, opened.file.close)
                if is_new:
                    _refuse_spaces(opened)
                    with suppress(OSError):  # Without the cache, the next use is only slower.
                        make_private_folder(cached.parent)
                        atomic.write(cached, index.read_bytes())
        except (pyfaidx.FastaIndexingError, ValueError) as error:
            raise DataError(
                f"Cannot index the genome {path}: {str(error).rstrip('.')}. Give a FASTA file in "
                "which each chromosome has its own name, and lines of one length without spaces."
            ) from error
        except OSError as error:
            raise DataError(f"Cannot open the genome {path}: {error.strerror or error}.") from error
        return opened


def indexes() -> Path:
    """Return the folder of the cached indexes."""
    return lasting_root() / "genomes"


def place_key(name: str) -> str:
    """`Code.places` gives the place where a run found this genome under this key."""
    return f"genome:{name}"


def _found_again(name: str, place: str) -> Path:
    paths = dict.fromkeys([Path(place), Path(name).expanduser().absolute()])
    for path in paths:
        if path.is_file():
            return path
    raise DataError(
        f"The genome {place} is no longer there. Put the file, or a symbolic link to it, at "
        f"{' or at '.join(map(str, paths))}."
    )


def _refuse_spaces(opened: Any) -> None:
    """pyfaidx counts a space as a letter, which would shift all later positions."""
    for name, record in opened.index.items():
        if record.rlen and re.search(r"\s", opened.fetch(name, 1, min(record.lenc, 1000))):
            raise ValueError(f"the lines of {name} contain spaces")


def _plain(path: Path, folder: Path) -> Path:
    """Return the file, or a decompressed copy in the folder, since gzip has no random access."""
    text = TextFile(path, path.name, Rules(), None, None)
    with path.open("rb") as file, text.decompressed(file) as stream:
        if stream is file and path.suffix.lower() not in (".gz", ".bgz", ".bz2", ".zip"):
            return path
        with (folder / "genome.fa").open("wb") as copy:
            shutil.copyfileobj(stream, copy)
    return folder / "genome.fa"


def _digest(path: Path) -> str:
    try:
        stat = path.stat()
        is_settled = time.time() - stat.st_ctime > _SETTLED_SECONDS
        version = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        return (_hash if is_settled else _hash.__wrapped__)(path, version)
    except OSError as error:
        raise DataError(f"Cannot read the genome {path}: {error.strerror or error}.") from error


@lru_cache(maxsize=16)
def _hash(path: Path, version: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
