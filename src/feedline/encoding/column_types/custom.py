"""The type `file.py:Encoder` runs the user's own class, and keeps its state as JSON."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import polars as pl

from feedline.encoding.cells.spelling import Mask, refuse
from feedline.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.encoding.schema import OPTIONAL
from feedline.encoding.spec import InputSpec
from feedline.encoding.staging.column import StagedColumn, absent
from feedline.errors import DataError, FeedlineError, ModelError
from feedline.table.columns import Dense
from feedline.usercode import Code

_PROBE_ROWS = 32
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class CustomColumn(ColumnType):
    reference: str
    params: dict[str, Any]
    state: Any
    shape: tuple[int, ...]
    instance: Any = field(default=None, metadata=OPTIONAL)
    """Only the copy that `bind` returns has the user's object, and that copy is never saved."""

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        name, reference = column.name, str(spec.type)
        values = [cell for piece in column.among(training) for cell in piece.drop_nulls()]
        if not values:
            raise DataError(
                f"No training row has a value in {name!r}. Leave it out of data.inputs."
            )
        probe = values[:_PROBE_ROWS]
        instance = _build(reference, spec.params, code)
        if hasattr(instance, "fit"):
            with _running(reference, "fit"):
                instance.fit(values)
        state, lost = _state_of(instance, reference)
        expected = _transform(instance, reference, probe)
        encoder = cls(reference, spec.params, state, expected.shape[1:])

        # Predictions come from the saved state, so a state that is not whole must show now.
        with suppress(ModelError):
            restored = _transform(encoder.bind(code).instance, reference, probe)
            if np.array_equal(restored, expected, equal_nan=True):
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
        return InputLayout("vector" if self.shape else "number", self.shape)

    def transform(self, piece: pl.Series) -> Encoded:
        reference, shape = self.reference, self.shape
        missing, values = absent(piece), np.zeros((len(piece), *shape), np.float32)
        if not missing.all():
            found = _transform(self.instance, reference, piece.drop_nulls().to_list())
            if found.shape[1:] != shape:
                raise ModelError(
                    f"{reference}: transform gave rows of shape {shape} at first, and now of "
                    f"{found.shape[1:]}. Give every row one shape, which fit may choose."
                )
            values[~missing] = found
        refuse(
            ~np.isfinite(values).reshape(len(piece), -1).all(axis=1),
            f"becomes NaN or infinite in {reference}. Make its transform give finite numbers.",
        )
        return Encoded(Dense(values), missing)


def _build(reference: str, params: dict[str, Any], code: Code) -> Any:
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


def _transform(instance: Any, reference: str, cells: list[str]) -> np.ndarray:
    with _running(reference, "transform"):
        result = instance.transform(list(cells))
    try:
        values = np.asarray(result, np.float32)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"{reference}: transform must give numbers, in one shape for all rows ({error})."
        ) from error
    if values.shape[:1] != (len(cells),) or not values.size:
        raise ModelError(
            f"{reference}: transform got {len(cells)} values and gave the shape {values.shape}. "
            f"Give ({len(cells)},) or ({len(cells)}, k)."
        )
    return values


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
