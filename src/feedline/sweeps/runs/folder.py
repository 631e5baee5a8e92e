"""The run folder. The sweep's driver writes it, and a kill at any moment leaves it whole.

Files are replaced atomically, and the journal only grows. An entry is added after the files that
it stands for, so what the journal knows of is there. Nothing needs a database or a local disk.

Each entry ends with the checksum of the journal up to there, so a changed or lost line is noticed.
"""

import errno
import fnmatch
import json
import os
import re
import shlex
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

from feedline.common import atomic, checked_json, locks, permissions
from feedline.errors import RunError, WorkFailed, is_out_of_room
from feedline.sweeps.runs.checksums import Damaged, verified
from feedline.sweeps.runs.upgrade import FORMAT_VERSION, upgrade_entry, upgrade_manifest

CHECKPOINT = "checkpoint.safetensors"
TRACEBACK = "traceback.txt"
OUTPUT = "output.txt"
DATA_FILES = "files.jsonl.gz"

_USERS_FILES = "files"
_MOST_OUTPUT, _OUTPUT_HEAD, _OUTPUT_TAIL = 1 << 20, 1 << 17, 1 << 19
_GAP = b"\n[Some output is left out here.]\n"

T = TypeVar("T")
Entry = dict[str, Any]
"""One line of the journal."""


class TrialKey(Protocol):
    """What decides the folder of a trial's files."""

    number: int
    kind: str


