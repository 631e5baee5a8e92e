"""All that a trial does with a model, once, on a few rows and under watch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_module_registration_hook

from feedline.encoding.schema import Fold
from feedline.errors import ExperimentError, FeedlineError, ModelError
from feedline.loading.distributed import DistributedContext
from feedline.loading.generators import borrowed_generators, seed_generators
from feedline.table import Table
from feedline.training.batches import Batch, TrainingBatches
from feedline.training.config import TrialConfig
from feedline.training.diagnosis import outputs
from feedline.training.diagnosis.context import uncompiled
from feedline.training.diagnosis.faults import (
    Call,
    Fault,
    SilentMistake,
    count,
    dtype,
    listing,
    sketch,
)
from feedline.training.diagnosis.finiteness import state_of
from feedline.training.diagnosis.lines import Line, at, current_line, line_of
from feedline.training.diagnosis.report import Report, quote, report
from feedline.training.diagnosis.sample import sample, unlike_any_size
from feedline.training.diagnosis.watch import Watch
from feedline.training.findings import Feed, Probe
from feedline.training.model import outputs_by_label
from feedline.training.network import Network
from feedline.training.optimizers import Optimizer, build_optimizer
from feedline.usercode import Code

_MORE_CHANCES = 16
_MOST_ROWS = 256


class Rehearsal:
    """`run` raises whatever goes wrong, and `report` then explains it."""

    _network: Network
    _watch: Watch

    def __init__(
        self, config: TrialConfig, fold: Fold, code: Code, device: torch.device, workers: int = 1
    ) -> None:
        self._config, self._fold, self._code = config, fold, code
        self._dist, self._workers = DistributedContext(device), workers
        self._built: dict[int, Line | None] = {}
        self._batch: Batch | None = None
        """The one that the model got last."""

    def run(self) -> Probe:
        with borrowed_generators(self._dist.device), uncompiled(), torch.enable_grad():
            seed_generators(0, self._dist.device)
            self._build()
            rows = unlike_any_size(self._network.model, self._network.wiring.schema)
            with self._watch.running():
                batch = self._training_batch(rows)
                inputs, labels = _feeds(batch.arguments), _feeds(batch.labels)
                loss, warnings = self._loss(batch)
                # Only now do lazy layers have their parameters.
                parameters: list[Tensor] = [
                    p for p in self._network.model.parameters() if p.requires_grad
                ]
                optimizer = build_optimizer(self._config, parameters)
                self._backward(loss)
                warnings += self._check_gradients(batch)
                self._check_batch_size()
                warnings += self._evaluate(rows)
            self._step(optimizer, parameters, loss.detach())
        own_loss = self._network.objective.custom is not None
        return Probe(inputs, labels, sum(p.numel() for p in parameters), own_loss, tuple(warnings))

    def report(self, error: Exception) -> Report:
        if isinstance(error, FeedlineError) and not isinstance(error, SilentMistake):
            return Report(Fault(str(error)), line_of(error))
        if not hasattr(self, "_watch"):
            return report(error, subject="Building the model")
        found = report(error, self._watch)
        if self._batch is None:
            return found
        given = listing(f"{name} {sketch(x)}" for name, x in self._batch.arguments.items())
        mode = "" if self._network.model.training else "in evaluation, "
        fix = " ".join([found.fault.fix, *self._hints(found, self._batch)]).strip()
        if self._batch.rows == 1 and any(step.what.endswith("squeeze") for step in found.steps):
            fix = "It fails on one row only, where squeeze() drops the rows too. Give it a dim."
        return replace(found, given=f"{mode}from {given}", fault=replace(found.fault, fix=fix))

    def _hints(self, found: Report, batch: Batch) -> list[str]:
        """What the model contract adds to a fix."""
        call, wiring = found.culprit or Call(None, (), {}), self._network.wiring
        given = [name for name, x in batch.arguments.items() if any(x is y for y in call.tensors)]
        is_about_shapes = found.fault.fix or call.name or "to unpack" in found.fault.problem
        hints = []
        if found.fault.fix.startswith("Build it") and (line := self._built.get(id(call.target))):
            hints.append(f"It is built{at(line)}.")
        if given and not wiring.by_name and isinstance(call.target, nn.Linear):
            hints.append("A constructor that names in_features is given that number.")
        elif given and not wiring.by_name and is_about_shapes:
            hints.append(
                f"{given[0]} holds all inputs as one matrix. To get each column in its own shape, "
                f"name forward's arguments after them: {listing(wiring.schema.inputs)}."
            )
        elif given and "num_embeddings" in found.fault.fix:
            hints.append(f"A constructor that names schema finds it as schema[{given[0]!r}].size.")
        return hints

    def _build(self) -> None:
        def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            self._built.setdefault(id(child), current_line())

        with register_module_module_registration_hook(note):
            self._network = Network(self._config, self._fold.schema, self._code, self._dist)
        # This refuses the settings that the data rules out.
        self._batches(self._config, self._fold.train)
        self._watch = Watch(self._network.model.train())

    def _batches(self, config: TrialConfig, table: Table) -> TrainingBatches:
        network = self._network
        return TrainingBatches(
            config, table, network.schema, network.wiring, network.augmentation, self._dist
        )

    def _training_batch(self, rows: int) -> Batch:
        plain = replace(
            self._config, batch_size=rows, balance=False, blocks=None, shuffle_labels=False
        )
        table = sample(self._fold.train, self._fold.schema, rows)
        batch = next(self._batches(plain, table).epoch(0))
        if self._network.wiring.by_name:
            for name, column in self._fold.schema.inputs.items():
                if column.form == "category" and name in batch.arguments:
                    # An embedding that is too small must fail now, not at the first rare class.
                    batch.arguments[name][0] = column.size - 1
        return batch

    def _forward(self, batch: Batch) -> Any:
        self._batch = batch
        for name in batch.labels:
            self._watch.mark_label(name, batch.labels[name])
            self._watch.mark_label(name, batch.present[name])
        return self._network.forward(batch)

    def _by_label(self, output: Any, rows: int) -> dict[str, Tensor]:
        try:
            return outputs_by_label(output, self._fold.schema.labels, rows)
        except ModelError as error:
            problem, _, fix = str(error).partition(". ")
            raise SilentMistake(Fault(f"{problem}.", fix), self._watch.line) from None

    def _loss(self, batch: Batch) -> tuple[Tensor, list[str]]:
        output, objective = self._forward(batch), self._network.objective
        warnings = []
        if objective.custom is not None:
            outputs.require_loss_signature(objective.custom)
        else:
            for name, values in self._by_label(output, batch.rows).items():
                if fault := outputs.squashing_fault(values, objective.losses[name]):
                    raise SilentMistake(fault, self._watch.line)
                warnings += outputs.range_warnings(values, objective.labels[name])
        terms = objective.terms(output, batch)
        for label, term in terms.items():
            whose = (
                f"of the label {label!r}" if label else f"for {listing(map(repr, batch.labels))}"
            )
            if fault := self._watch.finiteness.fault(term, f"The loss {whose}"):
                raise SilentMistake(fault)
        return objective.total(terms), warnings

    def _backward(self, loss: Tensor) -> None:
        if loss.requires_grad:
            torch.autograd.backward(loss)
        self._watch.gradients.note_backward()

    def _check_gradients(self, batch: Batch) -> list[str]:
        objective, gradients = self._network.objective, self._watch.gradients
        named = self._network.model.named_parameters()
        if spoiled := [name for name, p in named if p.grad is not None and state_of(p.grad)]:
            raise ModelError(
                f"The loss is finite, but the gradient of {listing(spoiled)} is not. Look for "
                "sqrt, pow, std or norm at 0 and add a small constant inside it, or for a "
                "torch.where that hides a NaN."
            )
        # A model may use a parameter only for some rows, or at random, as with stochastic depth.
        for chance in range(_MORE_CHANCES):
            if not gradients.idle():
                break
            rows = batch.rows if chance else min(self._config.batch_size, _MOST_ROWS)
            again = self._training_batch(rows) if rows > batch.rows else batch
            with torch._C.DisableTorchFunction():  # These operations have been watched already.
                self._backward(objective.total(objective.terms(self._forward(again), again)))
        if not (fault := gradients.fault()):
            return []
        # DDP refuses any parameter without a gradient.
        if self._workers == 1 and gradients.may_be_harmless():
            return [str(fault)]
        owners = (name.rpartition(".")[0] for name in gradients.idle())
        owner = self._network.model.get_submodule(next(owners, ""))
        raise SilentMistake(fault, self._built.get(id(owner)))

    def _check_batch_size(self) -> None:
        size, workers = self._config.batch_size, self._workers
        if size >= 2 * workers:
            return
        batch = self._training_batch(2)
        arguments = {name: values[:1] for name, values in batch.arguments.items()}
        try:
            self._forward(batch._replace(rows=1, arguments=arguments))
        except ValueError as error:
            found = report(error, self._watch)
            if not found.culprit or not isinstance(found.culprit.target, _BatchNorm):
                raise
            shared = f" over {count(workers, 'worker')}" if workers > 1 else ""
            raise ExperimentError(
                f"train.batch_size is {size}{shared}, which is too small. {found.headline} "
                f"Use a batch_size of at least {2 * workers}, or LayerNorm."
            ) from error

    @torch.no_grad()
    def _evaluate(self, rows: int) -> list[str]:
        network, table = self._network, sample(self._fold.train, self._fold.schema, rows)
        network.model.eval()

        def predict(part: Table) -> dict[str, Tensor]:
            batch = next(iter(network.batches(part)))
            output = self._forward(batch)
            by_label = self._by_label(output, batch.rows)
            for name, values in by_label.items():
                subject = f"The output for the label {name!r}"
                if fault := self._watch.finiteness.fault(values, subject):
                    raise SilentMistake(fault)
            if batch.rows > 1:
                network.objective.terms(output, batch)
            return by_label

        together = predict(table)
        last = table.select([len(next(iter(together.values()))) - 1])
        alone = predict(last)
        warnings = outputs.probability_warnings(together, network.objective)
        if self._config.precision == "float32":
            warnings += outputs.mixing_warnings(together, alone, lambda: predict(last))
        return warnings

    def _step(self, optimizer: Optimizer, parameters: list[Tensor], loss: Tensor) -> None:
        name, lr = self._config.optimizer["name"], self._config.optimizer.get("lr", 0)
        try:
            if self._config.clip is not None:
                nn.utils.clip_grad_norm_(parameters, self._config.clip)
            # A rate that overflows would make one trial diverge, which is no reason to stop all.
            optimizer.step(lambda: loss, 1 / max(lr, 1))
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise ExperimentError(
                f"train.optimizer: {name} cannot take a step with this model. {quote(error)}"
            ) from error


def _feeds(tensors: dict[str, Tensor]) -> tuple[Feed, ...]:
    return tuple(Feed(name, tuple(x.shape[1:]), dtype(x)) for name, x in tensors.items())
