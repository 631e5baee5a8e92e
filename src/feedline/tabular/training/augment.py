"""Random changes to the input columns of training batches, as `train.augment` describes them."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from feedline.common.usercode import Code, is_reference, signature_of
from feedline.data.loader import Rng
from feedline.errors import ExperimentError, ModelError, suggest
from feedline.tabular.encoding.schema import MISSING_CODE, Input, Schema
from feedline.tabular.training.model import load_isolated

StoredBatch = dict[str, Tensor]


@dataclass(frozen=True)
class _ColumnTransform:
    """Holds one transform's functions, which return those entries of a batch that change."""

    column: Input
    """The column as the step leaves it."""
    train: Callable[[StoredBatch, Rng], StoredBatch]
    evaluate: Callable[[StoredBatch], StoredBatch] = lambda batch: {}


class Augmentation:
    """Checks each column's transforms against the schema, and applies them in the order given.

    A batch holds the columns in their stored form, on any device, with each sequence padded to its
    full length and `<name>_lengths` beside it. It is never written to. Padding stays zero, and a
    row without a value stays as it is.
    """

    schema: Schema
    """The columns as the model sees them: `crop` makes a sequence or an image smaller."""
    rowwise: bool
    """Whether a row's result depends on its own draws alone. A user's function may mix rows."""

    def __init__(
        self, steps: Mapping[str, Sequence[Mapping[str, Any]]], schema: Schema, code: Code
    ) -> None:
        for name in steps:
            if name not in schema.inputs:
                found = "a label, and only inputs change" if name in schema.labels else "no input"
                raise ExperimentError.at(
                    f"train.augment.{name}", f"{name!r} is {found}. {suggest(name, schema.inputs)}"
                )
        inputs = dict(schema.inputs)
        self.steps: list[_ColumnTransform] = []
        # In the schema's order, so that the order of a mapping's keys cannot change the draws.
        for name in schema.inputs:
            for settings in steps.get(name, ()):
                try:
                    self.steps.append(_build(settings, inputs[name], code))
                except (ExperimentError, ModelError) as error:
                    raise ExperimentError.at(
                        f"train.augment.{name}", f"{error}"
                    ) from error.__cause__
                inputs[name] = self.steps[-1].column
        self.schema = replace(schema, inputs=inputs)
        self.rowwise = all(step["name"] in _BUILT_IN for each in steps.values() for step in each)

    def train(self, batch: StoredBatch, rng: Rng) -> StoredBatch:
        for step in self.steps:
            batch = batch | step.train(batch, rng)
        return batch

    def evaluate(self, batch: StoredBatch) -> StoredBatch:
        """Return the batch with no random change: only `crop` applies, at the centre."""
        for step in self.steps:
            batch = batch | step.evaluate(batch)
        return batch


def _build(settings: Mapping[str, Any], column: Input, code: Code) -> _ColumnTransform:
    parameters = dict(settings)
    name = parameters.pop("name", None)
    if is_reference(name):
        return _user_step(column, name, load_isolated(code, name), parameters)
    if not isinstance(name, str) or name not in _BUILT_IN:
        found = "a step has no name" if name is None else f"there is no transform {name!r}"
        raise ExperimentError(
            f"{found}. {suggest(name, _BUILT_IN)} Name a function of your own as 'file.py:name'."
        )
    # A sequence is cropped to a length, and an image to a size.
    crops_image = name == "crop" and (_is_image(column) or column.type == "image")
    build = _crop_image if crops_image else _BUILT_IN[name]
    _check_names(name, list(signature_of(build).parameters.values())[1:], parameters)
    return build(column, **parameters)


def _noise(column: Input, std: float) -> _ColumnTransform:
    if column.form not in ("number", "vector") or column.integer:
        kind = column.type if column.integer else column.form
        raise ExperimentError(
            f"noise adds to numbers and vectors, but {column.name!r} is a {kind}. "
            "Use mask, which hides some of its values."
        )
    _check_range("noise", "std", std)

    def train(batch: StoredBatch, rng: Rng) -> StoredBatch:
        values = batch[column.name]
        noisy = values + std * rng.normal(tuple(values.shape)).to(values)
        return {column.name: torch.where(_is_absent(column, batch), values, noisy)}

    return _ColumnTransform(column, train)


def _mask(column: Input, probability: float) -> _ColumnTransform:
    _check_range("mask", "probability", probability, most=1)

    def hide_parts(batch: StoredBatch, rng: Rng) -> StoredBatch:
        values = batch[column.name]
        hidden = (rng.uniform(tuple(values.shape)) < probability).to(values.device)
        return {column.name: values * ~hidden}

    def hide_rows(batch: StoredBatch, rng: Rng) -> StoredBatch:
        values = batch[column.name]
        hidden = (rng.uniform((len(values),)) < probability).to(values.device)
        return {
            column.name: values.masked_fill(_by_row(hidden, values), MISSING_CODE),
            column.missing: batch[column.missing] | hidden,
        }

    # A date is stored as a vector, but its parts describe one value.
    has_parts = column.form in ("sequence", "vector") and column.type != "date"
    return _ColumnTransform(column, hide_parts if has_parts else hide_rows)


