"""What a worker learns about a model, as plain values that need no torch to read."""

from collections.abc import Mapping
from dataclasses import dataclass, field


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
    notices: tuple[str, ...] = ()
    """These things look wrong, but change no result."""
    doubts: Mapping[str, str] = field(default_factory=dict)
    """Each is most often a mistake, and stands under the name by which `model.allow` lists it."""
    links: Mapping[str, str] = field(default_factory=dict)
    """This is what `TrialConfig.links` must be for the model."""


@dataclass(frozen=True)
class ShuffledInputs:
    """One input, or in a wide table `count` neighbours that were shuffled together."""

    first: str
    last: str
    count: int
    fall: float
    """The score falls by this much when their values come from other rows."""


@dataclass(frozen=True)
class InputImportance:
    """The inputs that matter most for one label, the most important first."""

    metric: str
    score: float
    """The metric on the sampled rows, with nothing shuffled."""
    rows: int
    inputs: list[ShuffledInputs]
