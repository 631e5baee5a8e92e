"""This module writes ONNX graphs as expressions. Equal expressions become one node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import xxhash
from onnx import helper, numpy_helper

OPSET = 20
IR_VERSION = 10
_DOMAINS = {"": OPSET, "ai.onnx.ml": 4, "com.microsoft": 1}


@dataclass(frozen=True)
class Port:
    """A port is an input or an output of the file, as its metadata describes it."""

    name: str
    column: str
    dtype: str
    """This is NumPy's name, or `str`."""
    shape: tuple[int | str, ...]
    """The shape of one row. A name stands for a size that may vary."""
    description: str
    raw: bool = True
    """If not set, the caller has to prepare this input from the column's cells."""

    @property
    def signature(self) -> str:
        return f"{self.dtype} [{', '.join(map(str, ('rows', *self.shape)))}]"

    def declaration(self) -> onnx.ValueInfoProto:
        shape = ["rows", *self.shape]
        return helper.make_tensor_value_info(self.name, _type(self.dtype), shape, self.description)


@dataclass(frozen=True, eq=False)
class Value:
    """A value is the result of an operator, or the input that a port describes.

    An operand that is no `Value` is a constant, with the dtype that NumPy gives it. ONNX converts
    nothing by itself, so `2` goes with int64 and `2.0` with float64.
    """

    operator: str | Port | onnx.FunctionProto
    operands: Sequence[Any] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __add__(self, other: Any) -> "Value":
        return op("Add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return op("Sub", self, other)

    def __mul__(self, other: Any) -> "Value":
        return op("Mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        """Integers give an integer, rounded towards zero."""
        return op("Div", self, other)

    def __lt__(self, other: Any) -> "Value":
        return op("Less", self, other)

    def __gt__(self, other: Any) -> "Value":
        return op("Greater", self, other)

    def __and__(self, other: "Value") -> "Value":
        return op("And", self, other)

    def __or__(self, other: "Value") -> "Value":
        return op("Or", self, other)

    def __invert__(self) -> "Value":
        return op("Not", self)

    def equals(self, other: Any) -> "Value":
        return op("Equal", self, other)

    def cast(self, dtype: str) -> "Value":
        return op("Cast", self, to=_type(dtype))

    def clip(self, low: Any, high: Any) -> "Value":
        return op("Min", op("Max", self, low), high)

    def unsqueeze(self, axis: int = 1) -> "Value":
        return op("Unsqueeze", self, [axis])

    def reshape_rows(self, *shape: int) -> "Value":
        return op("Reshape", self, [-1, *shape])

    def take(self, indices: Any, axis: int = 1) -> "Value":
        return op("Gather", self, indices, axis=axis)

    def slice(self, start: int, end: int, axis: int = 1) -> "Value":
        return op("Slice", self, [start], [end], [axis])

    def fit(self, length: int, fill: Any) -> "Value":
        """Cut or pad the second dimension to this length."""
        padded = op("Pad", self, [0, length], fill, [1])
        return padded.slice(0, length)

    def count(self) -> "Value":
        """Return how many entries of each row of a bool matrix are true."""
        return op("ReduceSum", self.cast("int64"), [1], keepdims=0)

    def refusing(self, bad: "Value", problem: str) -> "Value":
        """Return this value, but end the session's run with `problem` if any entry is `bad`.

        ONNX has no assertion. An index out of range is an error though, which names its node.
        """
        offenders = op("ReduceSum", bad.cast("int64"), keepdims=0)
        zero = op("Gather", [0], offenders, name=problem)
        return self + op("CastLike", zero, self)


def op(operator: str, *operands: Any, **attributes: Any) -> Value:
    """The attributes may include the node's `name` and `domain`."""
    return Value(operator, operands, attributes)


def where(condition: Value, chosen: Any, otherwise: Any) -> Value:
    return op("Where", condition, chosen, otherwise)


def concat(values: Iterable[Any], axis: int = 1) -> Value:
    return op("Concat", *values, axis=axis)


def pick(table: Any, indices: Value) -> Value:
    return op("Gather", table, indices)


class Graph:
    """A graph holds what its `outputs` depend on, and the `inputs` even if they are not needed."""

    def __init__(self, outputs: Mapping[Port, Value], inputs: Iterable[Port] = ()) -> None:
        self.inputs, self.outputs = dict.fromkeys(inputs), list(outputs)
        self.weight_bytes = 0
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._functions: dict[str, onnx.FunctionProto] = {}
        self._by_value: dict[Value, str] = {}
        self._by_content: dict[object, str] = {}
        for port, value in outputs.items():
            self._nodes.append(helper.make_node("Identity", [self._name(value)], [port.name]))

    def model(self) -> onnx.ModelProto:
        inputs = [port.declaration() for port in self.inputs]
        outputs = [port.declaration() for port in self.outputs]
        graph = helper.make_graph(self._nodes, "feedline", inputs, outputs, self._constants)
        functions = list(self._functions.values())
        domains = sorted({"", *(node.domain for node in self._nodes)})
        opsets = [helper.make_opsetid(domain, _DOMAINS.get(domain, 1)) for domain in domains]
        return helper.make_model(
            graph, functions=functions, opset_imports=opsets, ir_version=IR_VERSION
        )

    def _name(self, operand: Any) -> str:
        if not isinstance(operand, Value):
            return self._constant(np.asarray(operand))
        if isinstance(operand.operator, Port):
            self.inputs[operand.operator] = None
            return operand.operator.name
        if operand not in self._by_value:
            self._by_value[operand] = self._node(operand)
        return self._by_value[operand]

    def _node(self, value: Value) -> str:
        operator, attributes = value.operator, value.attributes
        if isinstance(operator, onnx.FunctionProto):
            self._functions[operator.name] = operator
            attributes = {"domain": operator.domain}
            operator = operator.name
        node = helper.make_node(
            str(operator), list(map(self._name, value.operands)), [], **attributes
        )
        if (content := node.SerializeToString()) not in self._by_content:
            node.output.append(name := self._add(content))
            if node.name:  # No two nodes may have one name.
                node.name += f" ({name.strip()})"
            self._nodes.append(node)
        return self._by_content[content]

    def _constant(self, array: np.ndarray) -> str:
        content = array.dtype, array.shape, xxhash.xxh3_128_digest(array.tobytes())
        if content not in self._by_content:
            self._constants.append(tensor(array, self._add(content)))
            self.weight_bytes += array.nbytes
        return self._by_content[content]

    def _add(self, content: object) -> str:
        # The names of columns have no spaces around them, so these cannot clash with them.
        return self._by_content.setdefault(content, f"v{len(self._by_content)} ")


def tensor(values: Any, name: str | None = None) -> onnx.TensorProto:
    array = np.asarray(values)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)


def _type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype == "str" else dtype))
