"""The diagnosis for an experiment: before its trials start, and after one of them has raised."""

import itertools
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from feedline.common.generators import borrowed_generators, seed_generators
from feedline.common.usercode import Code
from feedline.data.table import Table
from feedline.diagnosis.context import uncompiled
from feedline.diagnosis.faults import (
    Call,
    Fault,
    SilentMistake,
    count,
    dtype,
    listing,
    sketch,
)
from feedline.diagnosis.finiteness import state_of
from feedline.diagnosis.layers import BATCH_NORMS
from feedline.diagnosis.lines import SourceLine, at, current_line, line_of, located
from feedline.diagnosis.report import Report, quote, report
from feedline.diagnosis.tracer import Tracer
from feedline.errors import ExperimentError, FeedlineError, ModelError
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.engines.health import is_out_of_memory
from feedline.tabular.encoding.schema import Fold, Schema
from feedline.tabular.training import outputs
from feedline.tabular.training.batches import Batch, TrainingBatches
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.findings import Probe, TensorSpec
from feedline.tabular.training.model import OutputError, outputs_by_label
from feedline.tabular.training.network import Network
from feedline.tabular.training.objective import PROBABILITIES
from feedline.tabular.training.optimizers import Optimizer, build_optimizer, optimizer_step
from feedline.tabular.training.scores import truth_of

_MORE_CHANCES = 16
_FEWEST_ROWS = 7
_MOST_ROWS = 256
_CANDIDATES = 4096
_CLASSES_SHOWN = 3


def probe(
    config: TrialConfig, fold: Fold, code: Code, *, device: torch.device | str, workers: int = 1
) -> Probe:
    """Take a new model through one step of training and an evaluation, on a few real rows.

    Raises a ModelError or an ExperimentError that explains the first failure or silent mistake.
    Values are judged before the step, so no learning rate is too large. `workers` is the number of
    ranks that share a batch. The global random generators are left as they were.
    """
    dry_run = DryRun(config, fold, code, torch.device(device), workers)
    try:
        return dry_run.run()
    except ExperimentError:
        raise
    except SystemExit as error:
        problem = f"the model ended the program with {error!r}."
        fix = "Remove that call, or raise an exception to fail the trial."
        raise ModelError(located(f"{problem} {fix}", line_of(error))) from error
    except Exception as error:
        raise ModelError(str(dry_run.report(error))) from error


def explain_failure(
    error: Exception, config: TrialConfig, fold: Fold, code: Code, device: torch.device | str
) -> str:
    """Say why a trial raised `error`, in a paragraph that starts with the user's file and line."""
    line = line_of(error)
    if isinstance(error, FeedlineError):
        return located(" ".join(str(error).split()), line)
    if is_out_of_memory(error):
        problem = f"Memory ran out on {device} at a batch size of {config.batch_size}."
        fix = "Use a smaller batch or model, or fewer --jobs."
        return located(f"{problem} {fix} {quote(error)}", line)
    found = report(error, subject="The trial")
    # A traceback does not show an operation's arguments. A dry run does, if it fails alike.
    is_users = line is not None and "raise " in line.text
    if type(error) in (RuntimeError, IndexError) and not is_users and not found.fault.fix:
        dry_run = DryRun(config, fold, code, torch.device(device))
        try:
            dry_run.run()
        except Exception as again:
            if _are_alike(again, error):
                found = dry_run.report(again)
    return found.paragraph()


def _are_alike(first: Exception, second: Exception) -> bool:
    """Return whether two errors differ in their figures at most."""
    wordings = {re.sub(r"\d+", "", str(error)) for error in (first, second)}
    return len(wordings) == 1 and line_of(first) == line_of(second)


