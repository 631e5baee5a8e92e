"""What a probe learns about a healthy model, as plain values that need no torch to read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorSpec:
    """Describes a tensor that the model or its loss gets.

    >>> str(TensorSpec("sequence", (60, 4), "float32"))
    'sequence: float32 [B, 60, 4]'
    """

    name: str
    shape: tuple[int, ...]
    """The shape of one row, without the batch dimension."""
    dtype: str

    @property
    def batch_shape(self) -> str:
        return f"[{', '.join(['B', *map(str, self.shape)])}]"

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {self.batch_shape}"


@dataclass(frozen=True)
class Probe:
    inputs: tuple[TensorSpec, ...]
    """The arguments of `forward`."""
    labels: tuple[TensorSpec, ...]
    parameters: int
    """The number of values that training changes."""
    own_loss: bool
    """Whether the model's `loss` method replaces the default."""
    warnings: tuple[str, ...] = ()
    """These things look wrong but may be meant, so they do not stop a sweep."""
