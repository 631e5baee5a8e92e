"""This module joins the encoders, the networks and the labels into one model, and describes it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import polars as pl

from feedline import __version__
from feedline.common import atomic
from feedline.errors import ArgumentError, ModelError
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.outputs import writing_to
from feedline.tabular.encoding.encoders.labels import spell_answers
from feedline.tabular.encoding.encoders.saved import Saved
from feedline.tabular.encoding.schema import Label
from feedline.tabular.experiment.predictor import Predictor
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.thresholds import (
    GivenThreshold,
    describe_decisions,
    positive_classes,
)
from feedline.tabular.export.arguments import arguments_of
from feedline.tabular.export.columns import FoldColumns
from feedline.tabular.export.graph import Graph, Port, Value, op, pick
from feedline.tabular.export.tracing import Architectures
from feedline.tabular.training.ensemble import Member

METADATA_FORMAT = 1
_MOST_BYTES = 2_000_000_000
"""A protocol buffer holds under 2 GiB, of which the weights may take this much."""
_DTYPES = {pl.String(): "str", pl.Int64(): "int64", pl.Boolean(): "bool"}
_DESCRIPTION = (
    "Feed each input a column of a table, with one entry for each row. The metadata under the key "
    "'feedline' is JSON that describes every input and output."
)


def export_run(
    results: TableResults,
    predictor: Predictor,
    path: Path,
    observer: Observer,
    threshold: GivenThreshold = None,
) -> Graph:
    """Write what the run's predictor does as one ONNX model, and return its graph."""
    thresholds = predictor.thresholds(threshold)
    with writing_to(path), atomic.output(path) as file:
        if file.isatty():
            raise ArgumentError(f"{path} is a terminal, which cannot show a model. Name a file.")
        graph = _graph(predictor, thresholds, observer)
        file.write(_described(graph, predictor.encoders[0].saved, thresholds).SerializeToString())
    if results.stand_in:
        observer.warn(results.stand_in)
    for column in dict.fromkeys(predictor.encoders[0].saved.options.values()):
        if len(ports := [p for p in graph.inputs if p.column == column and p.raw]) > 1:
            fed = " and ".join(f"{port.name!r} as {port.signature}" for port in ports)
            observer.warn(
                f"The ensemble's members take {column!r} in different forms, so the file has an "
                f"input for each. Feed {fed}. For one input, tune with the best choice alone."
            )
    for port in graph.inputs:
        if not port.raw:
            observer.warn(
                f"The encoder of {port.column!r} cannot go into the graph. "
                f"Feed {port.name!r} as {port.signature}. {port.description}"
            )
    return graph


def _graph(predictor: Predictor, thresholds: Mapping[str, float], observer: Observer) -> Graph:
    saved = [encoders.saved for encoders in predictor.encoders]
    folds = [FoldColumns(saved, fold) for fold in range(len(saved))]
    answers = _mean(predictor.ensemble.members, folds, observer)
    graph = Graph(dict(_outputs(answers, saved[0], thresholds)), folds[0].raw_ports.values())
    if graph.weight_bytes > _MOST_BYTES:
        raise ModelError(
            f"The run's models have {graph.weight_bytes / 1e9:.1f} GB of weights, and an ONNX file "
            "holds 2 GB. Tune smaller models, with fewer folds, or without search.ensemble."
        )
    places = {name: place for place, name in enumerate(predictor.encoders[0].schema.sources)}
    graph.inputs = dict.fromkeys(sorted(graph.inputs, key=lambda p: (places[p.column], p.name)))
    return graph


def _mean(members: Sequence[Member], folds: Sequence[FoldColumns], observer: Observer) -> Value:
    """Return the weighted mean of the probabilities and own units, as `[rows, out_features]`."""
    architectures, terms = Architectures(), []
    total = sum(member.weight for member in members)
    for done, member in enumerate(members):
        observer.progress("Exporting", done, len(members))
        columns = folds[member.fold].of_variant(member.network.config.variant)
        arguments = arguments_of(member.network, columns)
        stored = architectures.predictions(member.network, arguments).cast("float64")
        labels = member.network.schema.labels.values()
        scale = [float(label.scale) for label in labels for _ in range(label.size)]
        mean = [float(label.mean) for label in labels for _ in range(label.size)]
        terms.append((stored * scale + mean) * (member.weight / total))
    return op("Sum", *terms)


def _outputs(
    answers: Value, saved: Saved, thresholds: Mapping[str, float]
) -> Iterator[tuple[Port, Value]]:
    """Name the outputs as `predict` does. In a graph, the inputs' names are taken too."""
    taken, start = {*saved.meta, *saved.inputs, *saved.options.values(), *saved.labels}, 0
    for label in saved.labels.values():
        if label.form == "number":
            what = "The label in its own units."
            yield Port(label.name, label.name, "float64", (), what), answers.take(start)
        elif label.form == "multilabel":
            for index, name in enumerate(spell_answers(label, np.zeros((1, label.size)))):
                while name != label.name and name in taken:
                    name += "_"
                taken.add(name)
                what = f"The probability of the task {label.classes[index]}."
                yield Port(name, label.name, "float64", (), what), answers.take(start + index)
        else:
            shares = answers.slice(start, start + label.size)
            yield from _class_outputs(label, shares, thresholds.get(label.name), taken)
        start += label.size


def _class_outputs(
    label: Label, shares: Value, threshold: float | None, taken: set[str]
) -> Iterator[tuple[Port, Value]]:
    (_, classes), *columns = spell_answers(label, np.eye(label.size, dtype=np.uint8)).items()
    chosen, what = op("ArgMax", shares, axis=1, keepdims=0), "The likeliest class."
    if label.positive is not None and threshold is not None:
        is_negative = shares.take(label.positive) < threshold
        chosen = (~is_negative if label.positive else is_negative).cast("int64")
        (what,) = describe_decisions({label.name: label}, {label.name: threshold})
    port = Port(label.name, label.name, _DTYPES[classes.dtype], (), what)
    yield port, pick(classes.to_list(), chosen)
    for index, (name, _) in enumerate(columns):
        while name in taken:
            name += "_"
        taken.add(name)
        what = f"The probability of the class {label.classes[index]}."
        yield Port(name, label.name, "float64", (), what), shares.take(index)


def _described(graph: Graph, saved: Saved, thresholds: Mapping[str, float]) -> onnx.ModelProto:
    model = graph.model()
    model.producer_name, model.producer_version = "feedline", __version__
    model.doc_string = _DESCRIPTION
    metadata = {
        "format": METADATA_FORMAT,
        "inputs": list(map(asdict, graph.inputs)),
        "outputs": list(map(asdict, graph.outputs)),
        "positive": positive_classes(saved.labels),
        "thresholds": thresholds,
        "features": {saved.options.get(n, n): names for n, names in saved.hints.features.items()},
    }
    onnx.helper.set_model_props(model, {"feedline": json.dumps(metadata)})
    return model