class DryRun:
    """Does each thing that a trial does with a model, once, on a few traced rows.

    `run` raises whatever goes wrong, and `report` then explains it.
    """

    _network: Network
    _tracer: Tracer

    def __init__(
        self, config: TrialConfig, fold: Fold, code: Code, device: torch.device, workers: int = 1
    ) -> None:
        self._config, self._fold, self._code = config, fold, code
        self._dist, self._workers = DistributedContext(device), workers
        self._built: dict[int, SourceLine | None] = {}
        self._squashed: dict[str, bool] = {}
        """Whether the model gives the label's probabilities to `train.loss: BCELoss`."""
        self._batch: Batch | None = None
        """The batch that the model got last."""

    def run(self) -> Probe:
        with borrowed_generators(self._dist.device), uncompiled(), torch.enable_grad():
            seed_generators(0, self._dist.device)
            self._build()
            rows = _distinct_row_count(self._network.model, self._network.wiring.schema)
            with self._tracer.running():
                batch = self._training_batch(rows)
                inputs, labels = _specs(batch.arguments), _specs(batch.labels)
                loss = self._loss(batch)
                # Only now do lazy layers have their parameters.
                parameters: list[Tensor] = [
                    p for p in self._network.model.parameters() if p.requires_grad
                ]
                optimizer = build_optimizer(self._config, parameters)
                self._backward(loss)
                notices = self._check_gradients(batch)
                self._check_batch_size()
                doubts = self._evaluate(rows) | _lightning_doubts(self._network.model)
                links = self._links(rows)
            self._step(optimizer, parameters, loss.detach())
        own_loss = self._network.objective.custom is not None
        size = sum(p.numel() for p in parameters)
        return Probe(inputs, labels, size, own_loss, tuple(notices), doubts, links)

    def report(self, error: Exception) -> Report:
        if isinstance(error, FeedlineError) and not isinstance(error, SilentMistake):
            return Report(Fault(str(error)), line_of(error))
        if not hasattr(self, "_tracer"):
            return report(error, subject="Building the model")
        found = report(error, self._tracer)
        if self._batch is None:
            return found
        given = listing(f"{name} {sketch(x)}" for name, x in self._batch.arguments.items())
        mode = "" if self._network.model.training else "in evaluation, "
        fix = " ".join([found.fault.fix, *self._hints(error, found, self._batch)]).strip()
        if self._batch.rows == 1 and any(step.operation == "squeeze" for step in found.steps):
            fix = "It fails on one row only, where squeeze() drops the rows too. Give it a dim."
        return replace(found, given=f"{mode}from {given}", fault=replace(found.fault, fix=fix))

    def _hints(self, error: Exception, found: Report, batch: Batch) -> list[str]:
        """Return the sentences that the model contract adds to a fix."""
        call, wiring = found.culprit or Call(None, (), {}), self._network.wiring
        given = [name for name, x in batch.arguments.items() if any(x is y for y in call.tensors)]
        is_about_shapes = found.fault.fix or call.name or "to unpack" in str(error)
        hints = []
        if found.fault.argument and (line := self._built.get(id(call.target))):
            hints.append(f"It is built{at(line)}.")
        if given and not wiring.by_name and isinstance(call.target, nn.Linear):
            hints.append("A constructor that names in_features is given that number.")
        elif given and not wiring.by_name and is_about_shapes:
            hints.append(
                f"{given[0]} holds all inputs as one matrix. To get each column in its own shape, "
                f"name forward's arguments after them: {listing(wiring.schema.inputs)}."
            )
        elif given and found.fault.argument == "num_embeddings":
            hints.append(f"A constructor that names schema finds it as schema[{given[0]!r}].size.")
        return hints

    def _build(self) -> None:
        def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            self._built.setdefault(id(child), current_line())

        with register_module_module_registration_hook(note):
            self._network = Network(self._config, self._fold.schema, self._code, self._dist)
        # This refuses the settings that the data rules out.
        TrainingBatches(self._network.pipeline, self._config, self._fold.train)
        self._tracer = Tracer(self._network.model.train())

    def _training_batch(self, rows: int) -> Batch:
        settings = {"batch_size": rows, "balance": False, "blocks": None, "shuffle_labels": False}
        plain = self._config.model_copy(update=settings | {"accumulate": 1})
        table = _sample(self._fold.train, self._fold.schema, rows)
        batch = next(TrainingBatches(self._network.pipeline, plain, table).epoch(0))
        if self._network.wiring.by_name:
            for name, column in self._fold.schema.inputs.items():
                if column.form == "category" and name in batch.arguments:
                    # An embedding that is too small must fail now, not at the first rare class.
                    batch.arguments[name][0] = column.size - 1
        return batch

    def _forward(self, batch: Batch) -> Any:
        self._batch = batch
        for name in batch.labels:
            self._tracer.mark_label(name, batch.labels[name])
            self._tracer.mark_label(name, batch.present[name])
        return self._network.forward(batch)

    def _by_label(self, output: Any, rows: int) -> dict[str, Tensor]:
        try:
            return outputs_by_label(output, self._fold.schema.labels, rows)
        except OutputError as error:
            raise SilentMistake(Fault(*error.args), self._tracer.line) from None

    def _loss(self, batch: Batch) -> Tensor:
        output, objective = self._forward(batch), self._network.objective
        if objective.custom is not None:
            outputs.require_loss_signature(objective.custom)
        else:
            self._refuse_squashing(self._by_label(output, batch.rows))
        terms = objective.terms(output, batch)
        for label, term in terms.items():
            whose = (
                f"of the label {label!r}" if label else f"for {listing(map(repr, batch.labels))}"
            )
            if fault := self._tracer.finiteness.fault(term, f"The loss {whose}"):
                raise SilentMistake(fault)
        loss: Tensor = objective.total(terms)
        return loss

    def _refuse_squashing(self, by_label: dict[str, Tensor]) -> None:
        if self._network.objective.custom is not None:
            return
        for name, values in by_label.items():
            loss = self._network.objective.losses[name]
            # The output must be of the same kind in evaluation as in training.
            suits = outputs.suits_bce_loss(values, loss)
            if self._squashed.setdefault(name, suits) and suits:
                continue
            if fault := outputs.squashing_fault(values, loss):
                raise SilentMistake(fault, self._tracer.line)

    def _backward(self, loss: Tensor) -> None:
        if loss.requires_grad:
            # On torch 2.8, the tracer sees this method, but not `torch.autograd.backward`.
            loss.backward()  # type: ignore[no-untyped-call]
        self._tracer.gradients.note_backward()

    def _check_gradients(self, batch: Batch) -> list[str]:
        objective, gradients = self._network.objective, self._tracer.gradients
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
            with self._tracer.paused():  # These operations have been traced already.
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
        row = self._training_batch(2).head(1)
        try:
            self._forward(row)
        except ValueError as error:
            found = report(error, self._tracer)
            if not found.culprit or not isinstance(found.culprit.target, BATCH_NORMS):
                raise
            shared = f" over {count(workers, 'worker')}" if workers > 1 else ""
            raise ExperimentError(
                f"train.batch_size is {size}{shared}, which is too small. {found.headline} "
                f"Use a batch_size of at least {2 * workers}, or LayerNorm.",
                key="train.batch_size",
            ) from error

    @torch.no_grad()
    def _evaluate(self, rows: int) -> dict[str, str]:
        network, table = self._network, _sample(self._fold.train, self._fold.schema, rows)
        network.model.eval()

        def predict(part: Table) -> dict[str, Tensor]:
            batch = next(iter(network.batches(part)))
            output = self._forward(batch)
            by_label = self._by_label(output, batch.rows)
            for name, values in by_label.items():
                subject = f"The output for the label {name!r}"
                if fault := self._tracer.finiteness.fault(values, subject):
                    raise SilentMistake(fault)
            if batch.rows > 1:
                self._refuse_squashing(by_label)
                network.objective.terms(output, batch)
            return by_label

        together = predict(table)
        last = table.select([len(next(iter(together.values()))) - 1])
        alone = predict(last)
        if self._config.precision != "float32":
            return {}
        return outputs.mixing_doubts(together, predict(table), alone)

    def _links(self, rows: int) -> dict[str, str]:
        """Find what the outputs are in evaluation, from the graph that autograd records of them."""
        network, table = self._network, _sample(self._fold.train, self._fold.schema, rows)
        objective, batch = network.objective, next(iter(network.batches(table)))

        def assess() -> tuple[Any, Tensor]:
            output = network.forward(batch)
            return output, objective.total(objective.terms(output, batch))

        with self._tracer.paused():
            try:
                output, loss = assess()
            except RuntimeError:  # In evaluation, a model may count on having no gradients.
                output, loss = torch.no_grad()(assess)()
            by_label = self._by_label(output, batch.rows)
            if objective.custom is None:
                self._refuse_squashing(by_label)
                return {name: PROBABILITIES for name, own in self._squashed.items() if own}
            links = {
                name: outputs.link_of(by_label[name], loss, label)
                for name, label in objective.labels.items()
                if label.form != "number"
            }
            for label in objective.labels.values():
                outputs.require_loss_to_follow(
                    objective, output, batch, label, links.get(label.name)
                )
        return {name: link for name, link in links.items() if link}

    def _step(self, optimizer: Optimizer, parameters: list[Tensor], loss: Tensor) -> None:
        name, lr = self._config.optimizer["name"], self._config.optimizer.get("lr", 0)
        try:
            # A rate that overflows would make one trial diverge, which is no reason to stop all.
            optimizer_step(self._config, optimizer, parameters, lambda: loss, 1 / max(lr, 1))
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise ExperimentError.at(
                "train.optimizer", f"{name} cannot take a step with this model. {quote(error)}"
            ) from error