class RunFolder:
    def __init__(self, path: Path, folders: Sequence[str] = ()) -> None:
        """A sweep that will write to the folder gives its workload's `Manifest.folders`."""
        self.path = path
        """The path as the user wrote it, for messages."""
        self.root = path.absolute()
        self.code = self.root / "code"
        self.denied = 0
        """The permissions that its files must lack, as `restrict_to` found them."""
        self._folders = [self.root / name for name in folders]
        self._metadata = self.root / "run.json"
        self._journal = self.root / "journal.jsonl"
        self._lock = self.root / ".lock"
        self._held: os.stat_result | None = None
        """The lock file that this sweep holds. While it is open, no other file gets its inode."""
        self._has_begun = False
        self._journal_checksum = 0
        """The CRC-32 of the journal's whole lines, as they were last read or written here."""

    def exists(self) -> bool:
        return self._metadata.is_file()

    def of(self, record: TrialKey) -> Path:
        """The folder for a trial's own files."""
        return self.root / f"{record.kind}s/{record.number}"

    def users_files(self, record: TrialKey) -> str:
        """The path of `trial.folder`. It is the one place where workers write."""
        return f"{self.root}/{record.kind}s/{record.number}/{_USERS_FILES}"

    def has_users_files(self) -> bool:
        return any(self.root.glob(f"trials/*/{_USERS_FILES}*/*"))

    def output(self, record: TrialKey) -> str:
        """What the trial has printed, in all of its attempts."""
        path = self.of(record) / OUTPUT
        return self.read(path).decode(errors="replace") if path.is_file() else ""

    def add_output(self, record: TrialKey, text: str) -> None:
        """Append to the trial's output, and cut out its middle whenever it has grown too long."""
        path = self.of(record) / OUTPUT
        with self.writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._appending(path) as file:
                file.write(text.encode())
                size = file.tell()
            if size > _MOST_OUTPUT:
                content = path.read_bytes()
                with atomic.replacing(path, durable=False, denied=self.denied) as file:
                    file.write(content[:_OUTPUT_HEAD] + _GAP + content[-_OUTPUT_TAIL:])

    def metadata(self, parse: Callable[[dict[str, Any]], T]) -> T:
        """Return what `parse` makes of the values in run.json, which have today's keys."""
        if not self.exists():
            found = "has no run.json" if self.root.exists() else "does not exist"
            raise RunError(
                f"{self.path} {found}, so it is no run folder. "
                "Give the folder that `feedline tune` named."
            )
        where = self.path / self._metadata.name
        try:
            values = json.loads(content := self.read(self._metadata))
            if values["format"] > FORMAT_VERSION:
                raise RunError(
                    f"{where} has format {values['format']}, and this feedline reads up to "
                    f"{FORMAT_VERSION}. Upgrade feedline."
                )
            if values["format"] == FORMAT_VERSION:
                checked_json.verify(content)
            return parse(upgrade_manifest(values))
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(f"{where} is damaged ({error!r}). Restore it from a copy.") from error

    def read_journal(self, apply: Callable[[Entry], object]) -> None:
        content = self.read(self._journal) if self._journal.exists() else b""
        *lines, rest = content.split(b"\n")
        checksum = verified_lines = 0
        for number, line in enumerate(lines, 1):
            try:
                if checked_json.verify(line, checksum):
                    verified_lines = number
                elif verified_lines:  # Only the lines that an earlier release wrote have none.
                    raise ValueError("it has no checksum")
            except ValueError as error:
                raise self._damaged_journal(verified_lines + 1) from error
            try:
                apply(upgrade_entry(json.loads(line)))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise self._damaged_journal(number) from error
            checksum = zlib.crc32(line + b"\n", checksum)
        # The rest is an entry that was never finished, unless only its line break is damaged.
        with suppress(ValueError):
            if checked_json.verify(rest[:-1], checksum):
                raise self._damaged_journal(len(lines) + 1)
        self._journal_checksum = checksum

    def _damaged_journal(self, line: int) -> RunError:
        return RunError(
            f"{self.path / self._journal.name} is damaged at line {line}. Restore it from a copy, "
            "or delete that line and all later ones, and resume to run those trials again."
        )

    def code_checksums(self) -> dict[str, int]:
        """Return the CRC-32 of each copy of the user's code, by its path in `code`."""
        files = sorted(filter(Path.is_file, self.code.rglob("*.py")))
        return {
            file.relative_to(self.code).as_posix(): zlib.crc32(self.read(file)) for file in files
        }

    def require_intact_code(self, checksums: Mapping[str, int]) -> None:
        """Raise unless the copies of the code are what `code_checksums` once found."""
        found = self.code_checksums()
        for name, checksum in checksums.items():
            if found.get(name) != checksum:
                raise Damaged(
                    f"{self.path / self.code.name / name} is missing, damaged or edited. "
                    "Copy the file that the sweep ran to that place again."
                )

    def weights(self, record: TrialKey, models: int) -> list[bytes]:
        return [self.intact(self.of(record) / _weights_name(index)) for index in range(models)]

    def intact(self, path: Path) -> bytes:
        """The content of one of a trial's safetensors files, if it is as it was written."""
        where = self.path / path.relative_to(self.root)
        fix = (
            "Restore it from a copy, or resume the sweep, which makes it again. "
            f"Repeat the call that began it, or run: feedline tune {shlex.quote(str(self.path))}"
        )
        if not path.exists():
            raise Damaged(f"{where} is missing. {fix}")
        content = self.read(path)
        try:
            verified(content)
        except Damaged as error:
            raise Damaged(f"{where} cannot be used: {error}. {fix}") from error
        except RunError as error:
            raise RunError(f"{where} cannot be used: {error}. Upgrade feedline.") from error
        return content

    def checkpoint(self, record: TrialKey) -> bytes | None:
        return self.read(self.of(record) / CHECKPOINT) if self.has_checkpoint(record) else None

    def has_checkpoint(self, record: TrialKey) -> bool:
        """This is asked twice for each trial, and making a `Path` takes longer than the call."""
        path = f"{self.root}/{record.kind}s/{record.number}/{CHECKPOINT}"
        return os.access(path, os.F_OK)

    def write_checkpoint(self, record: TrialKey, content: bytes) -> None:
        # A checkpoint that outlasts its journal entries in a power cut would be of no use.
        with self.writing(), self._appending(self._journal) as journal:
            os.fsync(journal.fileno())
        self.write({self.of(record) / CHECKPOINT: content})

    def remove_checkpoint(self, record: TrialKey) -> None:
        if self.has_checkpoint(record):
            with self.writing():
                (self.of(record) / CHECKPOINT).unlink(missing_ok=True)

    def keep_checkpoints(self, records: Sequence[TrialKey]) -> None:
        """Remove all others: those of trials that have ended, or that the journal has lost."""
        kept = {self.of(record) for record in records}
        with self.writing():
            for kind in (self.root / "trials", *self._folders):
                for path in kind.glob(f"*/{CHECKPOINT}"):
                    if path.parent not in kept:
                        path.unlink()

    def read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise RunError(
                f"Cannot read {self.path / path.relative_to(self.root)}: {error.strerror}. "
                "A run folder must be copied whole."
            ) from error

    def clear(self) -> None:
        """Remove the run. Its metadata goes last, so that a kill leaves a folder that opens."""
        with self.writing():
            self._journal.unlink(missing_ok=True)
            self._journal_checksum = 0
            for name in ("trials", "tune", self.code.name):
                shutil.rmtree(self.root / name, ignore_errors=True)
            for name in ("report.html", DATA_FILES):
                (self.root / name).unlink(missing_ok=True)
            self._metadata.unlink()
            self._has_begun = False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one sweep. If that writes no metadata, nothing is left behind."""
        is_new = not self.root.exists()
        if not is_new and not self.exists() and not self._holds_only_a_beginning():
            raise RunError(
                f"{self.path} exists and is no run folder. Give another --out, so that "
                "nothing in it is overwritten."
            )
        lock = ExitStack()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.enter_context(locks.locked(self._lock))
            self._held, self._has_begun = self._lock.stat(), self.exists()
        except BlockingIOError:
            raise RunError(
                f"{self.path} is in use by another sweep. Wait for it, or give another --out. "
                "`feedline show` works meanwhile."
            ) from None
        except OSError as error:
            cause = "it has no file locks" if error.errno == errno.ENOSYS else error.strerror
            raise RunError(f"Cannot write to {self.path}: {cause}. Give another --out.") from error
        try:
            self._clear_leftovers()
            yield
            self._require_ours()
        finally:
            is_ours = self._is_ours()
            if is_ours and not self.exists():
                self._clear_leftovers()
                self._lock.unlink(missing_ok=True)
            self._held = None
            lock.close()
            if is_ours and is_new:
                with suppress(OSError):
                    self.root.rmdir()

    def _is_ours(self) -> bool:
        """Whether the path still leads to the run that was locked, and not to a later one."""
        if self._held is None:
            return self.root.exists()
        try:
            is_same = os.path.samestat(self._held, self._lock.stat())
            return is_same and (self.exists() or not self._has_begun)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # The write itself will say what is wrong.
            return True

    def _require_ours(self) -> None:
        if not self._is_ours():
            raise WorkFailed(
                f"{self.path} was moved or deleted while its sweep ran, so the sweep stops and "
                "leaves what is there now alone. If it was moved, resume it in its new place: "
                "feedline tune RUN"
            )

    def _holds_only_a_beginning(self) -> bool:
        """Whether it is empty, or was left by a sweep that was killed before its first trial."""
        if not self.root.is_dir():
            return False
        found = {path for path in self.root.iterdir() if path.suffix != atomic.PARTIAL_SUFFIX}
        ours = {self._lock, self.code, *self._folders}
        return not found or (self._lock in found and found <= ours)

    def _clear_leftovers(self) -> None:
        trials = str(self.root / "trials")
        for place, folders, names in os.walk(self.root):
            if place.rpartition("/")[0] == trials:
                folders.clear()  # They are the user's.
            for name in fnmatch.filter(names, f".*{atomic.PARTIAL_SUFFIX}"):
                Path(place, name).unlink()
        if not self.exists():
            for path in (self.code, *self._folders):
                shutil.rmtree(path, ignore_errors=True)
        elif self._journal.exists():
            os.truncate(self._journal, self.read(self._journal).rfind(b"\n") + 1)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._require_ours()
        try:
            yield
        except OSError as error:
            self._require_ours()
            fix = "Make room" if is_out_of_room(error) else "Make it writable"
            raise WorkFailed(
                f"Cannot write to {self.path}: {error.strerror or error}. All finished work is "
                f"kept. {fix}, then run the same command again to resume."
            ) from error

    def restrict_to(self, sources: Iterable[Path]) -> None:
        """Close the run to those who cannot read these files. Call it before storing from them."""
        with self.writing():
            self.denied |= permissions.denied_by(sources, self.root)
            permissions.revoke(self.root, self.denied)

    def write(self, files: Mapping[Path, bytes]) -> None:
        with self.writing():
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                atomic.write(path, content, self.denied)

    def write_metadata(self, values: Mapping[str, Any]) -> None:
        content = checked_json.dumps({"format": FORMAT_VERSION, **values}, indent=2)
        self.write({self._metadata: content})
        self._has_begun = True

    def write_weights(self, record: TrialKey, weights: Sequence[bytes]) -> None:
        for index, content in enumerate(weights):
            self.write({self.of(record) / _weights_name(index): content})

    def remove_weights(self, record: TrialKey) -> None:
        with self.writing():
            for path in self.of(record).glob(_weights_name("*")):
                path.unlink()

    def append(self, entries: Sequence[Entry]) -> None:
        """Add entries to the journal. If it has any, `read_journal` must have read it."""
        lines, checksum = [], self._journal_checksum
        for entry in entries:
            lines.append(checked_json.dumps(entry, checksum, allow_nan=False))
            checksum = zlib.crc32(lines[-1], checksum)
        with self.writing(), self._appending(self._journal) as journal:
            journal.write(b"".join(lines))
        self._journal_checksum = checksum

    def _appending(self, path: Path) -> BinaryIO:
        mode = 0o666 & ~self.denied
        return open(path, "ab", opener=lambda name, flags: os.open(name, flags, mode))


def made_for_trial(users_files: str) -> Path:
    """Create `trial.folder` in a worker, unless its machine would keep the files to itself."""
    path = Path(users_files)
    if not (root := path.parents[2]).is_dir():
        raise WorkFailed(
            f"trial.folder is in {root}, which this worker's machine does not have. Put the run "
            "folder on a file system that all nodes share, at the same path."
        )
    path.mkdir(parents=True, exist_ok=True)
    return path


def default_folder(name: str) -> Path:
    return Path("runs", re.sub(r"[^\w.-]+", "_", name).strip("._-")[:80] or "run")


def _weights_name(index: int | str) -> str:
    return f"weights-{index}.safetensors"
