"""The user's own encoder class, whose state is kept as JSON."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import polars as pl

from feedline.encoding.cells.spelling import refuse
from feedline.encoding.encoders.contract import Encoded, InputLayout
from feedline.encoding.encoders.state import NotData, from_data, to_data
from feedline.encoding.spec import InputSpec
from feedline.encoding.staging import absent
from feedline.errors import DataError, FeedlineError, ModelError
from feedline.table.columns import Dense
from feedline.usercode import Code

_PROBE_ROWS = 32


@dataclass(frozen=True)
class Custom:
    reference: str
    params: dict[str, Any]
    state: Any
    shape: tuple[int, ...]
    kind: Literal["custom"] = "custom"

    @classmethod
    def fit(cls, pieces: Iterable[pl.Series], name: str, spec: InputSpec, code: Code) -> Self:
        reference = str(spec.type)
        values = [cell for piece in pieces for cell in piece.drop_nulls()]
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

    def bind(self, code: Code) -> "Restored":
        instance = _build(self.reference, self.params, code)
        with _running(self.reference, "load_state_dict"):
            if hasattr(instance, "state_dict"):
                instance.load_state_dict(from_data(self.state))
            else:
                for name, value in from_data(self.state).items():
                    object.__setattr__(instance, name, value)
        return Restored(self, instance)


@dataclass(frozen=True)
class Restored:
    saved: Custom
    instance: Any

    @property
    def layout(self) -> InputLayout:
        return InputLayout("vector" if self.saved.shape else "number", self.saved.shape)

    def transform(self, piece: pl.Series) -> Encoded:
        reference, shape = self.saved.reference, self.saved.shape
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
    """The state as JSON, and the attributes that are left to the constructor to make again."""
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
