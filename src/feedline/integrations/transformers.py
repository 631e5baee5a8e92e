"""Feeding the Hugging Face `Trainer` from an `fl.Loader`, and sweeping it."""

import inspect
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import IterableDatasetShard
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint, has_length

from feedline.data.loader import Loader, all_gather
from feedline.data.loader.nested import map_leaves
from feedline.errors import ArgumentError, StateMismatch
from feedline.integrations.transformers_overrides import overridden
from feedline.integrations.transformers_packing import PackCollator, PackedInputs
from feedline.integrations.transformers_sweep import ReportCallback

__all__ = ["LoaderMixin", "ReportCallback"]

_UNSUPPORTED = ("auto_find_batch_size", "batch_eval_metrics", "eval_use_gather_object")


class FeedlinePosition(TrainerCallback, ExportableState):
    """Keeps the loader's state in `trainer_state.json`, under the name of this class."""

    def __init__(self, loader: dict[str, Any] | None = None, accumulation: int = 1) -> None:
        self.loader, self.accumulation = loader, accumulation

    def state(self) -> dict[str, Any]:
        return {"args": dict(vars(self)), "attributes": {}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The Trainer saves only the callbacks that the checkpoint it resumed from has too.
        state.stateful_callbacks.setdefault(type(self).__name__, self.state())

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.loader = parts["train_dataloader"].state_dict()
        self.accumulation = args.gradient_accumulation_steps

    @classmethod
    def read(cls, checkpoint: str | Path | None) -> "FeedlinePosition":
        if not checkpoint or not (path := Path(checkpoint, TRAINER_STATE_NAME)).exists():
            return cls()
        saved = TrainerState.load_from_json(str(path)).stateful_callbacks.get(cls.__name__)
        return cls(**saved["args"]) if saved else cls()


class LoaderMixin(Trainer):
    """Makes a `Trainer` take the same steps, and evaluate the same rows, on any number of ranks.

    Put it first among the bases: `class MyTrainer(LoaderMixin, Trainer)`. A dataset is read by an
    `fl.Loader` that follows the `TrainingArguments`. An `fl.Loader` may be given in its place.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in _UNSUPPORTED:
            if getattr(self.args, name):
                raise ArgumentError(f"LoaderMixin does not support {name}=True. Leave it out.")
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ArgumentError(
                "LoaderMixin gives each rank rows of its own, which tensor, context and sequence "
                "parallelism do not allow. Use the plain Trainer for those."
            )
        self.add_callback(FeedlinePosition())
        self.loss_is_scaled_for_ga = True  # Each batch's weight does that.
        self.__resumed = FeedlinePosition()
        self.__micro_batches: deque[tuple[Tensor | None, Tensor]] = deque()
        self.__unpack = PackedInputs()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        self.__resumed = FeedlinePosition.read(checkpoint)
        self.__unprepare_model()
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def __unprepare_model(self) -> None:
        """Undo an earlier evaluation's preparation, after which Accelerate would leave out DDP."""
        model: Any = self.model
        wrapped: Any = self.model_wrapped
        if self.args.world_size == 1 or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return
        has_ddp = any(isinstance(module, DistributedDataParallel) for module in wrapped.modules())
        if getattr(model, "_is_accelerate_prepared", False) and not has_ddp:
            self.model_wrapped = self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
            model._is_accelerate_prepared = False  # Accelerate has no public way.

    def get_train_dataloader(self) -> Any:
        args = self.args
        if isinstance(self.train_dataset, Loader):
            return self.train_dataset
        if isinstance(plain := super().get_train_dataloader(), Loader):
            return plain
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ArgumentError(
                "LoaderMixin does not support "
                f"train_sampling_strategy={args.train_sampling_strategy!r}. Give an fl.Loader with "
                "order=fl.Bucketed(...) as the train_dataset."
            )
        is_stream = isinstance(self.train_dataset, IterableDataset)
        return self.__loader(
            plain,
            global_batch_size=self.__global_batch_size(),
            shuffle=args.train_sampling_strategy == "random" and not is_stream,
            drop_last=args.dataloader_drop_last,
            # The Trainer takes data without a length for one epoch of `max_steps`.
            repeat=not has_length(self.train_dataset),
            persistent_workers=args.dataloader_persistent_workers,
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        own: Any = self.eval_dataset
        data = own if eval_dataset is None else eval_dataset
        data = own[data] if isinstance(data, str) else data
        return self.__evaluation_loader(data, super().get_eval_dataloader)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self.__evaluation_loader(test_dataset, super().get_test_dataloader)

    def __evaluation_loader(self, data: Any, build_plain: Callable[[Any], Any]) -> Loader:
        if isinstance(data, Loader):
            return data
        # The Trainer would keep the first DataLoader for its workers, whatever data comes later.
        with overridden(self.args, dataloader_persistent_workers=False):
            plain = build_plain(data)
        if isinstance(plain, Loader):
            return plain
        return self.__loader(plain, batch_size=self.args.eval_batch_size)

    def __loader(self, plain: Any, **options: Any) -> Loader:
        """Build a loader from the Trainer's DataLoader, which has the model's columns alone."""
        args, dataset = self.args, plain.dataset
        return Loader(
            dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset,
            collate_fn=PackCollator(plain.collate_fn),
            seed=args.seed if args.data_seed is None else args.data_seed,
            device=args.device,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            **options,
        )

    def __global_batch_size(self) -> int:
        """Return the arguments' global batch size, or the one that keeps a checkpoint's steps."""
        args, resumed = self.args, self.__resumed
        asked: int = args.train_batch_size * args.world_size
        if resumed.loader is None or args.ignore_data_skip:
            return asked
        rows = (resumed.loader["global_batch_size"] or 0) * resumed.accumulation
        kept, rest = map(int, divmod(rows, args.gradient_accumulation_steps))
        if rest or kept in (0, asked):
            return asked
        warnings.warn(
            f"The checkpoint has {rows} rows in an optimizer step, and the run keeps that: a batch "
            f"has {kept} rows over all ranks, not the {asked} of per_device_train_batch_size.",
            stacklevel=2,
        )
        return kept

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        resumed = self.__resumed
        if resumed.loader is not None and not args.ignore_data_skip:
            _restore(dataloader, resumed, args.gradient_accumulation_steps)
        return super().set_initial_training_values(args, dataloader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self.__resumed.loader is None:
            raise StateMismatch(
                "The checkpoint was saved in the middle of an epoch without LoaderMixin, so it has "
                "no position of the loader. Set ignore_data_skip=True to start that epoch again."
            )
        return dataloader

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader.dataset, Mapping):  # Columns of arrays.
            return len(next(iter(dataloader.dataset.values())))
        return int(super().num_examples(dataloader))

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | None]:
        """Read an optimizer step's batches, and weight each by its share of the step's items."""
        loader: Any = self.callback_handler.train_dataloader
        batches, counts, items = [], [], []
        for batch in islice(epoch_iterator, num_batches):
            if not loader.current.sync:
                raise ArgumentError(
                    "The loader has both batch_size and global_batch_size, but the Trainer does "
                    "the accumulating. Give it one of the two, and set gradient_accumulation_steps."
                )
            batch = self.__unpack(self, self.model_wrapped, batch)
            count, own = self.__count(batch, len(loader.current.rows))
            batches.append(self.__with_mask(batch))
            counts.append(count)
            items.append(own)
        if not batches:
            return [], None
        total = self.accelerator.reduce(torch.stack(items).sum(), "sum").clamp(min=1)
        weights = [own * self.accelerator.num_processes / total for own in items]
        self.__micro_batches = deque(zip(counts, weights, strict=True))
        return batches, None if counts[0] is None else total

    def __with_mask(self, batch: Any) -> Any:
        """Turn the lengths of a ragged input into the model's `attention_mask`."""
        name = getattr(self.model, "main_input_name", "input_ids")
        if not (isinstance(batch, dict) and {name, f"{name}_lengths"} <= batch.keys()):
            return batch
        model: Any = self.model
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if "attention_mask" not in batch and (takes_any or "attention_mask" in parameters):
            lengths = batch[f"{name}_lengths"]
            places = torch.arange(batch[name].shape[1], device=lengths.device)
            batch = batch | {"attention_mask": (places < lengths[:, None]).long()}
        if takes_any or type(self).compute_loss is not Trainer.compute_loss:
            return batch
        unwanted = {f"{column}_lengths" for column in batch} - parameters.keys()
        return {key: value for key, value in batch.items() if key not in unwanted}

    def __count(self, batch: Any, rows: int) -> tuple[Tensor | None, Tensor]:
        """Return the model's `num_items_in_batch`, and the tokens or else rows of the loss's mean.

        The model is told of this batch's items alone. Its loss is then a plain mean, whether it
        divides by that count or ignores it.
        """
        device = self.args.device
        with self.__counting_locally():
            _, count = super().get_batch_samples(iter([batch]), 1, device)
        if count is None:
            return None, torch.tensor(float(rows), device=device)
        count = torch.as_tensor(count, device=device)
        return count.clamp(min=1), count.sum().float() * bool(rows)

    def __counting_locally(self) -> AbstractContextManager[Any]:
        return overridden(self.args, average_tokens_across_devices=False)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        (count, weight), compute_loss = self.__micro_batches.popleft(), self.compute_loss

        def weighted(*args: Any, **kwargs: Any) -> Any:
            loss = compute_loss(*args, **kwargs)
            return (loss[0] * weight, *loss[1:]) if isinstance(loss, tuple) else loss * weight

        # A subclass may replace `compute_loss` outright, so an override here would not be called.
        with overridden(self, compute_loss=weighted), self.__counting_locally():
            return super().training_step(model, inputs, count)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # For the steps since its last log, the Trainer would put this rank's loss in `train_loss`.
        self._tr_loss = self.accelerator.reduce(self._tr_loss, "mean")
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        evaluation = _Gathering(dataloader, self.accelerator)
        self.gather_function = partial(map_leaves, change=evaluation.gather)
        prediction_step = self.prediction_step

        def counted(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            inputs = self.__unpack(self, model, inputs)
            _, items = self.__count(inputs, len(dataloader.current.rows))
            outputs = prediction_step(model, self.__with_mask(inputs), *args, **kwargs)
            evaluation.add(outputs[0], items)
            return outputs

        with overridden(self, prediction_step=counted), self.__counting_locally():
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        rows, loss = evaluation.totals()
        if output.metrics is not None and loss is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        return output._replace(num_samples=rows)


class _Gathering:
    """Joins the ranks' unequal shares of each batch, and leaves their fillers out."""

    def __init__(self, loader: Loader, accelerator: Any) -> None:
        self._loader, self._accelerator = loader, accelerator
        self._rows, self._items, self._loss = 0, 0.0, 0.0

    def add(self, loss: Tensor | None, items: Tensor) -> None:
        self._rows += len(self._loader.current.rows)
        if loss is not None and (count := float(items)):
            self._items += count
            self._loss += float(loss) * count

    def totals(self) -> tuple[int, float | None]:
        """Return the number of rows on all ranks, and their loss if they have one."""
        totals = all_gather((self._rows, self._items, self._loss))
        rows, items, loss = map(sum, zip(*totals, strict=True))
        return rows, loss / items if items else None

    def gather(self, own: Any) -> Any:
        if not isinstance(own, Tensor):
            return own
        accelerator, rows = self._accelerator, len(self._loader.current.rows)
        if own.ndim < 2:  # The Trainer repeats a loss by its own idea of the batch size.
            own = own.flatten()[torch.arange(rows) % own.numel()]
        elif not rows:
            own = own[:0]
        sizes = accelerator.gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = accelerator.gather(accelerator.pad_across_processes(own.contiguous()))
        parts = zip(padded.chunk(len(sizes)), sizes, strict=True)
        return torch.cat([part[:size] for part, size in parts])


def _restore(loader: Loader, saved: FeedlinePosition, accumulation: int) -> None:
    """Load the position, if the Trainer's own count of steps and epochs will agree with it."""
    assert saved.loader is not None
    size, saved_size = loader.state_dict()["global_batch_size"], saved.loader["global_batch_size"]
    if (size or 1) * accumulation != (saved_size or 1) * saved.accumulation:
        raise StateMismatch(
            f"The checkpoint has gradient_accumulation_steps={saved.accumulation} and a global "
            f"batch size of {saved_size}, but this run has {accumulation} and {size}. The Trainer "
            "counts its place in optimizer steps, so keep the product of the two."
        )
    with warnings.catch_warnings():  # An optimizer step has the same rows as before.
        warnings.filterwarnings("ignore", "The state was saved at a global batch size")
        loader.load_state_dict(saved.loader)
    if not has_length(loader):
        loader.set_epoch(0)  # As the Trainer will, which only an endless loader can ignore.
        if loader.epoch != saved.loader["epoch"]:
            raise StateMismatch(
                f"The checkpoint is in epoch {saved.loader['epoch']} of a loader without a length, "
                "where the Trainer cannot resume. Build the loader with repeat=True."
            )
