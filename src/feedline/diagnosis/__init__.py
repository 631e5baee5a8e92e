"""Why a model fails, or trains without learning what was meant, in a few exact lines.

`tracer` records what a model does. `layers`, `operations` and `operands` know why a call failed,
and `losses`, `finiteness` and `gradients` know the mistakes that raise nothing. `report` words
the result.
"""

from feedline.diagnosis.context import explain

__all__ = ["explain"]