def _reverse_complement(column: Input, probability: float = 0.5) -> _ColumnTransform:
    _check_is_sequence("reverse_complement", column)
    _check_range("reverse_complement", "probability", probability, most=1)
    complements = torch.tensor(_complement_codes(column.alphabet), dtype=torch.uint8)

    def train(batch: StoredBatch, rng: Rng) -> StoredBatch:
        codes, lengths = batch[column.name], batch[f"{column.name}_lengths"]
        chosen = (rng.uniform((len(codes), 1)) < probability).to(codes.device)
        # The positions before the row's start wrap around into its padding, which so stays last.
        positions = (lengths[:, None] - 1 - _positions(codes)) % codes.shape[1]
        other_strand = complements.to(codes.device)[codes.gather(1, positions).int()]
        return {column.name: torch.where(chosen, other_strand, codes)}

    return _ColumnTransform(column, train)


def _complement_codes(alphabet: str) -> list[int]:
    """Return each code's complement. That of an IUPAC letter such as R may be 0, for unknown."""
    thymine = "U" if "U" in alphabet.upper() else "T"
    letters, partners = f"ACG{thymine}RYKMBVDHSWN-.", f"{thymine}GCAYRMKVBHDSWN-."
    pairs = dict(zip(letters + letters.lower(), partners + partners.lower(), strict=True))
    for letter in alphabet:
        is_base = letter.upper() in letters[:4]
        if letter not in pairs or (is_base and pairs[letter] not in alphabet):
            raise ExperimentError(
                f"reverse_complement needs DNA or RNA, but {letter!r} has no complement in the "
                f"alphabet {alphabet!r}. If the column is DNA or RNA, set its alphabet to ACGT or "
                "ACGU."
            )
    return [0, *(alphabet.find(pairs[letter]) + 1 for letter in alphabet)]


