"""The error and the CPU time of `feedline tune DATA`, beside boosted trees with their defaults.

    python benchmarks/quality.py FOLDER [--tables adult ...] [--only default ...] [--keep FILE]

FOLDER holds the public tables of TABLES, which docs/performance.md credits. Those of FURTHER run
only if `--tables` names them, and three of them come with scikit-learn. A random quarter of each
table's rows is held out from everyone, so feedline gets `--split random`. All get the columns that
feedline takes as inputs.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

from feedline.common.usercode import Code
from feedline.tabular.encoding.reading.source import open_reader
from feedline.tabular.encoding.spec import DataSpec
from feedline.tabular.encoding.survey import infer
from feedline.tabular.experiment.results import TableResults

TABLES = {
    "adult.csv": "class",
    "traffic.csv": "traffic_volume",
    "bike.csv": "cnt",
    "cpu-act.arff": "usr",
    "kin8nm.arff": "y",
    "phoneme.csv": "6",
    "winequality-white.csv": "quality",
    "abalone.csv": "9",
    "bank-additional.csv": "y",
    "splice.csv": "junction",
    "credit-g.arff": "class",
    "titanic.csv": "Survived",
    "vehicle.csv": "Class",
    "energy.csv": "Heating Load",
    "auto-mpg.data": "mpg",
}
BUNDLED = {
    "diabetes.csv": load_diabetes,
    "cancer.csv": load_breast_cancer,
    "digits.csv": load_digits,
}
FURTHER = dict.fromkeys(BUNDLED, "target") | {"parkinsons_updrs.data": "total_UPDRS"}
LABELS = TABLES | FURTHER
SECOND_LABELS = {"Cooling Load", "motor_UPDRS"}


@dataclass(frozen=True)
class Task:
    train: pl.DataFrame
    held_out: pl.DataFrame
    label: str
    types: dict[str, str]
    """The type of each input."""
    classes: list[str] | None

    @classmethod
    def read(cls, path, seed):
        label = LABELS[path.name]
        spec, _ = infer(DataSpec(labels=[label], split="random"), source=path, code=Code())
        types = {name: c.type for name, c in spec.inputs.items() if name not in SECOND_LABELS}
        chunks = open_reader(path, spec.read, {label: ""}).chunks([*types, label], lambda _: {})
        frame = pl.concat(chunk.frame for chunk in chunks).cast(pl.String)
        is_class = spec.labels[label].type == "category"
        strata = frame[label].to_list() if is_class else None
        rows = train_test_split(
            np.arange(len(frame)), test_size=0.25, random_state=seed, stratify=strata
        )
        classes = sorted(set(strata)) if is_class else None
        return cls(frame[rows[0]], frame[rows[1]], label, types, classes)

    @classmethod
    def named(cls, name, folder, seed):
        if name not in BUNDLED:
            return cls.read(folder / name, seed)
        with tempfile.TemporaryDirectory() as temporary:
            BUNDLED[name](as_frame=True).frame.to_csv(Path(temporary, name), index=False)
            return cls.read(Path(temporary, name), seed)

    def truth(self, frame):
        values = frame[self.label]
        return (values if self.classes else values.cast(pl.Float64)).to_numpy()

    def error(self, predicted):
        """RMSE for a number, 1 - AUC for two classes, and log loss for more."""
        truth = self.truth(self.held_out)
        if not self.classes:
            return root_mean_squared_error(truth, predicted)
        if len(self.classes) == 2:
            return 1 - roc_auc_score(truth == self.classes[1], predicted[:, 1])
        return log_loss(truth, predicted / predicted.sum(1, keepdims=True), labels=self.classes)

    def for_trees(self):
        """The training and the held-out inputs, with dates and sequences in their parts."""
        whole, columns = pl.concat([self.train, self.held_out]).to_pandas(), {}
        for name, kind in self.types.items():
            cells = whole[name]
            if kind == "number":
                columns[name] = pd.to_numeric(cells, errors="coerce")
            elif kind == "date":
                dates = pd.to_datetime(cells)
                columns[name] = (dates - dates.min()).dt.total_seconds()
                parts = ("day_of_year", "day_of_week", "hour")
                columns |= {f"{name} {part}": getattr(dates.dt, part) for part in parts}
            elif kind == "sequence":
                places = range(cells.str.len().max())
                columns |= {f"{name} {i}": cells.str[i].astype("category") for i in places}
            else:
                columns[name] = cells.fillna("").astype("category")
        frame = pd.DataFrame(columns)
        return frame[: len(self.train)], frame[len(self.train) :]


def trees(task, classifier, regressor):
    train, held_out = task.for_trees()
    began = time.process_time()
    model = (classifier if task.classes else regressor)(train).fit(train, task.truth(task.train))
    seconds = time.process_time() - began
    predicted = (model.predict_proba if task.classes else model.predict)(held_out)
    return {"error": task.error(predicted), "seconds": seconds}


def catboost(task):
    from catboost import CatBoostClassifier, CatBoostRegressor

    def of(kind):
        return lambda frame: kind(
            cat_features=list(frame.select_dtypes("category")),
            verbose=False,
            allow_writing_files=False,
        )

    return trees(task, of(CatBoostClassifier), of(CatBoostRegressor))


def sklearn(task):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    return trees(
        task,
        lambda _: HistGradientBoostingClassifier(random_state=0),
        lambda _: HistGradientBoostingRegressor(random_state=0),
    )


def tuned(task, **sections):
    """The errors of a whole `feedline tune` from a cold cache, and its CPU seconds."""
    import feedline as fl

    def error(run):
        frame = fl.Run(run).predict(task.held_out.drop(task.label))
        if task.classes:
            return task.error(frame[[f"{task.label}_{name}" for name in task.classes]].to_numpy())
        return task.error(frame[task.label].to_numpy())

    with tempfile.TemporaryDirectory() as folder:
        task.train.write_csv(Path(folder, "train.csv"))
        experiment = {"data": {"path": "train.csv", "labels": [task.label]}, **sections}
        Path(folder, "experiment.json").write_text(json.dumps(experiment))
        command = [sys.executable, "-m", "feedline", "tune", "experiment.json", "--out", "run"]
        command += ["--split", "random"]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        cold = ["env", f"FEEDLINE_CACHE={folder}/cache"]
        if (done := subprocess.run([*cold, *command], cwd=folder, capture_output=True)).returncode:
            sys.exit(done.stderr.decode())
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        outcome = {"error": error(Path(folder, "run")), "seconds": seconds}
        with mock.patch.object(TableResults, "final_fit", None):
            return outcome | {"fold models' error": error(Path(folder, "run"))}


CONTESTANTS = {
    "catboost": catboost,
    "sklearn": sklearn,
    "mlp": lambda task: tuned(task, model={"class": "mlp"}),
    "default": tuned,
}


def print_table(results):
    def ratios(name, key="error"):
        return [row[name][key] / row["catboost"]["error"] for row in results.values()]

    ran = [name for name in list(CONTESTANTS)[1:] if all(name in row for row in results.values())]
    columns = {f"{name} error": ratios(name) for name in ran}
    columns["without the final fit"] = ratios("default", "fold models' error")
    print("| table | CatBoost's error |", " | ".join(columns), "| default CPU s | CatBoost's |")
    for index, (table, row) in enumerate(results.items()):
        cells = " | ".join(f"{values[index]:.2f}" for values in columns.values())
        seconds = f"{row['default']['seconds']:.0f} | {row['catboost']['seconds']:.0f}"
        print(f"| {table} | {row['catboost']['error']:.4g} | {cells} | {seconds} |")
    means = " | ".join(f"{statistics.geometric_mean(values):.3f}" for values in columns.values())
    print(f"| geometric mean | | {means} | | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", default=[Path(name).stem for name in TABLES])
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--seed", type=int, default=0, help="Decides the held-out rows.")
    parser.add_argument("--keep", type=Path, help="A JSON file that collects results across calls.")
    options = parser.parse_args()
    results = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    for path in (Path(name) for name in LABELS if Path(name).stem in options.tables):
        task = Task.named(path.name, options.folder, options.seed)
        for name in options.only:
            results.setdefault(path.stem, {})[name] = outcome = CONTESTANTS[name](task)
            seconds = outcome["seconds"]
            print(f"{path.stem}, {name}: {outcome['error']:.4g}, {seconds:.1f} s", file=sys.stderr)
            if options.keep:
                options.keep.write_text(json.dumps(results))
    if all({"catboost", "default"} <= row.keys() for row in results.values()):
        print_table(results)


if __name__ == "__main__":
    main()
