"""The loss: any of torch's for each label, or the model's own."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from feedline.errors import ExperimentError, ModelError, suggest
from feedline.tabular.encoding.schema import Label
from feedline.tabular.training.batches import Batch
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.model import outputs_by_label

DEFAULT_LOSSES = {
    "category": "CrossEntropyLoss",
    "number": "MSELoss",
    "multilabel": "BCEWithLogitsLoss",
}


def _same(values: Tensor) -> Tensor:
    return values


_softmax = partial(torch.softmax, dim=1)
_log_softmax = partial(torch.log_softmax, dim=1)


def one_against_rest(logits: Tensor) -> Tensor:
    return nn.functional.logsigmoid(logits).softmax(1)


def normalised(probabilities: Tensor) -> Tensor:
    """A softmax's results stay as they are, and those of a sigmoid for each class sum to 1 too."""
    positive = probabilities.clamp(min=torch.finfo(torch.float32).tiny)
    return positive / positive.sum(1, keepdim=True)


PROBABILITIES, SIGMOID_LOGITS = "probabilities", "sigmoid logits"
_LINKS: dict[str, dict[str, Callable[[Tensor], Tensor]]] = {
    "category": {PROBABILITIES: normalised, SIGMOID_LOGITS: one_against_rest},
    "multilabel": {PROBABILITIES: _same},
}


def _as_stored(labels: Tensor, classes: int) -> Tensor:
    return labels


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    return (labels.unsqueeze(1) == torch.arange(classes, device=labels.device)).float()


def _signs(labels: Tensor, classes: int) -> Tensor:
    return 2 * _one_hot(labels, classes) - 1


def _index_lists(labels: Tensor, classes: int) -> Tensor:
    return nn.functional.pad(labels.unsqueeze(1), (0, classes - 1), value=-1)


@dataclass(frozen=True)
class _Adapter:
    """Adapts one of torch's losses to the model contract, under which a model returns logits."""

    output: Callable[[Tensor], Tensor] = _same
    target: Callable[[Tensor, int], Tensor] = _as_stored
    prediction: Callable[[Tensor], Tensor] = _same


_DISTANCES = ("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss")
_ADAPTERS = {
    "category": {
        "CrossEntropyLoss": _Adapter(prediction=_softmax),
        "NLLLoss": _Adapter(_log_softmax, prediction=_softmax),
        "KLDivLoss": _Adapter(_log_softmax, _one_hot, _softmax),
        "BCELoss": _Adapter(torch.sigmoid, _one_hot, one_against_rest),
        "BCEWithLogitsLoss": _Adapter(_same, _one_hot, one_against_rest),
        "MultiLabelSoftMarginLoss": _Adapter(_same, _one_hot, one_against_rest),
        "SoftMarginLoss": _Adapter(_same, _signs, one_against_rest),
        "MultiMarginLoss": _Adapter(prediction=_softmax),
        "MultiLabelMarginLoss": _Adapter(_same, _index_lists, _softmax),
        **dict.fromkeys(_DISTANCES, _Adapter(_softmax, _one_hot, _softmax)),
    },
    "number": {
        **dict.fromkeys(_DISTANCES, _Adapter()),
        "PoissonNLLLoss": _Adapter(prediction=torch.exp),
        "BCELoss": _Adapter(torch.sigmoid, prediction=torch.sigmoid),
        "BCEWithLogitsLoss": _Adapter(prediction=torch.sigmoid),
    },
    "multilabel": {
        "BCEWithLogitsLoss": _Adapter(prediction=torch.sigmoid),
        "SoftMarginLoss": _Adapter(_same, lambda labels, _: 2 * labels - 1, torch.sigmoid),
        **dict.fromkeys(
            ("BCELoss", *_DISTANCES), _Adapter(torch.sigmoid, prediction=torch.sigmoid)
        ),
    },
}


