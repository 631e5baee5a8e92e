"""Outputs and losses that have the form which the model contract asks for, but not its sense."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from feedline.common.generators import borrowed_generators
from feedline.common.usercode import signature_of
from feedline.diagnosis.faults import Fault
from feedline.diagnosis.losses import (
    combines_sigmoids,
    is_logarithm,
    is_read_as_probabilities,
    is_read_by_sigmoid,
    squashing_of,
)
from feedline.errors import ModelError
from feedline.tabular.encoding.schema import Label
from feedline.tabular.training.batches import Batch
from feedline.tabular.training.model import outputs_by_label, with_outputs
from feedline.tabular.training.objective import PROBABILITIES, SIGMOID_LOGITS, LabelLoss, TrialLoss


def require_loss_signature(method: Callable[..., object]) -> None:
    signature = signature_of(method)
    try:
        signature.bind("output", "labels", "mask")
    except TypeError:
        raise ModelError(
            f"The model's loss method takes ({', '.join(signature.parameters)}). Write it as "
            "loss(self, output, labels, mask), where the last two are dicts by label, or rename it "
            "to train with train.loss."
        ) from None


def suits_bce_loss(output: Tensor, loss: LabelLoss) -> bool:
    """Return whether the model ends in the sigmoid that `train.loss: BCELoss` would add."""
    if not (isinstance(loss.criterion, nn.BCELoss) and _has_single_logits(output, loss.label)):
        return False
    return "softmax" not in (squashing_of(output) or "") and combines_sigmoids(output)


def squashing_fault(output: Tensor, loss: LabelLoss) -> Fault | None:
    """Find a softmax or a sigmoid that does not suit one of torch's losses."""
    label, criterion = loss.label, loss.criterion
    takes_logits = label.form != "number" or isinstance(
        criterion, nn.BCELoss | nn.BCEWithLogitsLoss
    )
    is_standardised = (label.mean, label.scale) != (0, 1)
    squashing = squashing_of(output)
    if not squashing and _has_single_logits(output, label):
        is_sigmoid = combines_sigmoids(output, among_others=True)
        squashing = "a sigmoid" if is_sigmoid else "a logarithm" if is_logarithm(output) else None
    if not (takes_logits or is_standardised) or not squashing:
        return None
    found = f"The output for the label {label.name!r} is the result of {squashing}"
    if not takes_logits:
        return Fault(
            f"{found} and is between 0 and 1, but the label is standardised around 0.",
            "Remove that step, or set the label to {type: number, standardize: false}.",
        )
    fix = "Remove that step and return the logits. Metrics and predictions still get probabilities."
    if "sigmoid" in squashing and _has_single_logits(output, label):
        fix += " To keep it, set train.loss to BCELoss."
    return Fault(
        f"{found}, but {type(criterion).__name__} gets raw logits and squashes them itself. Doing "
        "so twice flattens the gradients, so the model learns slowly or not at all.",
        fix,
    )


def _has_single_logits(output: Tensor, label: Label) -> bool:
    """Return whether each value is a logit of its own, and not one of a softmax."""
    return label.form == "multilabel" or (label.form == "category" and output.shape[1] == 1)


def link_of(output: Tensor, loss: Tensor, label: Label) -> str | None:
    """Return how a model's own `loss` reads a category's output, unless as a softmax's logits.

    The logarithm of a softmax or of a sigmoid needs no link, since it is such logits too.
    """
    if _has_single_logits(output, label):
        if is_logarithm(output):
            raise ModelError(
                f"The output for the label {label.name!r} is the logarithm of a probability, which "
                "predictions would take for a logit. Return the logits, and take F.logsigmoid of "
                "them in the loss method."
            )
        is_squashed = squashing_of(output) or combines_sigmoids(output)
        return PROBABILITIES if is_squashed or is_read_as_probabilities(output, loss) else None
    if squashing := squashing_of(output):
        link = PROBABILITIES
    elif is_read_by_sigmoid(output, loss):
        link = SIGMOID_LOGITS
    else:
        return None
    if "softmax" not in (squashing or "") and output.requires_grad and loss.requires_grad:
        (gradient,) = torch.autograd.grad(loss, output, retain_graph=True, allow_unused=True)
        if gradient is not None and 0 < (used := gradient.any(0)).sum() < label.size:
            raise ModelError(
                f"The model's loss method ignores the output for the class "
                f"{label.classes[int(used.byte().argmin())]!r} of {label.name!r}, but predictions "
                "compare the outputs of all classes. Return logits, and give F.cross_entropy all "
                "of them, or a binary loss their difference, output[:, 1] - output[:, 0]."
            )
    return link


