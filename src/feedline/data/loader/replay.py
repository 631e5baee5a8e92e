"""Checking that an epoch which is read again, up to a saved position, has the same rows."""

from collections.abc import Sequence
from typing import Any

from feedline.data.loader.digests import column_digests
from feedline.errors import StateMismatch

_EPOCHS = 4  # An endless pass reads ahead into later epochs.


def marks_of(rows: Sequence[Any]) -> list[str]:
    """Return the number of rows, and a digest of each field that tells them apart."""
    return [str(len(rows)), *column_digests(rows)]


class ReplayCheck:
    """The marks of the first rows of recent epochs, and those that a loaded state expects.

    One equal field is enough, since the others may be augmented.
    """

    def __init__(self) -> None:
        self._seen: dict[int, list[str]] = {}
        self._expected: dict[int, list[str]] = {}

    def marks(self, epoch: int) -> list[str] | None:
        return self._seen.get(epoch)

    def expect(self, epoch: int, marks: list[str] | None) -> None:
        self._expected = {epoch: marks} if marks else {}
        self._seen = dict(self._expected)

    def expect_again(self, epoch: int) -> None:
        """Expect an epoch to begin as it did when this loader last read it."""
        self._expected = {epoch: self._seen[epoch]} if epoch in self._seen else {}

    def note(self, epoch: int, marks: list[str], *, resumes: bool, kind: str) -> None:
        """Take the marks of an epoch, and raise if they are not those of the saved state."""
        count, *digests = marks
        saved = self._expected.get(epoch) if resumes else None
        if saved and saved[0] == count and digests and set(digests).isdisjoint(saved[1:]):
            raise StateMismatch(
                f"The {kind} begins epoch {epoch} with other rows than it did before, "
                "so resuming in the middle of that epoch would lose some rows and repeat others. "
                "If it shuffles with a generator or a pass counter of its own, draw from the "
                "global generators instead, or seed it in a set_epoch(epoch) method. To continue "
                f"without the rest of this epoch, call loader.set_epoch({epoch + 1})."
            )
        self._expected = {}
        self._seen.pop(epoch, None)
        if digests:
            self._seen[epoch] = marks
        if len(self._seen) > _EPOCHS:
            del self._seen[next(iter(self._seen))]