@dataclass(frozen=True)
class LabelLoss:
    label: Label
    criterion: nn.Module
    adapter: _Adapter
    weight: float

    def __call__(self, output: Tensor, batch: Batch) -> Tensor:
        """Return the loss over the rows that have this label, or zero if none has."""
        target = batch.labels[self.label.name]
        if self.label.form == "multilabel":
            return self._over_values(output, target, batch.present[self.label.name])
        if not self.label.complete:
            present = batch.present[self.label.name]
            output, target = output[present], target[present]
            if not len(target):
                return output.sum()
        weight = getattr(self.criterion, "pos_weight", None)
        if self._is_one_logit(output) and weight is not None and weight.numel() == 1:
            output = output if self.label.positive else -output
            target = (target if self.label.positive else 1 - target).float().unsqueeze(1)
        else:
            output = self.adapter.output(self._for_each_class(output))
            target = self.adapter.target(target, self.label.size)
        loss: Tensor = self.criterion.forward(output, target)
        return loss

    def prediction(self, output: Tensor) -> Tensor:
        return self.adapter.prediction(self._for_each_class(output.float()))

    def _over_values(self, output: Tensor, target: Tensor, present: Tensor) -> Tensor:
        """Return the mean over the values that are present, with shapes that fusing can stack."""
        each: Tensor = self.criterion.forward(
            self.adapter.output(output), self.adapter.target(target, self.label.size)
        )
        return torch.where(present, each, 0).sum() / present.sum().clamp(min=1)

    def _is_one_logit(self, output: Tensor) -> bool:
        return self.label.form == "category" and output.shape[1] == 1

    def _for_each_class(self, output: Tensor) -> Tensor:
        """Turn one output for two classes into the two that give the same probability."""
        if not self._is_one_logit(output):
            return output
        if self.adapter.prediction is normalised:
            return torch.cat([1 - output, output], dim=1)
        pair = torch.cat([-output, output], dim=1)
        return pair if self.adapter.prediction is one_against_rest else pair / 2


class TrialLoss:
    """Computes a trial's loss, a weighted sum of terms, and turns outputs into predictions."""

    def __init__(
        self,
        config: TrialConfig,
        labels: Mapping[str, Label],
        model: nn.Module,
        device: torch.device,
    ) -> None:
        self.labels = labels
        method = getattr(model, "loss", None)
        # A static method counts. A criterion that the constructor keeps as `self.loss` does not.
        is_own = inspect.ismethod(method) or inspect.isfunction(getattr(type(model), "loss", None))
        self.custom: Callable[..., Any] | None = method if is_own else None
        if self.custom and (config.loss or config.loss_weights):
            key = "train.loss" if config.loss else "train.loss_weights"
            raise ExperimentError(
                f"{key} would have no effect, since {type(model).__name__} has a loss method. "
                "Remove one of the two.",
                key=key,
            )
        settings = _settings_by_label(config.loss, labels)
        weights = config.loss_weights
        _require_labels("train.loss_weights", weights, labels)
        self.losses = {
            name: _label_loss(label, settings.get(name), weights.get(name, 1.0), device)
            for name, label in labels.items()
        }
        for name, link in config.links.items():
            loss = self.losses[name]
            if not (self.custom or isinstance(loss.criterion, nn.BCELoss)):
                raise ModelError(
                    f"The model returns probabilities for {name!r}, but "
                    f"{type(loss.criterion).__name__} needs logits. Remove its last sigmoid."
                )
            adapter = _Adapter(_same, loss.adapter.target, _LINKS[loss.label.form][link])
            self.losses[name] = replace(loss, adapter=adapter)

    def terms(self, output: Any, batch: Batch) -> dict[str | None, Tensor]:
        """Return the loss of each label, or the model's own loss under the key None."""
        if self.custom is None:
            outputs = outputs_by_label(output, self.labels, batch.rows)
            return {name: loss(outputs[name], batch) for name, loss in self.losses.items()}
        loss = self.custom(output, batch.labels, batch.present)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = list(loss.shape) if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ModelError(
                f"The model's loss method returned {found}. "
                "Return a tensor of one value, such as the mean over the rows."
            )
        return {None: loss.reshape(())}

    def total(self, terms: Mapping[str | None, Any]) -> Any:
        """Return the weighted sum of `terms`, whether they are tensors or floats."""
        total = None
        for name, term in terms.items():
            # Each operation that is spared here is spared again in every backward pass.
            if name is not None and (weight := self.losses[name].weight) != 1:
                term = term * weight
            total = term if total is None else total + term
        return total

    def predictions(self, output: Any, rows: int) -> dict[str, Tensor]:
        """Return each number label as it is stored, and probabilities for the others."""
        return {
            name: self.losses[name].prediction(values)
            for name, values in outputs_by_label(output, self.labels, rows).items()
        }


