"""The type `file.py:Encoder` runs the user's own class, and keeps its state as JSON."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code, file_of
from feedline.data.table.columns import Dense, Ragged, offsets_of
from feedline.errors import DataError, FeedlineError, ModelError
from feedline.sweeps.runs.snapshot import NO_FILE
from feedline.tabular.encoding.cells.paths import existing_files
from feedline.tabular.encoding.cells.spelling import Mask, refuse
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.schema import OPTIONAL, Form
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn, absent

_PROBE_ROWS = 32
_OR_RAGGED = ", or set ragged = True in the class"
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class CustomColumn(ColumnType):
    reference: str
    params: dict[str, Any]
    state: Any
    shape: tuple[int, ...]
    """The shape of one row. Of ragged rows, it is the longest in the training file."""
    dtype: str = field(default="float32", metadata=OPTIONAL)
    ragged: bool = field(default=False, metadata=OPTIONAL)
    instance: Any = field(default=None, metadata=OPTIONAL)
    """Only the copy that `bind` returns has the user's object, and that copy is never saved."""

    @classmethod
    def reads_files(cls, spec: InputSpec, code: Code) -> bool:
        return _declares(code.load(str(spec.type)), "reads_files")

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        name, reference = column.name, str(spec.type)
        instance = _build(reference, spec.params, code)
        values: list[str] = []
        for start, piece in column.placed():
            with column.blamed(start):
                cells = _cells(instance, piece, column.folder)
            values += compress(cells, training[start : start + len(piece)][~absent(piece)])
        if not values:
            raise DataError(
                f"No training row has a value in {name!r}. Leave it out of data.inputs."
            )
        probe = values[:_PROBE_ROWS]
        if hasattr(instance, "fit"):
            with _running(reference, "fit"):
                instance.fit(values)
        state, lost = _state_of(instance, reference)
        expected = _transform(instance, reference, probe)
        if isinstance(expected, Ragged):
            shape, dtype = _measure(instance, reference, column)
        else:
            shape, dtype = expected.values.shape[1:], expected.values.dtype.name
        encoder = cls(reference, spec.params, state, shape, dtype, isinstance(expected, Ragged))

        # Predictions come from the saved state, so a state that is not whole must show now.
        with suppress(ModelError):
            restored = _transform(encoder.bind(code).instance, reference, probe)
            if np.array_equal(restored.values, expected.values, equal_nan=True):
                return encoder
        raise ModelError(
            f"{reference} encodes differently once it is restored from its saved state"
            f"{f', which cannot hold the attribute {lost[0]!r}' if lost else ''}. Keep what it "
            "learns in numbers, text, lists, dicts and NumPy arrays, or give it state_dict() and "
            "load_state_dict(state). transform must not be random."
        )

    def bind(self, code: Code) -> Self:
        instance = _build(self.reference, self.params, code)
        with _running(self.reference, "load_state_dict"):
            if hasattr(instance, "state_dict"):
                instance.load_state_dict(from_data(self.state))
            else:
                for name, value in from_data(self.state).items():
                    object.__setattr__(instance, name, value)
        return replace(self, instance=instance)

    @property
    def layout(self) -> InputLayout:
        integer = self.dtype != "float32"
        form: Form = "vector" if self.shape else "number"
        return InputLayout(form, self.shape, integer=integer, ragged=self.ragged)

    def transform_for(self, column: StagedColumn) -> Callable[[Any], Encoded]:
        return partial(self.transform, folder=column.folder)

    def transform(self, piece: pl.Series, folder: Path = Path()) -> Encoded:
        missing, cells = absent(piece), _cells(self.instance, piece, folder)
        inner = self.shape[1:] if self.ragged else self.shape
        found = _transform(self.instance, self.reference, cells) if cells else None
        values = np.zeros((0, *inner), self.dtype)
        if found is not None and len(found.values):
            values = self._conforming(found.values, inner)
        lengths = np.zeros(len(piece), np.int64)
        lengths[~missing] = found.lengths() if isinstance(found, Ragged) else 1
        finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        owners = np.repeat(np.arange(len(piece)), lengths)
        refuse(
            np.isin(np.arange(len(piece)), owners[~finite]),
            f"becomes NaN or infinite in {self.reference}. Make its transform give finite numbers.",
        )
        if not self.ragged:
            rows = np.zeros((len(piece), *inner), self.dtype)
            rows[~missing] = values
            return Encoded(Dense(rows), missing)
        longest = self.shape[0]
        kept = np.arange(len(values)) - offsets_of(lengths)[owners] < longest
        cut = Ragged(values[kept], offsets_of(lengths.clip(max=longest)))
        return Encoded(cut, missing, int(np.count_nonzero(lengths > longest)))

    def describe_unknown(self) -> str:
        return f"row(s) longer than any in training, which are cut to {self.shape[0]:,} values"

    def _conforming(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if values.shape[1:] != shape:
            raise ModelError(
                f"{self.reference}: transform gave rows of shape {shape} at first, and now of "
                f"{values.shape[1:]}. Give every row one shape, which fit may choose{_OR_RAGGED}."
            )
        if self.dtype != "float32" and not np.can_cast(values.dtype, self.dtype):
            raise ModelError(
                f"{self.reference}: transform gave {self.dtype} at first, and now {values.dtype}. "
                "With keep_dtype, give one dtype throughout."
            )
        return values.astype(self.dtype, copy=False)


def _declares(encoder: Any, name: str) -> bool:
    """Only True counts, so that an attribute which happens to have the name changes nothing."""
    return getattr(encoder if isinstance(encoder, type) else type(encoder), name, None) is True


def _cells(instance: Any, piece: pl.Series, folder: Path) -> list[str]:
    if _declares(instance, "reads_files"):
        return list(existing_files(piece, folder).values())
    return piece.drop_nulls().to_list()


def _measure(instance: Any, reference: str, column: StagedColumn) -> tuple[tuple[int, ...], str]:
    """Return the shape of the longest among the ragged rows of all splits, and their dtype."""
    longest = None
    for piece in column:
        if cells := _cells(instance, piece, column.folder):
            rows = _transform(instance, reference, cells)
            assert isinstance(rows, Ragged)
            row = rows.row(int(rows.lengths().argmax()))
            longest = row if longest is None or len(row) > len(longest) else longest
    if longest is None or not longest.size:
        raise ModelError(f"{reference}: transform gave only empty rows for {column.name!r}.")
    return longest.shape, longest.dtype.name


def _build(reference: str, params: dict[str, Any], code: Code) -> Any:
    if file_of(reference) == NO_FILE and reference not in code.objects:
        name = reference.rpartition(":")[2]
        raise ModelError(
            f"The encoder {name} is a class from a notebook or a script, which is not saved. Give "
            f"it again, as in Encoders.load(folder, encoders=[{name}])."
        )
    factory = code.load(reference)
    if not hasattr(factory, "transform"):
        raise ModelError(
            f"{reference} is no encoder. Write a class with transform(values), which turns a list "
            "of str into an array with a row for each, and with fit(values) if it learns."
        )
    with _running(reference, "the constructor"):
        return factory(**params)


def _state_of(instance: Any, reference: str) -> tuple[Any, list[str]]:
    """Return the state as JSON, and the attributes that the constructor must make again."""
    if hasattr(instance, "state_dict"):
        with _running(reference, "state_dict"):
            state = instance.state_dict()
        try:
            return to_data(state), []
        except NotData as error:
            raise ModelError(
                f"{reference}: state_dict() holds a {error}, which cannot be saved as data. "
                "Return numbers, text, lists, dicts and NumPy arrays."
            ) from None
    kept, lost = {}, []
    for name, value in getattr(instance, "__dict__", {}).items():
        try:
            to_data(value)
            kept[name] = value
        except NotData:
            lost.append(name)
    return to_data(kept), lost


def _transform(instance: Any, reference: str, cells: list[str]) -> Dense | Ragged:
    with _running(reference, "transform"):
        result = instance.transform(list(cells))
    ragged, keep = _declares(instance, "ragged"), _declares(instance, "keep_dtype")
    try:
        if ragged:
            rows = [np.asarray(row) for row in result]
            # An empty list has no dtype or inner shape of its own.
            filled = [row for row in rows if len(row)]
            values = _numbers(np.concatenate(filled) if filled else [], keep)
        else:
            values = _numbers(result, keep)
    except (TypeError, ValueError) as error:
        form = "a list for each row" if ragged else f"one shape for all rows{_OR_RAGGED}"
        raise ModelError(
            f"{reference}: transform must give numbers, in {form} ({error})."
        ) from error
    if ragged:
        if len(rows) != len(cells):
            raise ModelError(
                f"{reference}: transform got {len(cells)} values and gave {len(rows)} rows. "
                "Give one for each."
            )
        return Ragged(values, offsets_of(list(map(len, rows))))
    if values.shape[:1] != (len(cells),) or not values.size:
        raise ModelError(
            f"{reference}: transform got {len(cells)} values and gave the shape {values.shape}. "
            f"Give ({len(cells)},) or ({len(cells)}, k)."
        )
    return Dense(values)


def _numbers(result: Any, keep_dtype: bool) -> np.ndarray:
    if not keep_dtype or (values := np.asarray(result)).dtype.kind not in "iu":
        return np.asarray(result, np.float32)
    # torch can do little with the wider unsigned types.
    return values.astype(np.int64) if values.dtype.kind == "u" and values.itemsize > 1 else values


@contextmanager
def _running(reference: str, what: str) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except Exception as error:
        raise ModelError(
            f"{reference}: {what} failed with {type(error).__name__}: {error}"
        ) from error


class NotData(Exception):
    """The argument names a type that JSON cannot hold."""


def to_data(value: Any) -> Any:
    """Whatever JSON lacks becomes an object with one key, which names the type.

    >>> from_data(to_data({("a", 1): {2.5}}))
    {('a', 1): {2.5}}
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return {"array": [value.dtype.str, list(value.shape), value.ravel().tolist()]}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(to_data, value))
    if isinstance(value, dict):
        pairs = [[to_data(key), to_data(item)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if type(value) in _CONTAINERS.values():
        items = value if isinstance(value, tuple) else sorted(value, key=repr)
        return {type(value).__name__: list(map(to_data, items))}
    raise NotData(type(value).__name__)


def from_data(data: Any) -> Any:
    """Undo `to_data`, without running any code."""
    if isinstance(data, list):
        return list(map(from_data, data))
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "array":
        dtype, shape, items = content
        return np.array(items, dtype).reshape(shape)[()]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](map(from_data, content))
    pairs = {from_data(key): from_data(item) for key, item in content}
    return Counter(pairs) if kind == "counter" else pairs