def _lightning_doubts(model: torch.nn.Module) -> dict[str, str]:
    if not any(base.__name__ == "LightningModule" for base in type(model).__mro__):
        return {}
    return {
        "lightning_module": f"{type(model).__name__} is a LightningModule, but a sweep of a table "
        "calls only its forward: training_step and configure_optimizers are ignored. To train it "
        "with Lightning, use fl.sweep with feedline.integrations.lightning.ReportCallback."
    }


def _specs(tensors: dict[str, Tensor]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, tuple(x.shape[1:]), dtype(x)) for name, x in tensors.items())


def _distinct_row_count(model: nn.Module, schema: Schema) -> int:
    """Return a number of rows that is neither another dimension's size nor a factor of one."""
    shapes: list[tuple[int, ...]] = [
        (schema.in_features, schema.out_features, len(schema.inputs)),
        *((*column.shape, column.size) for column in schema.inputs.values()),
        *((label.size,) for label in schema.labels.values()),
        *(
            tensor.shape
            for tensor in (*model.parameters(), *model.buffers())
            if not nn.parameter.is_lazy(tensor)
        ),
    ]
    sizes = {size for shape in shapes for size in shape if size}
    least = max(_FEWEST_ROWS, _CLASSES_SHOWN * len(schema.labels))
    primes = (n for n in itertools.count(least) if all(n % factor for factor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def _sample(table: Table, schema: Schema, rows: int) -> Table:
    """Draw rows, which may repeat, with a few different values of each label if there is room.

    A loss may count on those, since a real batch is far larger.
    """
    random = np.random.default_rng(0)
    candidates = random.choice(len(table), min(len(table), _CANDIDATES), replace=False)
    view = table.select(candidates)
    chosen: list[int] = []
    for label in schema.labels.values():
        present, values = truth_of(view, label)
        if label.form == "multilabel":  # Rows with a missing task come first.
            firsts = np.argsort(values.min(axis=1), kind="stable")[:_CLASSES_SHOWN]
        else:
            firsts = np.unique(values, return_index=True)[1]
        chosen.extend(candidates[present][np.sort(firsts)[:_CLASSES_SHOWN]])
    chosen.extend(np.resize(candidates[::-1], rows))
    return table.select(np.array(chosen[:rows]))
