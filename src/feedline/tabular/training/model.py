"""The model contract: how a model is built, what its `forward` gets, and what it must return."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feedline.common.generators import borrowed_generators, seed_generators
from feedline.common.usercode import Code, signature_of
from feedline.errors import ExperimentError, ModelError, suggest
from feedline.tabular.encoding.schema import Input, Label, Schema
from feedline.tabular.training.config import MLP_NAME, TABULAR, TrialConfig
from feedline.tabular.training.mlp import MLP
from feedline.tabular.training.tabular import Tabular

_BUILT_IN = {TABULAR: Tabular, MLP_NAME: MLP}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class OutputError(ModelError):
    """A model's output does not fit the labels. The arguments are the problem and the fix."""

    def __str__(self) -> str:
        return " ".join(self.args)


def load_isolated(code: Code, reference: str) -> Any:
    """Load the user's object, and undo what its file does to the generators and the thread count.

    The file is imported during a worker's first trial, which must not differ from a later one.
    """
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")  # type: ignore[no-untyped-call]
    threads = torch.get_num_threads()
    try:
        with borrowed_generators(device):
            seed_generators(0, device)
            return code.load(reference)
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _factory(config: TrialConfig, code: Code) -> Any:
    return _BUILT_IN.get(config.model) or load_isolated(code, config.model)


def build_model(
    config: TrialConfig, schema: Schema, code: Code, folds: Sequence[Schema] = ()
) -> nn.Module:
    """Build a new model, whose initial weights come from torch's global generator."""
    factory = _factory(config, code)
    if factory is Tabular:
        return Tabular(schema, folds, **config.params)
    name = "the built-in mlp" if factory is MLP else getattr(factory, "__name__", repr(factory))
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ModelError(
            f"The model is an instance of {type(factory).__name__}. Give its class instead, "
            "since each trial builds a model of its own."
        )
    offered = {
        "in_features": schema.in_features,
        "out_features": schema.out_features,
        "schema": schema,
    }
    parameters = signature_of(factory).parameters.values()
    named = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    keywords = {p.name: offered[p.name] for p in named if p.name in offered} | dict(config.params)

    unknown = [key for key in keywords if key not in [parameter.name for parameter in named]]
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        key, takes = unknown[0], [p.name for p in named if p.name not in offered]
        raise ExperimentError.at(
            f"model.params.{key}", f"{name} takes no {key!r}. {suggest(key, takes)}".strip()
        )
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in keywords:
            raise ExperimentError.at(
                "model.params",
                f"{name} needs {parameter.name!r}. Add it there, or name the "
                "argument in_features, out_features or schema to have it filled in.",
            )
    model = factory(**keywords)
    if not isinstance(model, nn.Module):
        raise ModelError(f"{name} makes a {type(model).__name__}. Derive it from torch.nn.Module.")
    return model


