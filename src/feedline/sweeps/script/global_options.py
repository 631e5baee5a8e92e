"""The options of torch, NumPy and Python that hold for a whole process, such as the default dtype.

Workers do not run the user's script, so they are given the options that it has set.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

Options = Mapping[str, Any]
_Accessors = tuple[Callable[[], Any], Callable[[Any], object]]

# The functions of torch that get and set an option.
_FUNCTIONS = {
    "get_default_dtype": "set_default_dtype",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "is_anomaly_enabled": "set_anomaly_enabled",
    "multiprocessing.get_sharing_strategy": "multiprocessing.set_sharing_strategy",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    **{
        f"backends.cuda.{kernel}_sdp_enabled": f"backends.cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
# Setting a precision also sets those below it, so the general ones come first.
_BACKEND_ATTRIBUTES = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32"),
    *("mkldnn.enabled", "mkldnn.deterministic", "cuda.matmul.allow_fp16_accumulation"),
    *(f"cuda.matmul.allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
    "fp32_precision",
    *(f"{part}.fp32_precision" for part in ("cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn")),
    *(f"mkldnn{part}.fp32_precision" for part in ("", ".matmul", ".conv", ".rnn")),
)


def read_options() -> Options:
    """Return this process's options. If it has not imported torch, it has set none of torch's."""
    options = {}
    for name, (get, _) in _accessors(sys.modules.get("torch")).items():
        # torch refuses to read a precision in the old way once it was set in the new one.
        with suppress(AttributeError, RuntimeError):
            options[name] = get()
    return options


def set_options(options: Options) -> None:
    for name, (get, put) in _accessors(sys.modules.get("torch")).items():
        try:
            if name not in options or get() == options[name]:
                continue
        except RuntimeError:
            pass
        put(options[name])


def parts_of_identity(options: Options) -> dict[str, str]:
    """Return what a resume must not change. The other options affect only speed and rounding."""
    dtype = str(options.get("get_default_dtype", "torch.float32"))
    return {} if dtype == "torch.float32" else {"torch's default dtype": dtype}


@cache
def _accessors(torch: Any) -> dict[str, _Accessors]:
    accessors: dict[str, _Accessors] = {
        "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
        "numpy errors": (np.geterr, lambda handling: np.seterr(**handling)),
    }
    if torch is None:
        return accessors
    for getter, setter in _FUNCTIONS.items():
        accessors[getter] = attrgetter(getter, setter)(torch)
    for path in _BACKEND_ATTRIBUTES:
        *owners, name = f"backends.{path}".split(".")
        with suppress(AttributeError):  # This version of torch lacks it.
            owner = attrgetter(".".join(owners))(torch)
            accessors[path] = partial(getattr, owner, name), partial(setattr, owner, name)
    return accessors | {
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        # Without an index, "cuda" is each worker's own GPU.
        "default device": (
            lambda: torch.empty(0).device.type,
            lambda kind: torch.set_default_device(None if kind == "cpu" else kind),
        ),
        # torch has no getter for this one, which changes all arithmetic of the thread.
        "flush denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    }
