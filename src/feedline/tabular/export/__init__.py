"""This package turns a run into one ONNX file: raw columns in, and predictions out."""

import os
from importlib.util import find_spec

from feedline.errors import ArgumentError

if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
    raise ArgumentError("Exporting needs an extra: pip install 'feedline[onnx]'.")

# onnxruntime reports to its makers from the moment that it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
