import json
import re
from dataclasses import replace
from html import unescape

import numpy as np
import pytest
import safetensors.numpy

from feedline.sweeps.runs.folder import RunFolder
from feedline.tabular.encoding.encoders.saved import FILE_NAME, Saved
from feedline.tabular.encoding.schema import Label, Schema
from feedline.tabular.encoding.staging.parsing import ParseHints
from feedline.tabular.experiment.manifest import TEST_PREDICTIONS, TableManifest, encoders_in
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.settings import parse
from feedline.tabular.training.metrics import category_metrics, number_metrics
from feedline.tabular.training.scores import metric_name

SECONDS = {"loading": 1.0, "compute": 6.0, "validation": 3.0}


class MadeRun:
    """A run folder with made-up scores, of sizes and states that no test has time to train.

    `labels` gives each label's classes, or None for a number. A model's `skill` is how far its
    answers lean to the truth, where 0 is guessing.
    """

    def __init__(self, path, labels=None, *, rows=400, skill=2.0, **sections):
        labels = labels or {"y": ["no", "yes"]}
        self.rows, self.skill, self.count = rows, skill, 0
        self.schema = Schema({}, {name: _label(name, labels[name]) for name in labels})
        sections["model"] = {"class": "mlp"} | sections.get("model", {})
        self.experiment = parse({"data": {"path": "t.csv", "labels": list(labels)}, **sections})
        self.folder = RunFolder(path)
        self._scores = self._score("val", 400, skill)[0]
        saved = Saved({}, dict(self.schema.labels), {}, [], {}, {}, ParseHints())
        self.folder.write({encoders_in(self.folder) / "0" / FILE_NAME: saved.to_json()})
        summary = {
            "rows": {"train": 2000, "validation": rows or 400, "test": rows},
            "unlabelled": 0,
            "folds": self.experiment.search.folds,
            "columns": [{"name": name, "role": "label", "missing": 0} for name in labels],
        }
        (
            TableManifest(
                experiment=self.experiment,
                derived={"epochs": 3, "batch_size": 32},
                source="t.csv",
                source_digest="0" * 32,
                fingerprint="1" * 32,
                summary=summary,
                notices=[],
                warnings=[],
                places={},
                identity={},
                baseline=self._score("val", 400, None)[0] | {"val_loss": 2.0},
                default_loss=True,
                versions={"feedline": "0.1.0"},
                created="2026-01-01T00:00:00+00:00",
            ).write(self.folder)
        )

    def _score(self, split, rows, skill):
        """A skill of None gives the baseline's scores."""
        rng, metrics, arrays = np.random.default_rng(0), {}, {}
        for name, label in self.schema.labels.items():
            if label.form == "number":
                truth = rng.normal(size=rows)
                predicted = np.zeros(rows)
                if skill is not None:
                    predicted = (skill * truth + rng.normal(size=rows)) / (1 + skill)
                found = number_metrics(truth, predicted)
            else:
                truth = np.arange(rows) % label.size
                predicted = np.ones((rows, label.size), np.float32)
                if skill is not None:
                    predicted = rng.exponential(size=predicted.shape).astype(np.float32)
                    predicted[np.arange(rows), truth] *= np.exp(skill)
                predicted /= predicted.sum(axis=1, keepdims=True)
                found = category_metrics(truth, predicted, label.positive)
            metrics |= {metric_name(split, self.schema, name, key): found[key] for key in found}
            arrays |= {f"truth/{name}": truth, f"predicted/{name}": predicted}
        return metrics, arrays

    def _course(self, number, loss, state, scores, *, epochs=3, spread=None, **flags):
        point, head = self.experiment.space.random_point(number), {"trial": number, **flags}
        yield {"event": "start", **head, "picks": point.picks, "params": point.params}
        for epoch in range(1, epochs + 1):
            value = loss(point.params) + 0.1 * (epochs - epoch)
            metrics = scores | {"train_loss": 0.9 * value, "val_loss": value}
            spreads = {} if spread is None else dict.fromkeys(metrics, spread)
            told = {"epoch": epoch, "metrics": metrics, "spread": spreads, "seconds": SECONDS}
            yield {"event": "epoch", **head, **told}
        if state != "unfinished":
            error = {"error": "diverged: the loss is nan"} if state == "failed" else {}
            yield {"event": "end", **head, "state": state, **error}

    def trials(self, count, loss=lambda params: 1.0, state="complete", **options):
        """Add trials. `loss` is a function of their parameters, and `state` may be one."""
        entries = []
        for number in range(self.count, self.count + count):
            params = self.experiment.space.random_point(number).params
            end = state(params) if callable(state) else state
            entries += self._course(number, loss, end, self._scores, **options)
        self.count += count
        self.folder.append(entries)
        return self

    def control(self, skill=0.0, state="complete"):
        best, scores = self.results.study.best, self._score("val", 400, skill)[0]
        self.folder.append(
            list(self._course(best.number, lambda _: 2, state, scores, kind="control"))
        )
        return self

    def test(self, skill=None):
        best = self.results.study.best
        metrics, arrays = self._score("test", self.rows, self.skill if skill is None else skill)
        self.folder.write({self.folder.of(best) / TEST_PREDICTIONS: safetensors.numpy.save(arrays)})
        scores = {"metrics": metrics, "baseline": self._score("test", self.rows, None)[0]}
        self.folder.append([{"event": "test", "trial": best.number, **scores}])
        return self

    def amend(self, **values):
        replace(TableManifest.read(self.folder), **values).write(self.folder)
        return self

    @property
    def results(self):
        return TableResults.read(self.folder)


def _label(name, classes):
    if classes is None:
        return Label(name, "number", "missing")
    positive = 1 if len(classes) == 2 else None
    return Label(name, "category", "missing", classes=tuple(classes), positive=positive)


@pytest.fixture
def made_run(tmp_path_factory):
    return lambda *args, **options: MadeRun(tmp_path_factory.mktemp("run"), *args, **options)


@pytest.fixture(scope="session")
def text_of():
    """The words of a page, as a reader sees them."""

    def text_of(page):
        body = re.sub(r"(?s)<(script|style).*?</\1>", "", page)
        return " ".join(unescape(re.sub(r"<[^>]*>", "", body.replace("</td>", " "))).split())

    return text_of


@pytest.fixture(scope="session")
def figures_of():
    """The JSON of a page's figures."""
    pattern = re.compile(r'<script type="application/json">(.*?)</script>')
    return lambda page: list(map(json.loads, pattern.findall(page)))