def _settings_by_label(loss: Any, labels: Mapping[str, Label]) -> Mapping[str, Any]:
    if not isinstance(loss, Mapping) or ("name" in loss and not loss.keys() <= labels.keys()):
        return dict.fromkeys(labels, loss)
    _require_labels("train.loss", loss, labels)
    return loss


def _require_labels(key: str, by_label: Mapping[str, Any], labels: Mapping[str, Label]) -> None:
    if unknown := [name for name in by_label if name not in labels]:
        name = unknown[0]
        raise ExperimentError.at(
            f"{key}.{name}", f"there is no label {name!r}. {suggest(name, labels)}"
        )


def _label_loss(label: Label, setting: Any, weight: float, device: torch.device) -> LabelLoss:
    keywords = dict(setting) if isinstance(setting, Mapping) else {"name": setting}
    name = keywords.pop("name") or DEFAULT_LOSSES[label.form]
    if label.form == "multilabel" and name == "MultiLabelSoftMarginLoss":
        name = "BCEWithLogitsLoss"  # It is the same loss, and can leave out single values.
    adapter = _adapter_for(name, label)
    known = inspect.signature(getattr(nn, name)).parameters
    if key := next((key for key in keywords if key not in known), None):
        raise ExperimentError.at(
            f"train.loss.{key}", f"{name} takes no {key!r}. {suggest(key, known)}"
        )
    if keywords.get("reduction", "mean") not in ("mean", "batchmean"):
        raise ExperimentError(
            f"train.loss.reduction is {keywords['reduction']!r}, but losses are compared and "
            "combined as means over rows. Leave it out.",
            key="train.loss.reduction",
        )
    if name == "KLDivLoss":
        keywords["reduction"] = "batchmean"
    if label.form == "multilabel":
        keywords["reduction"] = "none"
    if name == "PoissonNLLLoss" and not keywords.get("log_input", True):
        adapter = _Adapter()
    try:
        for key in keywords.keys() & {"weight", "pos_weight"}:
            keywords[key] = torch.tensor(keywords[key], dtype=torch.float32)
            if label.form == "multilabel" and keywords[key].numel() not in (1, label.size):
                raise ValueError(f"{key} needs one number, or one for each of {label.size} tasks.")
        criterion = getattr(nn, name)(**keywords)
    except (TypeError, ValueError) as error:
        raise ExperimentError.at("train.loss", f"{name} refuses its settings: {error}") from error
    return LabelLoss(label, criterion.to(device), adapter, weight)


def _adapter_for(name: str, label: Label) -> _Adapter:
    adapters = _ADAPTERS[label.form]
    if name not in adapters and name.endswith("Loss") and hasattr(nn, name):
        raise ExperimentError.at(
            "train.loss",
            f"{name} does not compare one output with a {label.form}, such as the "
            f"label {label.name!r}. Use one of {', '.join(adapters)}, or call it from a "
            "loss(output, labels, mask) method of the model.",
        )
    if name not in adapters:
        raise ExperimentError.at(
            "train.loss", f"torch.nn has no loss {name!r}. {suggest(name, adapters)}"
        )
    standardised = (label.mean, label.scale) != (0, 1)
    if label.form == "number" and name not in _DISTANCES and standardised:
        raise ExperimentError.at(
            "train.loss",
            f"{name} needs the label {label.name!r} in its own units. "
            "Set it to {type: number, standardize: false} under data.labels.",
        )
    return adapters[name]
