"""The user's choice of an engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineOptions:
    name: str | None = None
    jobs: int | None = None
    address: str | None = None

    @property
    def engine(self) -> str:
        return self.name or ("ray" if self.address else "local")
