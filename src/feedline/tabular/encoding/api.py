"""`fl.encode` reads, splits and encodes as the command does, for a loop of the user's own."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from feedline.common.usercode import Code
from feedline.data.table import Table
from feedline.errors import ArgumentError
from feedline.sweeps.runs.upgrade import is_in_earlier_run
from feedline.sweeps.settings.messages import reworded
from feedline.sweeps.settings.mistakes import dotted
from feedline.sweeps.settings.spaces import spaces_in
from feedline.tabular.encoding.cache import prepare
from feedline.tabular.encoding.choices import inputs_by_name
from feedline.tabular.encoding.encoder_classes import name_classes
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.encoding.schema import Schema
from feedline.tabular.encoding.spec import DataSpec

ColumnsArgument: TypeAlias = str | Sequence[str] | Mapping[str, Any]


@dataclass(frozen=True)
class EncodedData:
    """The result holds three tables, mapped from the cache, and the encoders fitted on `train`."""

    train: Table
    validation: Table
    test: Table
    encoders: Encoders
    notices: list[str] = field(repr=False)
    """The notices say what was inferred or left out."""
    split: str = field(default="", repr=False)
    """This says how the rows were split, and why."""

    @property
    def schema(self) -> Schema:
        return self.encoders.schema


def encode(
    data: Any,
    labels: ColumnsArgument,
    *,
    inputs: ColumnsArgument | None = None,
    meta: str | Sequence[str] = (),
    split: str | Mapping[str, Any] | None = None,
    read: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> EncodedData:
    """Read, split and encode a file or a data frame, or find the result in the cache.

    The arguments are the keys of an experiment's `data` section. Columns or rows that are left
    out, and signs of a leak, are reported as warnings. Inside a swept function, it follows the
    rules that the run began with.

    >>> rows = {"dose": [0.5, 1.5, 2.5, 4.0] * 5, "site": list("abcde") * 4}
    >>> data = encode({**rows, "healed": ["no", "yes"] * 10}, labels="healed")
    >>> len(data.train), len(data.validation), len(data.test)
    (14, 3, 3)
    >>> data.schema.labels["healed"].classes
    ('no', 'yes')
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise ArgumentError(f"seed is {seed!r}. Give a whole number.")
    inputs, objects = name_classes(inputs)
    for name, column in inputs_by_name(inputs).items():
        if any(place[:1] != ("params",) for place, _ in spaces_in(column)):
            raise ArgumentError(
                f"inputs.{name} has a search space, but fl.encode makes one encoding. Search it "
                "with fl.tune, or pass the value that your trial has drawn."
            )
    settings = {"labels": labels, "inputs": inputs, "meta": meta, "split": split, "read": read}
    try:
        spec = DataSpec.model_validate(settings)
    except ValidationError as error:
        mistake = next(reworded(error, DataSpec, searchable=(), homes={}))
        where = f"{dotted(mistake.path)}: " if mistake.path else ""
        raise ArgumentError(where + mistake.text) from None
    if is_in_earlier_run():  # Sweeps of a function in format 2 had version 3 of the rules.
        spec = spec.under(3)
    source = Path(data).expanduser().absolute() if isinstance(data, str | os.PathLike) else data
    prepared = prepare(spec, source=source, code=Code(objects=objects), seed=int(seed), meta=True)
    for text in (*prepared.omissions, *prepared.warnings):
        warnings.warn(text, stacklevel=2)
    (fold,), (encoders,) = prepared.folds, prepared.encoders
    reason = prepared.summary["split"]["reason"]
    return EncodedData(fold.train, fold.validation, fold.test, encoders, prepared.notices, reason)
