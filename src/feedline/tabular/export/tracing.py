"""This module turns networks into ONNX functions, whose weights are arguments.

Networks that run the same operations share one function, since tracing takes a second or more.
"""

import io
import logging
import sysconfig
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from feedline.diagnosis.lines import line_of, located
from feedline.errors import ModelError
from feedline.tabular.export.arguments import matrix_width
from feedline.tabular.export.graph import OPSET, Value
from feedline.tabular.training.network import Network

_TRACED_ROWS = 13
_CHECKED_ROWS = (1, 6)
_TOLERANCE = 1e-3
"""The check is for a wrong graph, so it leaves ample room for rounding."""
_LONGEST_REASON = 300


class _Predictions(nn.Module):
    """This gives all labels' probabilities or stored values side by side, in float32."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self.wiring, self.objective = network.model, network.wiring, network.objective
        self.width = matrix_width(network)
        self.eval()

    def forward(self, arguments: list[Tensor]) -> Tensor:
        # A model may write into its arguments, as in `x += bias`.
        named = {name: arguments[index].clone() for index, name in enumerate(self.wiring.names)}
        output = self.wiring.call(self.model, named)
        predictions = self.objective.predictions(output, arguments[0].shape[0]).values()
        return torch.cat([p if p.ndim == 2 else p.unsqueeze(1) for p in predictions], dim=1)

    def weights(self) -> dict[str, Tensor]:
        parameters = self.named_parameters(remove_duplicate=False)
        return dict(chain(parameters, self.named_buffers(remove_duplicate=False)))


@dataclass(frozen=True)
class _Architecture:
    function: onnx.FunctionProto
    weights: list[str]
    """The function takes the weights of these names, after the model's arguments."""
    session: onnxruntime.InferenceSession


