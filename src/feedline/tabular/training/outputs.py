"""Outputs and losses that have the form which the model contract asks for, but not its sense."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from feedline.common.usercode import signature_of
from feedline.diagnosis.faults import Fault
from feedline.diagnosis.losses import squashing_of
from feedline.errors import ModelError
from feedline.tabular.encoding.schema import Label
from feedline.tabular.training.objective import LabelLoss, Objective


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


def squashing_fault(output: Tensor, loss: LabelLoss) -> Fault | None:
    label, criterion = loss.label, loss.criterion
    takes_logits = label.form == "category" or isinstance(
        criterion, nn.BCELoss | nn.BCEWithLogitsLoss
    )
    if not takes_logits or not (squashing := squashing_of(output)):
        return None
    return Fault(
        f"The output for the label {label.name!r} is the result of {squashing}, but "
        f"{type(criterion).__name__} gets raw logits and squashes them itself. Doing so twice "
        "flattens the gradients, so the model learns slowly or not at all.",
        "Remove that step and return the logits. Metrics and predictions still get probabilities.",
    )


def range_warnings(output: Tensor, label: Label) -> list[str]:
    is_standardised = label.form == "number" and (label.mean, label.scale) != (0, 1)
    if not is_standardised or not (squashing := squashing_of(output)):
        return []
    return [
        f"The output for the label {label.name!r} is the result of {squashing} and is between 0 "
        "and 1, but the label is standardised around 0. Remove that step."
    ]


def probability_warnings(outputs: Mapping[str, Tensor], objective: Objective) -> list[str]:
    """Warn of outputs that are probabilities, which only the model's own loss may take."""
    return [
        f"The output for the label {name!r} is the result of {squashing}, but predictions read it "
        "as logits. Return the logits, and move the softmax into the loss method."
        for name, output in outputs.items()
        if objective.labels[name].form == "category" and (squashing := squashing_of(output))
    ]


def mixing_warnings(
    together: Mapping[str, Tensor],
    alone: Mapping[str, Tensor],
    again: Callable[[], Mapping[str, Tensor]],
) -> list[str]:
    """`alone` is the output for the last row of `together` without the others, as is `again()`."""
    for name, output in together.items():
        if not _are_close(output[-1:], alone[name]):
            if not _are_close(again()[name], alone[name]):
                return [
                    f"The output for the label {name!r} is random in evaluation. If that is not "
                    "meant, pass training=self.training to F.dropout."
                ]
            return [
                f"A row's output for the label {name!r} depends on the other rows of its batch. "
                "Look for an LSTM, GRU or attention without batch_first=True, a reduction over "
                "dimension 0, a view that mixes rows, or padding that is not masked."
            ]
    return []


def _are_close(first: Tensor, second: Tensor) -> bool:
    """Loose enough for the rounding of another kernel, which TF32 makes about 1e-3."""
    return bool((first - second).abs().max() <= 1e-2 * first.abs().max() + 1e-4)