@torch.no_grad()
def require_loss_to_follow(
    objective: TrialLoss, output: Any, batch: Batch, label: Label, link: str | None
) -> None:
    """Refuse a model's own loss that learns from missing tasks, or misreads a single logit."""
    own = outputs_by_label(output, objective.labels, batch.rows)
    name, values = label.name, own[label.name]

    given, present = batch.labels[name], batch.present[name]

    def loss(labels: Tensor, output: Any = output) -> Tensor:
        relabelled = batch._replace(labels=batch.labels | {name: labels})
        with borrowed_generators(values.device):
            return objective.terms(output, relabelled)[None]

    def loss_at(no: float, yes: float) -> Tensor:
        answers = torch.where(given == 1, yes, no).reshape_as(values).to(values.dtype)
        return loss(given, with_outputs(output, own | {name: answers}))

    if label.form == "multilabel" and not present.all():
        filled = given.masked_fill(~present, 1)
        if not torch.allclose(loss(given), loss(filled), equal_nan=True):
            raise ModelError(
                f"The model's loss method counts the missing values of {name!r}, which it gets as "
                f"0. Leave them out: multiply each value's loss by mask[{name!r}], and divide the "
                f"sum by mask[{name!r}].sum().clamp(min=1)."
            )
    if not _has_single_logits(values, label):
        return
    # These values are valid both as logits and as probabilities.
    if label.form == "category" and loss_at(0.1, 0.9) > loss_at(0.9, 0.1):
        raise ModelError(
            f"The model's loss method takes its one output for the class {label.classes[0]!r} "
            f"of {name!r}, but predictions take it for {label.classes[1]!r}. Use "
            f"labels[{name!r}].float() as the target."
        )
    if not link and loss_at(-0.5, 1) > loss_at(0, 1):
        raise ModelError(
            f"The model's loss method trains the output for {name!r} towards 0 for a no, but "
            "predictions take it for a logit, where 0 is a probability of 0.5. End the model in a "
            "sigmoid, or use F.binary_cross_entropy_with_logits."
        )


def mixing_doubts(
    together: Mapping[str, Tensor], again: Mapping[str, Tensor], alone: Mapping[str, Tensor]
) -> dict[str, str]:
    """`again` is a second output for the rows of `together`, and `alone` that for the last one."""
    for name, output in together.items():
        if not _are_close(output, again[name]):
            return {
                "random_output": f"The output for the label {name!r} is random in evaluation. "
                "Look for F.dropout without training=self.training."
            }
        if not _are_close(output, alone[name]):
            return {
                "batch_dependence": f"A row's output for the label {name!r} depends on the other "
                "rows of its batch. Look for an LSTM, GRU or attention without batch_first=True, a "
                "reduction over dimension 0, a view that mixes rows, or padding that is not masked."
            }
    return {}


def _are_close(first: Tensor, second: Tensor) -> bool:
    """Compare `second` with the last rows of `first`, relative to the size of all its rows.

    This is loose enough for the rounding of another kernel, which TF32 makes about 1e-3.
    """
    gaps = (first[-len(second) :] - second).abs()
    return bool(gaps.max() <= 1e-2 * first.abs().max() + 1e-4)