def _crop(column: Input, length: int, std: float = 0.0) -> _ColumnTransform:
    _check_is_sequence("crop", column)
    _check_range("crop", "std", std)
    if type(length) is not int or not 1 <= length <= column.shape[0]:
        raise ExperimentError(
            f"crop's length must be a whole number from 1 to {column.shape[0]}, the length of "
            f"{column.name!r}, but is {length!r}."
        )

    def cut(batch: StoredBatch, shift: Tensor | int = 0) -> StoredBatch:
        codes, lengths = batch[column.name], batch[f"{column.name}_lengths"]
        slack = (lengths - length).clamp(min=0)
        starts = (slack // 2 + shift).clamp(min=0).minimum(slack)
        return {
            column.name: codes.gather(1, starts[:, None] + _positions(codes)[:length]),
            f"{column.name}_lengths": lengths.clamp(max=length),
        }

    def train(batch: StoredBatch, rng: Rng) -> StoredBatch:
        codes = batch[column.name]
        shift = (std * rng.normal((len(codes),))).clamp(-codes.shape[1], codes.shape[1])
        return cut(batch, shift.round().to(codes.device, torch.int64))

    return _ColumnTransform(replace(column, shape=(length, *column.shape[1:])), train, cut)


def _crop_image(column: Input, size: int | Sequence[int]) -> _ColumnTransform:
    _check_is_image("crop", column)
    channels, *whole = column.shape
    sides: list[Any] = list(size) if isinstance(size, list | tuple) else [size, size]
    pairs = zip(sides, whole, strict=False)
    if len(sides) != 2 or not all(type(side) is int and 1 <= side <= most for side, most in pairs):
        raise ExperimentError(
            f"crop's size must be a whole number or [height, width], from 1 to {whole}, the size "
            f"of {column.name!r}, but is {size!r}."
        )
    (height, width), slack = sides, (whole[0] - sides[0], whole[1] - sides[1])

    def train(batch: StoredBatch, rng: Rng) -> StoredBatch:
        images = batch[column.name]
        top, left = (rng.integers(0, most + 1, len(images)).to(images.device) for most in slack)
        windows = images.unfold(2, height, 1).unfold(3, width, 1)
        rows = torch.arange(len(images), device=images.device)
        return {column.name: windows[rows, :, top, left].contiguous()}

    def evaluate(batch: StoredBatch) -> StoredBatch:
        centre = batch[column.name].narrow(2, slack[0] // 2, height).narrow(3, slack[1] // 2, width)
        return {column.name: centre.contiguous()}

    return _ColumnTransform(replace(column, shape=(channels, height, width)), train, evaluate)


def _flip(
    column: Input, probability: float = 0.5, direction: str = "horizontal"
) -> _ColumnTransform:
    _check_is_image("flip", column)
    _check_range("flip", "probability", probability, most=1)
    if direction not in ("horizontal", "vertical"):
        raise ExperimentError(f"flip's direction is {direction!r}. Give horizontal or vertical.")

    def train(batch: StoredBatch, rng: Rng) -> StoredBatch:
        images = batch[column.name]
        chosen = (rng.uniform((len(images),)) < probability).to(images.device)
        flipped = images.flip(3 if direction == "horizontal" else 2)
        return {column.name: torch.where(_by_row(chosen, images), flipped, images)}

    return _ColumnTransform(column, train)


def _is_image(column: Input) -> bool:
    return len(column.shape) == 3 and not column.ragged


_BUILT_IN: dict[str, Callable[..., _ColumnTransform]] = {
    "noise": _noise,
    "mask": _mask,
    "reverse_complement": _reverse_complement,
    "crop": _crop,
    "flip": _flip,
}


def _user_step(
    column: Input, name: str, function: Any, parameters: dict[str, Any]
) -> _ColumnTransform:
    try:
        signature = signature_of(function)
        passed = signature.bind_partial(None, None).arguments
    except (TypeError, ValueError):
        raise ExperimentError(
            f"{name} must be a function that takes (values, rng, **parameters)."
        ) from None
    rest = {key: value for key, value in signature.parameters.items() if key not in passed}
    takes_lengths = column.has_lengths and rest.pop("lengths", None) is not None
    _check_names(name, list(rest.values()), parameters)
    apply = partial(function, **parameters)

    def train(batch: StoredBatch, rng: Rng) -> StoredBatch:
        values, lengths = batch[column.name], batch.get(f"{column.name}_lengths")
        extra = {"lengths": lengths.clone()} if takes_lengths and lengths is not None else {}
        result = apply(values.clone(), rng, **extra)
        if fault := _fault_of(result, values, column):
            raise ModelError(f"train.augment.{column.name}: {name} returned {fault}.")
        result = torch.where(_is_absent(column, batch), values, result.detach().to(values))
        if column.form == "category":
            return {column.name: result, column.missing: result == MISSING_CODE}
        return {column.name: result}

    return _ColumnTransform(column, train)


def _fault_of(result: object, values: Tensor, column: Input) -> str | None:
    if not isinstance(result, Tensor):
        found = "None" if result is None else f"a value of type {type(result).__name__}"
        return f"{found}. It must return the changed values as a tensor"
    if result.shape != values.shape:
        return f"shape {list(result.shape)}. It must keep the shape it got, {list(values.shape)}"
    if values.is_floating_point():
        return None if result.isfinite().all() else "NaN or infinite values"
    if result.is_floating_point():
        return f"{result.dtype}. A {column.form} is held as integer codes, and must stay so"
    if column.integer:
        return None
    last = len(column.alphabet) if column.form == "sequence" else column.size - 1
    if len(wrong := result[(result < 0) | (result > last)]):
        return f"the code {int(wrong[0])}. The codes of {column.name!r} run from 0 to {last}"
    return None


def _is_absent(column: Input, batch: StoredBatch) -> Tensor:
    """Return which of the column's entries are padding or are in a row without a value."""
    values = batch[column.name]
    if column.has_lengths:
        padding = _positions(values) >= batch[f"{column.name}_lengths"][:, None]
        return padding.view(*padding.shape, *[1] * (values.ndim - 2))
    return _by_row(batch[column.missing], values)


def _by_row(mask: Tensor, values: Tensor) -> Tensor:
    return mask.view(-1, *[1] * (values.ndim - 1))


def _positions(codes: Tensor) -> Tensor:
    return torch.arange(codes.shape[1], device=codes.device)


def _check_names(name: str, accepted: list[inspect.Parameter], given: Mapping[str, Any]) -> None:
    named = {p.name: p for p in accepted if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in accepted)
    for key in given:
        if key not in named and not takes_any:
            hint = suggest(key, named) or "It takes none."
            raise ExperimentError(f"{name} has no parameter {key!r}. {hint}")
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in given:
            raise ExperimentError(f"{name} needs a value for {key!r}.")


def _check_range(name: str, key: str, value: Any, most: float = math.inf) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and 0 <= value <= most):
        span = "of at least 0" if most == math.inf else f"from 0 to {most}"
        raise ExperimentError(f"{name}'s {key} must be a number {span}, but is {value!r}.")


def _check_is_image(name: str, column: Input) -> None:
    if not _is_image(column):
        raise ExperimentError(
            f"{name} works on the pixels of images, but {column.name!r} is a {column.form}. Give "
            "it 'type: image' and no embed, or a shape of [channels, height, width]."
        )


def _check_is_sequence(name: str, column: Input) -> None:
    if column.form != "sequence":
        raise ExperimentError(
            f"{name} works on sequences, but {column.name!r} is a {column.form}. "
            "If it holds letters, give it 'type: sequence' under data.inputs."
        )
