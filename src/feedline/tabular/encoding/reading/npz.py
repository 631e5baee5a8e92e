"""This module reads NumPy's .npz archives, with an array for each column. It loads no pickles."""

import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from feedline.errors import DataError, abridged
from feedline.tabular.encoding.cells.sparse import sparse_series
from feedline.tabular.encoding.reading.annotated import MATRIX
from feedline.tabular.encoding.reading.chunk import Chunk, Likely, Omission
from feedline.tabular.encoding.reading.frames import FramePart
from feedline.tabular.encoding.reading.header import tidy_name
from feedline.tabular.encoding.reading.listing import SPLIT_WORDS
from feedline.tabular.encoding.rules import Rules

_SPARSE_KEYS = "format shape data indices indptr row col coords offsets _is_array".split()  # noqa: SIM905
_SPARSE_RECIPE = (
    " If it is a sparse matrix, use scipy.sparse.save_npz('X.npz', matrix), and then "
    "np.savez('all.npz', **np.load('X.npz'), label=...)."
)
_WORD = "|".join(SPLIT_WORDS)
_OF_A_SPLIT = re.compile(rf"(?i)(?:({_WORD})[_-](.+)|(.+)[_-]({_WORD}))")


def is_npz(head: bytes) -> bool:
    """The first entry of the zip file tells it from a workbook."""
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\x03\x04") and name.endswith(b".npy")


class NpzPart:
    """An array that cannot be a column is an error only if it is used."""

    def __init__(self, path: Path, name: str, rules: Rules, wanted: Collection[str]) -> None:
        self._name, self._rules = name, rules
        try:
            arrays = _load(path)
        except (DataError, MemoryError):
            raise
        except Exception as error:  # Those of zipfile, zlib and NumPy have no common class.
            cause = str(error) or type(error).__name__
            raise DataError(
                f"{name} is damaged or cut short ({cause}). Copy it or save it again."
            ) from error
        single = [key for key, array in arrays.items() if array is not None and not array.ndim]
        text = f"Left out {abridged(list(map(repr, single)))}: a single value, and no column."
        self.notices = [Omission(text)] if single else []
        self._arrays = self._joined({tidy_name(k): a for k, a in arrays.items() if k not in single})
        self.columns = list(self._arrays)
        if self.columns == [MATRIX] and (lacking := [n for n in wanted if n != MATRIX]):
            raise DataError(
                f"{name} holds only the matrix {MATRIX!r}, and no column {lacking[0]!r}. Add that "
                f"as an array, as in np.savez('all.npz', **np.load({name!r}), {lacking[0]}=...)."
            )

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        series = [self._series(name) for name in columns]
        self._require_one_length({cells.name: len(cells) for cells in series})
        return FramePart(pl.DataFrame(series), self._name, self._rules).chunks(columns, likely)

    def _series(self, name: str) -> pl.Series:
        array = self._arrays[name]
        if hasattr(array, "nnz"):
            return sparse_series(name, array)
        if array is not None and array.shape[1:] == (1,):
            array = array[:, 0]
        if array is None or array.dtype.kind not in ("biuf" if array.ndim > 1 else "biufUSMm"):
            held = "pickled objects, which are never loaded" if array is None else array.dtype
            raise DataError(
                f"The array {name!r} of {self._name} holds {held}. Save it as numbers, or as one "
                "text for each row with .astype(str), or list the other arrays under data.inputs."
                + _SPARSE_RECIPE
                * (array is None)
            )
        if array.dtype.kind == "S":
            return pl.Series(name, np.strings.decode(array, errors="backslashreplace"))
        if array.dtype.kind in "Mm":
            return pl.Series(name, array.astype(f"{array.dtype.kind}8[us]"))
        return pl.Series(name, array.astype(array.dtype.newbyteorder("="), copy=False))

    def _joined(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Join arrays such as x_train and x_test into x, beside a column that names the splits."""
        splits: dict[str, dict[str, str]] = {}
        for key in arrays:
            if found := _OF_A_SPLIT.fullmatch(key):
                splits.setdefault((found[1] or found[4]).lower(), {})[found[2] or found[3]] = key
        parted = [key for keys in splits.values() for key in keys.values()]
        stems = list(dict.fromkeys(stem for keys in splits.values() for stem in keys))
        others = {key: array for key, array in arrays.items() if key not in parted}
        lengths = {key: a.shape[0] for key, a in arrays.items() if a is not None}
        is_table = others and len(set(lengths.values())) == 1
        if len(stems) == len(parted) or is_table or others.keys() & {"split", *stems}:
            return arrays
        for word, keys in splits.items():
            if lacking := [stem for stem in stems if stem not in keys]:
                raise DataError(
                    f"{self._name} has {next(iter(keys.values()))!r}, but no {lacking[0]!r} for "
                    f"the {word} rows. Save those rows in a file of their own, for predict."
                )
            self._require_one_length({key: lengths[key] for key in keys.values() if key in lengths})
        joined: dict[str, Any] = {}
        for stem in stems:
            parts = [arrays[keys[stem]] for keys in splits.values()]
            if any(part is None for part in parts):
                joined[stem] = None
            elif len({(part.shape[1:], part.dtype.kind in "biuf") for part in parts}) > 1:
                raise DataError(
                    f"The splits of {stem!r} in {self._name} differ: "
                    f"{', '.join(f'{p.dtype} {list(p.shape)}' for p in parts)}. Give all one form."
                )
            else:
                joined[stem] = np.concatenate(parts)
        sizes = [max(lengths.get(key, 0) for key in keys.values()) for keys in splits.values()]
        return joined | others | {"split": np.repeat([SPLIT_WORDS[word] for word in splits], sizes)}

    def _require_one_length(self, lengths: dict[str, int]) -> None:
        if len(examples := {size: key for key, size in lengths.items()}) > 1:
            found = abridged([f"{size:,} in {key!r}" for size, key in examples.items()])
            raise DataError(
                f"The arrays of {self._name} differ in their rows: {found}. Give each a row for "
                "each example, or list those that have one under data.inputs."
            )


def _load(path: Path) -> dict[str, Any]:
    """Return each array, with None for a pickle, and scipy's arrays as the one matrix they form."""
    arrays: dict[str, Any] = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                try:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                except ValueError as error:
                    if "allow_pickle" not in str(error):
                        raise
                    array = None
                if array is not None and file.read(1):  # The checksum is tested only at the end.
                    raise ValueError(f"{member} is longer than its header says")
            arrays[member.removesuffix(".npy")] = array
    if not {"format", "shape", "data"} <= arrays.keys() or np.ndim(arrays["format"]):
        return arrays
    arrays = {key: array for key, array in arrays.items() if key not in _SPARSE_KEYS}
    if MATRIX in arrays:
        raise DataError(f"{path.name} has an array {MATRIX!r} beside its matrix. Rename the array.")
    try:
        from scipy.sparse import load_npz
    except ImportError:
        raise DataError(f"{path.name} needs an extra: pip install 'feedline[bio]'.") from None
    matrix = load_npz(path)
    if hasattr(matrix, "check_format"):
        matrix.check_format()
    return {MATRIX: matrix} | arrays
