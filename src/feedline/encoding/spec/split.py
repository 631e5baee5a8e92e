"""This module validates `data.split`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

from feedline.encoding.spec.fields import SCALAR, ScalarText, SpecModel, as_list, as_text

DEFAULT_FRACTION = 0.15


def _as_share(value: object) -> float | list[str]:
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not 0 <= value < 1:
            raise ValueError(
                f"{value} is not a fraction from 0 to below 1. "
                f"If it is a value of the split column, write [{value}]."
            )
        return float(value)
    values = as_list(value)
    if isinstance(values, list | tuple) and all(isinstance(as_text(v), str) for v in values):
        return [str(as_text(v)) for v in values]
    raise ValueError("Give a fraction such as 0.15, or a list of the split column's values.")


SplitShare = Annotated[
    Any,
    PlainValidator(_as_share),
    WithJsonSchema(
        {
            "anyOf": [
                {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
                {"type": "array", "items": SCALAR},
                {"type": "string"},
            ]
        }
    ),
]


class SplitSpec(SpecModel):
    """Which rows are for training, for validation and for the final test."""

    column: ScalarText | None = Field(
        default=None,
        description="Split by this column: by the values listed under validation and test, "
        "or else it holds train, validation and test, or 0, 1 and 2.",
    )
    validation: SplitShare = Field(
        default=None,
        description="A fraction of the rows (default 0.15), or values of the split column.",
    )
    test: SplitShare = Field(
        default=None,
        description="A fraction of the rows (default 0.15), or values of the split column.",
    )
    group: ScalarText | None = Field(
        default=None, description="Rows with the same value in this column stay on the same side."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return {key: item for key, item in value.items() if item is not None}
        return {} if value is None else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        lists = [share for share in (self.validation, self.test) if isinstance(share, list)]
        if lists and self.column is None:
            raise ValueError(f"The values {lists[0]} need 'column', the column that holds them.")
        if self.column is not None and not lists and (self.validation, self.test) != (None, None):
            raise ValueError(
                f"With the column {self.column!r}, list its values under validation or test, "
                "or give neither. To draw fractions and keep its values together, use 'group'."
            )
        if len(lists) == 2 and (both := [value for value in lists[0] if value in lists[1]]):
            raise ValueError(f"{both[0]!r} is listed under both validation and test.")
        if self.validation in (0, []):
            raise ValueError("Trials are compared on validation rows, so there must be some.")
        if sum(self.fractions()) >= 1:
            validation, test = self.fractions()
            raise ValueError(f"validation {validation} and test {test} leave no rows to train on.")
        return self

    def fractions(self) -> tuple[float, float]:
        """Return the shares of validation and test rows that are drawn at random."""
        if self.column is None:
            defaults = DEFAULT_FRACTION, DEFAULT_FRACTION
        else:
            defaults = DEFAULT_FRACTION if self.test is not None else 0.0, 0.0
        validation, test = (
            default if share is None else 0.0 if isinstance(share, list) else share
            for share, default in zip((self.validation, self.test), defaults, strict=True)
        )
        return validation, test
