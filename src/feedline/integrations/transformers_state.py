"""What a Hugging Face `Trainer` holds between two steps, beside its model and its optimizer.

The Trainer's own checkpoints are not exact. They lack the running loss, the callbacks' counters,
and the random numbers of the batch that its DataLoader has read ahead.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from feedline.common.generators import generator_states, restore_generators
from feedline.common.identity import identify
from feedline.common.usercode import is_users
from feedline.data.loader import Loader, all_gather
from feedline.errors import StateMismatch
from feedline.integrations.batch_rows import rows_in
from feedline.sweeps.function.tracking import CountsRows, PerRank

_CPU = torch.device("cpu")


class EpochPosition:
    """The optimizer step whose batches were fetched last, and how to fetch the same ones again.

    An `fl.Loader` is put back there. A DataLoader is read again from the start of the epoch, with
    the generators as they were at that start and at the last two steps, since it reads ahead.
    """

    def __init__(self, trainer: Any) -> None:
        data = trainer.callback_handler.train_dataloader
        self._loader = data if isinstance(data, Loader) else None
        self._accumulation = trainer.args.gradient_accumulation_steps
        self.epoch, self.step = 0, -1
        self.is_catching_up = False
        """Whether the position was restored, and the Trainer has not come to it yet."""
        self._generators: dict[int, Any] = {}
        self._loader_state: dict[str, Any] | None = None
        self._batches: list[Any] | None = None

    def begin(self, epoch: int) -> None:
        self.epoch, self.step, self._generators = epoch, -1, {0: generator_states(_CPU)}

    def advance(self, fetch: Callable[[], Any]) -> Any:
        self.step += 1
        if self._loader is not None:
            self._loader_state = self._loader.state_dict()
        elif self.step:
            self._generators = {n: self._generators[n] for n in (0, self.step - 1)}
            self._generators[self.step] = generator_states(_CPU)
        self._batches, _ = fetched = fetch()
        return fetched

    def rewind(self) -> None:
        """Prepare the data for the epoch in which the position is."""
        restore_generators(self._generators[0], _CPU)
        if self._loader is not None and self._loader_state is not None:
            self._loader.load_state_dict(self._loader_state)

    def catch_up(self, fetch: Callable[[int], Any], count: int) -> Any:
        """Return the `count` batches of the position's step."""
        for step in range(0 if self._loader is None else self.step, self.step + 1):
            if step and step in self._generators:
                restore_generators(self._generators[step], _CPU)
            self._batches, _ = fetched = fetch(count if step == self.step else self._accumulation)
        return fetched

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "step": self.step,
            "generators": self._generators,
            "loader": self._loader_state,
            "batches": self._digest(),
        }

    def _digest(self) -> str:
        return identify(batches=self._batches).digest_with([])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_catching_up = self._batches is None
        if not (self.is_catching_up or all(all_gather(self._digest() == state["batches"]))):
            raise StateMismatch(
                "the training data gave other batches at that step. Draw its random numbers from "
                "the global generators, without persistent workers"
            )
        self.epoch, self.step = state["epoch"], state["step"]
        self._generators, self._loader_state = state["generators"], state["loader"]


class TrainerProgress(PerRank, CountsRows):
    """The Trainer's position, its `state`, and the counters of the Trainer and of its callbacks."""

    def __init__(self, trainer: Any, position: EpochPosition) -> None:
        self._trainer, self._position = trainer, position
        self.logged: dict[str, Any] = {}
        """What the Trainer has logged since the last report."""

    def counting(self, batches: Iterator[Any], first: int) -> Iterator[Any]:
        """Count the rows of an epoch's batches, from number `first` on."""
        args, loader = self._trainer.args, self._trainer.callback_handler.train_dataloader
        for number, batch in enumerate(batches, first):
            self.rows += rows_in(batch, loader, args.train_batch_size, number, args.world_size)
            self.in_pass = not has_length(loader) or number + 1 < len(loader)
            yield batch

    def _callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [c for c in callbacks if isinstance(c, ExportableState) or is_users(type(c))]

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        own = {name: value for name, value in vars(trainer).items() if _is_number(value)}
        return {
            "position": self._position.state_dict(),
            "logged": self.logged,
            "rows": (self.rows, self.in_pass),
            "state": asdict(trainer.state),
            "counters": own,
            "callbacks": [_counters(callback, trainer.model) for callback in self._callbacks()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, best = self._trainer, state["state"]["best_model_checkpoint"]
        if trainer.args.load_best_model_at_end and best and not Path(best).is_dir():
            raise StateMismatch(f"load_best_model_at_end needs {best}, which is gone")
        self._position.load_state_dict(state["position"])
        if self._position.is_catching_up:  # Until then the callbacks see a Trainer that begins.
            return
        self.logged, (self.rows, self.in_pass) = state["logged"], state["rows"]
        vars(trainer.state).update(state["state"])
        _restore(trainer, state["counters"])
        for callback, counters in zip(self._callbacks(), state["callbacks"], strict=True):
            _restore(callback, counters)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or type(value) is Tensor


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str) or _is_number(value)


def _counters(callback: Any, model: nn.Module) -> dict[str, Any]:
    """Return a callback's plain values, and the state of its own modules, such as an average."""
    return {
        name: value if _is_plain(value) else value.state_dict()
        for name, value in vars(callback).items()
        if (_is_plain(value) and not isinstance(value, str))
        or (isinstance(value, nn.Module) and value is not model)
    }


def _restore(owner: Any, saved: dict[str, Any]) -> None:
    """Containers are filled in place, since the function may hold them too."""
    for name, value in saved.items():
        now = vars(owner).get(name)
        if isinstance(now, nn.Module):
            now.load_state_dict(value)
        elif isinstance(now, list) and isinstance(value, list):
            now[:] = value
        elif isinstance(now, dict) and isinstance(value, dict):
            now.clear()
            now.update(value)
        else:
            moves = isinstance(now, Tensor) and isinstance(value, Tensor)
            setattr(owner, name, value.to(now.device) if moves else value)
