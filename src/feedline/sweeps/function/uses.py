"""What the user's code says that it does to libraries, the environment and a loader's data."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dis import Instruction
from types import CodeType, FunctionType, ModuleType
from typing import Any

from feedline.common.bytecode import instructions, nested
from feedline.common.identity import PLAIN
from feedline.common.usercode import is_users
from feedline.data.loader.loader import Loader
from feedline.sweeps.function.frames import is_bar

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAMING = (*_LOADS, "STORE_ATTR", "IMPORT_FROM")
_ROOTS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_SETTER = re.compile(r"(set|use|enable|disable)(_|[A-Z]|$)")


class Uses:
    """Collects this from each piece of code that a trial's variables lead to."""

    def __init__(self) -> None:
        self.attributes: set[str] = set()
        """The names that it may look up on an object."""
        self.texts: set[str] = set()
        """Its constants, and the values of its variables, that may name something."""
        self.has_environment = False
        self.modules: dict[str, ModuleType] = {}
        self.library_values: dict[str, tuple[Any, str]] = {}
        """What it may change in installed libraries, each as a module or class and a name."""
        self.reaches_data = False
        """Whether it may take a loader's `dataset` for more than its length."""
        self.reads_a_count = False
        """Whether it may read the `n` of a progress bar."""

    def note(self, outermost: CodeType, known: Mapping[str, Any]) -> None:
        """`known` has the values of the code's variables, as far as they have any."""
        for code in nested(outermost):
            steps = instructions(code)
            texts = {each for each in code.co_consts if isinstance(each, str)}
            self.texts |= texts
            self.has_environment |= not {"environ", "getenv"}.isdisjoint(code.co_names)
            if not {"getattr", "setattr"}.isdisjoint(code.co_names):
                self.attributes |= texts
                self.reaches_data |= "dataset" in texts
            for index, step in enumerate(steps):
                if step.opname == "IMPORT_NAME" and step.argval in sys.modules:
                    self.modules[step.argval] = sys.modules[step.argval]
                elif step.opname in _NAMING and not _is_harmless(steps, index):
                    self.attributes.add(step.argval)
                    if step.argval == "dataset" and step.opname in _LOADS:
                        self.reaches_data |= _may_be(_is_loader, steps[index - 1], known)
                    elif step.argval == "n" and step.opname in _LOADS:
                        self.reads_a_count |= _may_be(is_bar, steps[index - 1], known)
                elif (name := _variable(step)) is not None:
                    root = known.get(name)
                    root = self.modules.get(name) if root is None else root
                    if isinstance(root, str):
                        self.texts.add(root)
                    for owner, key in _changed_in_library(root, steps, index + 1):
                        self.library_values[f"{owner.__name__}.{key}"] = owner, key


def _variable(step: Instruction) -> str | None:
    """Return the name of the variable that an instruction leaves on top of the stack."""
    if not step.opname.startswith(_ROOTS):
        return None
    return str(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)


def _may_be(is_kind: Callable[[type], bool], step: Instruction, known: Mapping[str, Any]) -> bool:
    """Whether an instruction may have loaded such an object. A variable `args` holds none."""
    value = known.get(name := _variable(step) or "")
    return name != "self" and (value is None or is_kind(type(value)))


def _is_loader(kind: type) -> bool:
    return issubclass(kind, Loader)


def _changed_in_library(
    value: Any, steps: Sequence[Instruction], index: int
) -> Iterator[tuple[Any, str]]:
    """Follow a dotted name such as `lib.config.level`, and yield what that use may change."""
    while isinstance(value, ModuleType | type) and value is not sys:
        is_updated = steps[index].opname == "COPY"  # As in `lib.count += 1`.
        step, owner = steps[index + is_updated], value
        if step.opname not in (*_LOADS, "STORE_ATTR"):
            return
        value, index = vars(owner).get(step.argval), index + is_updated + 1
        is_changed = is_updated or step.opname == "STORE_ATTR" or type(value) in (dict, list, set)
        if is_changed and not is_users(owner):
            yield owner, step.argval
    if isinstance(value, FunctionType) and _SETTER.match(value.__name__) and not is_users(value):
        module = sys.modules.get(value.__module__)
        for step in instructions(value.__code__) if module else ():
            if step.opname == "STORE_GLOBAL" and isinstance(vars(module).get(step.argval), PLAIN):
                yield module, step.argval


def _is_harmless(steps: Sequence[Instruction], index: int) -> bool:
    """Whether an attribute is loaded only for `len(loader.dataset)` or `sampler.set_epoch(n)`."""
    if steps[index].argval == "sampler" and steps[index + 1].argval == "set_epoch":
        return True
    if not steps[index + 1].opname.startswith(("PRECALL", "CALL")):
        return False
    while steps[index].opname == "LOAD_ATTR":
        index -= 1
    return (steps[index - 1].opname, steps[index - 1].argval) == ("LOAD_GLOBAL", "len")