class Architectures:
    """This traces a network unless one like it has been, and checks each under onnxruntime."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, _Architecture] = {}

    def predictions(self, network: Network, arguments: Sequence[Value]) -> Value:
        """Return `[rows, out_features]`: probabilities, and number labels as they are stored."""
        module = _Predictions(network)
        with _explained(network), _quiet(), torch.no_grad():
            if (key := _operations(module)) not in self._traced:
                self._traced[key] = _trace(module, f"network{len(self._traced)}")
            traced, own = self._traced[key], module.weights()
            weights = [own[name].numpy(force=True) for name in traced.weights]
            _check(module, traced, weights)
        return Value(traced.function, [*arguments, *weights])


def _examples(module: _Predictions, rows: int, *, shorter: bool = False) -> list[Tensor]:
    """Make up arguments for a model. With `shorter`, ragged rows lack their last value."""
    random, wiring = torch.Generator().manual_seed(0), module.wiring
    if not wiring.by_name and not wiring.shaped:
        return [torch.rand(rows, module.width, generator=random)]
    batch = {}
    for name, column in wiring.schema.inputs.items():
        shape = [rows, *column.shape]
        if column.ragged and shorter:
            shape[1] = max(shape[1] - 1, 1)
        if column.form == "sequence":
            batch[name] = torch.randint(len(column.alphabet) + 1, shape[:2], generator=random)
        elif column.dtype == "int64":
            codes = column.size if column.form == "category" else column.vocab_size or 2
            batch[name] = torch.randint(codes, shape, generator=random)
        else:
            batch[name] = torch.rand(shape, generator=random)
        batch[column.missing] = torch.arange(rows) % 3 == 2
        if column.has_lengths:
            batch[f"{name}_lengths"] = (shape[1] - torch.arange(rows)).clamp(min=1)
    arguments = wiring.arguments(batch)
    return [arguments[name] for name in wiring.names]


class _Recorder(TorchFunctionMode):
    """This lists torch's calls. A tensor is listed by its origin, or else by its values."""

    def __init__(self, known: Mapping[Any, Tensor]) -> None:
        super().__init__()
        self.calls: list[Hashable] = [
            (name, each.shape, each.dtype) for name, each in known.items()
        ]
        self._origins: dict[Tensor, object] = {each: name for name, each in known.items()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.calls.append((func, repr(map_aggregate((args, kwargs), self._origin))))
        result = func(*args, **kwargs or {})
        map_aggregate(result, self._note)
        return result

    def _origin(self, operand: Any) -> Any:
        if isinstance(operand, Tensor) and operand in self._origins:
            return self._origins[operand]
        is_array = isinstance(operand, Tensor | np.ndarray)
        return (operand.dtype, operand.tolist()) if is_array else operand

    def _note(self, result: Any) -> None:
        if isinstance(result, Tensor):
            self._origins[result] = ("result", len(self.calls), len(self._origins))


def _operations(module: _Predictions) -> Hashable:
    """Return all that a trace depends on. Unlike a model's attributes, it has no unused setting."""
    arguments = _examples(module, _TRACED_ROWS)
    known = {("argument", index): each for index, each in enumerate(arguments)}
    with _Recorder({**known, **module.weights()}) as recorder:
        module(arguments)
    return tuple(recorder.calls)


def _trace(module: _Predictions, name: str) -> _Architecture:
    traced = _program(module)
    _name_squeezed_dimensions(traced)
    # The optimizer would fold the weights into constants. onnxruntime does that when it loads.
    program = torch.onnx.export(traced, opset_version=OPSET, optimize=False, dynamo=True)
    assert program is not None
    model = program.model_proto
    graph, own = model.graph, module.weights()
    _forget_sources(graph.node)
    weights = [each for each in graph.initializer if each.name in own]
    constants = [
        helper.make_node("Constant", [], [each.name], value=each)
        for each in graph.initializer
        if each.name not in own
    ]
    inputs = [each.name for each in (*graph.input, *weights)]
    nodes, outputs = [*constants, *graph.node], [graph.output[0].name]
    function = helper.make_function("feedline", name, inputs, outputs, nodes, model.opset_import)

    # An initializer that is an input too can be fed, so one session checks every network.
    graph.input.extend(helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights)
    return _Architecture(function, [each.name for each in weights], open_session(model))


def _program(module: _Predictions) -> ExportedProgram:
    wiring, inputs = module.wiring, module.wiring.schema.inputs
    shapes = []
    for name in inputs if wiring.shaped else wiring.names:
        ragged = (wiring.by_name or wiring.shaped) and name in inputs and inputs[name].ragged
        shapes.append({0: Dim.DYNAMIC, 1: Dim.AUTO} if ragged else {0: Dim.DYNAMIC})
    arguments = (_examples(module, _TRACED_ROWS),)
    try:
        return torch.export.export(module, arguments, dynamic_shapes=(shapes,), strict=False)
    except Exception as error:
        # Only the strict mode follows `len(x)`, but it knows less of Python.
        try:
            return torch.export.export(module, arguments, dynamic_shapes=(shapes,), strict=True)
        except Exception:
            raise error from None


def _name_squeezed_dimensions(program: ExportedProgram) -> None:
    """A bare `squeeze()` would drop the dimension of the rows too, when there is one row."""
    for node in program.graph.nodes:
        if node.target is torch.ops.aten.squeeze.default:
            sizes = enumerate(node.args[0].meta["val"].shape)
            ones = [dimension for dimension, size in sizes if isinstance(size, int) and size == 1]
            node.target, node.args = torch.ops.aten.squeeze.dims, (node.args[0], ones)
    program.graph_module.recompile()


def _forget_sources(nodes: Iterable[onnx.NodeProto]) -> None:
    """torch notes the path and the line of the code behind each node."""
    for node in nodes:
        node.ClearField("metadata_props")
        for attribute in node.attribute:
            _forget_sources(attribute.g.node)


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _check(module: _Predictions, traced: _Architecture, weights: list[np.ndarray]) -> None:
    for rows in _CHECKED_ROWS:
        arguments = _examples(module, rows, shorter=rows > 1)
        values = [*(each.numpy() for each in arguments), *weights]
        (found,) = traced.session.run(None, dict(zip(traced.function.input, values, strict=True)))
        expected = module(arguments).numpy()
        if found.shape != expected.shape or not np.allclose(
            found, expected, _TOLERANCE, _TOLERANCE, equal_nan=True
        ):
            raise ValueError(
                f"Its graph gives other results than torch for {rows} made-up row(s), as when a "
                "model draws random numbers in eval mode."
            )


@contextmanager
def _explained(network: Network) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:_LONGEST_REASON].rstrip(".")
        model = f"{type(network.model).__name__} of trial {network.config.number}"
        line = line_of(error)
        is_own = line and not Path(line.file).is_relative_to(sysconfig.get_path("purelib"))
        problem = located(f"{model} cannot be exported: {reason}.", line if is_own else None)
        raise ModelError(
            f"{problem} Its forward must suit torch.export: only tensor operations that ONNX has, "
            "and no branch on their values. Change it and tune again, or use feedline predict."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter prints its progress, its deprecations, and the graphs that it gives up on."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)