@dataclass(frozen=True)
class Wiring:
    """Turns stored columns into the arguments of one model's `forward`."""

    schema: Schema
    by_name: bool
    names: tuple[str, ...]
    """The names of the arguments. Unless `by_name`, there is one, for the input matrix."""
    shaped: bool = False
    """If set, that one argument is the only input instead, in its own shape."""

    @classmethod
    def of(
        cls, model: nn.Module, schema: Schema, *, flat: bool = False, any_name: bool = False
    ) -> "Wiring":
        """With `flat`, a lone argument is the matrix, even of an image.

        With `any_name`, that also holds if the argument has the name of the only input.
        """
        title = f"{type(model).__name__}.forward"
        if type(model).forward is nn.Module.forward:
            raise ModelError(f"{type(model).__name__} has no forward method. Add one.")
        offered = _offered(schema)
        parameters = list(signature_of(model.forward).parameters.values())
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
        names = [p.name for p in named if p.default is p.empty or p.name in offered]

        if not parameters:
            raise ModelError(f"{title} takes no argument. Write it as forward(self, x).")
        if len(names) <= 1 and (any_name or names != list(schema.inputs)):
            # A wrapper's `(x, **kwargs)` or `(*args, **kwargs)` asks for no column.
            positional = parameters[0].kind is not inspect.Parameter.VAR_KEYWORD
            if not takes_all or (positional and not offered.keys() & names):
                first, *others = schema.inputs.values()
                shaped = not (flat or others) and _needs_its_shape(first)
                if not shaped:
                    _refuse_tokens(schema)
                return cls(schema, by_name=False, names=(parameters[0].name,), shaped=shaped)
        for name in names:
            if name not in offered:
                raise ModelError(
                    f"{title} asks for {name!r}, which is no input column. "
                    f"{suggest(name, schema.inputs)} With one argument, forward gets all inputs "
                    "as a matrix; with **inputs, columns of any name."
                )
        everything = [*names, *schema.inputs] if takes_all else names
        return cls(schema, by_name=True, names=tuple(dict.fromkeys(everything)))

    def arguments(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Expand a batch whose sequences are padded to their column's length."""
        if self.shaped:
            (column,) = self.schema.inputs.values()
            return {self.names[0]: _expanded(batch[column.name], column)}
        if not self.by_name:
            return {self.names[0]: _matrix(batch, self.schema)}
        stored, inputs = _offered(self.schema), self.schema.inputs
        return {
            name: _expanded(batch[name], inputs[name]) if name in inputs else batch[stored[name]]
            for name in self.names
        }

    def names_from(self, inputs: Sequence[Input]) -> set[str]:
        """Return the names by which `forward` may ask for these inputs, their masks and lengths."""
        own = {column.name: column for column in inputs}
        others = self.schema.inputs.keys() - own.keys()
        return _offered(Schema(own, {})).keys() - others

    def unused_masks(self) -> frozenset[str]:
        """Return the stored missing-value masks that `arguments` does not read."""
        return frozenset(
            column.missing
            for name, column in self.schema.inputs.items()
            if not (f"{name}_missing" in self.names if self.by_name else column.flagged)
        )

    def call(self, model: nn.Module, arguments: Mapping[str, Tensor]) -> Any:
        return model(**arguments) if self.by_name else model(*arguments.values())


def wiring_for(model: nn.Module, config: TrialConfig, schema: Schema, code: Code) -> Wiring:
    """A model that is built for the input matrix gets it, also for an array of unstated shape."""
    if config.model in _BUILT_IN:
        return Wiring.of(model, schema, flat=True, any_name=True)
    flat = "in_features" in signature_of(_factory(config, code)).parameters
    is_array = all(each.type == "vector" and len(each.shape) > 1 for each in schema.inputs.values())
    return Wiring.of(
        model, schema, flat=flat, any_name=flat and is_array and not config.states_shapes
    )


def _needs_its_shape(column: Input) -> bool:
    is_array = column.type in ("image", "vector") and len(column.shape) > 1
    return is_array or column.integer or column.ragged


def _refuse_tokens(schema: Schema) -> None:
    for name, column in schema.inputs.items():
        if column.vocab_size:
            raise ExperimentError.at(
                f"data.inputs.{name}",
                "token ids mean nothing as numbers in the input matrix. Give 'embed' in place of "
                f"'tokenizer', or a model of your own whose forward names {name!r}.",
            )


def _offered(schema: Schema) -> dict[str, str]:
    """Return each name that `forward` may ask for, with its key in a stored batch."""
    offered = {}
    for name, column in schema.inputs.items():
        offered[f"{name}_missing"] = column.missing
        if column.has_lengths:
            offered[f"{name}_lengths"] = f"{name}_lengths"
    return offered | {name: name for name in schema.inputs}


def _expanded(values: Tensor, column: Input) -> Tensor:
    if column.dtype == "int64":
        return values.long()
    if column.form == "sequence":
        # Code 0, which is padding or an unknown letter, picks a row of zeros.
        letters = np.eye(len(column.alphabet) + 1, len(column.alphabet), -1, dtype=np.float32)
        if values.device.type == "cpu":  # NumPy copies such short rows several times as fast.
            return torch.from_numpy(letters.take(values.numpy(), axis=0))
        return nn.functional.embedding(values.int(), torch.from_numpy(letters).to(values.device))
    return values


def _matrix(batch: Mapping[str, Tensor], schema: Schema) -> Tensor:
    name, column = next(iter(schema.inputs.items()))
    first = batch[name]
    if column.form == "sequence" and column.size == schema.in_features:
        return _expanded(first, column).flatten(1)
    matrix = torch.zeros(len(first), schema.in_features, dtype=torch.float32, device=first.device)
    start, hot = 0, []
    for name, column in schema.inputs.items():
        end = start + column.size
        if column.form == "number":
            matrix[:, start] = batch[name]
        elif column.form == "category":
            hot.append(batch[name] + start)
        else:
            values = _expanded(batch[name], column).flatten(1)
            matrix[:, start : start + values.shape[1]] = values  # Ragged rows may be shorter.
        if column.flagged:
            matrix[:, end] = batch[column.missing]
        start += column.width
    return matrix.scatter_(1, torch.stack(hot).T.long(), 1.0) if hot else matrix


def outputs_by_label(output: Any, labels: Mapping[str, Label], rows: int) -> dict[str, Tensor]:
    """Split a model's output into `[rows]` for a number, and `[rows, size]` for another label.

    A label of two classes may have `[rows, 1]`, which is the logit of the second.
    """
    if isinstance(output, Mapping):
        if absent := [name for name in labels if name not in output]:
            raise OutputError(
                f"forward returned a dict without the label {absent[0]!r}.",
                f"Its keys are {list(output)}.",
            )
    elif not isinstance(output, Tensor):
        raise OutputError(
            f"forward returned {'None' if output is None else f'a {type(output).__name__}'}.",
            f"Return a tensor, or a dict of tensors with the keys {list(labels)}.",
        )
    elif len(labels) == 1:
        output = dict.fromkeys(labels, output)
    else:
        sizes = [label.size for label in labels.values()]
        fewer = [1 if label.positive is not None else label.size for label in labels.values()]
        if output.shape == (rows, sum(fewer)):
            sizes = fewer
        elif output.shape != (rows, sum(sizes)):
            raise OutputError(
                f"forward returned {list(output.shape)} for {rows} rows, but the labels "
                f"{list(labels)} need [{rows}, {sum(sizes)}], side by side in that order.",
                "Give the last layer out_features outputs, or return a dict by label.",
            )
        output = dict(zip(labels, torch.split(output, sizes, dim=1), strict=True))
    return {name: _shaped(output[name], label, rows) for name, label in labels.items()}


def with_outputs(output: Any, parts: Mapping[str, Tensor]) -> Any:
    """Return a model's `output` in its own form, with `parts` as the labels' values."""
    if isinstance(output, Mapping):
        return {
            **output,
            **{name: part.reshape(output[name].shape) for name, part in parts.items()},
        }
    return torch.column_stack(list(parts.values())).reshape(output.shape)


def _shaped(output: object, label: Label, rows: int) -> Tensor:
    if not isinstance(output, Tensor):
        raise OutputError(
            f"forward returned a {type(output).__name__} for the label {label.name!r}.",
            "Return a tensor.",
        )
    if rows == 1 and output.ndim < 2 and output.numel() == label.size:
        output = output.reshape(1, label.size)  # A final `squeeze()` drops a lone row's dimension.
    if output.shape == (rows, label.size):
        return output.squeeze(1) if label.form == "number" else output
    if label.form == "number" and output.shape == (rows,):
        return output
    takes_one = label.positive is not None or label.size == 1
    if takes_one and (output.shape in ((rows,), (rows, 1)) or (rows == 1 and not output.ndim)):
        return output if output.ndim == 2 else output.reshape(-1, 1)

    if label.form != "number":
        parts = "classes" if label.form == "category" else "tasks"
        needs = f"has {label.size} {parts} and needs logits [{rows}, {label.size}]"
    else:
        needs = f"is a number and needs [{rows}] or [{rows}, 1]"
    if output.shape == (rows, rows):
        fix = "That is what broadcasting [B, 1] against [B] gives: squeeze or unsqueeze one side."
    elif output.ndim > 2:
        fix = "Flatten or pool the other dimensions before the last layer."
    elif output.shape[:1] == (rows,):
        outputs = "outputs" if label.size > 1 else "output"
        fix = f"Give the last layer {label.size} {outputs} (out_features)."
    else:
        fix = "Keep the rows as the first dimension; squeeze() without a dim drops it for one row."
    found = f"forward returned {list(output.shape)} for {rows} rows"
    raise OutputError(f"{found}, but the label {label.name!r} {needs}.", fix)
