"""The results of a sweep, and of `feedline check`, for a person at a terminal."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from feedline.cli.terminal import print_table, say
from feedline.common.formatting import brief_names, counted, printable_output, short
from feedline.sweeps.events import Metrics
from feedline.sweeps.function.results import FunctionResults
from feedline.sweeps.runs.folder import TRACEBACK, RunFolder
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import TrialRecord
from feedline.tabular.encoding.schema import Input, Label, Schema
from feedline.tabular.experiment.ensembling import EnsembleRecord
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.thresholds import describe_decisions
from feedline.tabular.training.findings import Probe, TensorSpec
from feedline.tabular.training.scores import metric_name

_LEADERS = 20
_MOST_METRICS = 20
_WEAKEST_TASKS = 10


def print_leaderboard(results: Results, *, every: bool) -> None:
    records = results.study.leaderboard()
    shown = records if every else records[:_LEADERS]
    names = brief_names(list(dict.fromkeys(name for record in shown for name in record.params)))
    metric, values = results.study.metric, {record: record.metrics for record in shown}
    others = list(dict.fromkeys(n for each in values.values() for n in each if n != metric))
    listed = others if every else others[:_MOST_METRICS]
    print_table(
        ["trial", "state", f"{results.study.unit}s", metric, *names.values(), *listed],
        (
            [
                str(record.number),
                record.outcome,
                str(len(record.history)),
                _validation(record, record.metric),
                *(short(record.params[name]) if name in record.params else "" for name in names),
                *(short(values[record].get(name)) for name in listed),
            ]
            for record in shown
        ),
    )
    if len(shown) < len(records):
        say(f"  and {len(records) - len(shown):,} more, which --all lists")
    if len(listed) < len(others):
        say(f"  and {counted(len(others) - len(listed), 'more metric')}, which --all lists")
    failed = [record for record in records if record.state == "failed"]
    for record in failed if every else failed[:_LEADERS]:
        say()
        say(f"Trial {record.number} failed: {record.error}", "red")
    say()


def print_summary(results: Results) -> None:
    """The best parameters, their metrics beside the baseline's, and what to run next."""
    best, run = results.study.best, shlex.quote(str(results.folder.path))
    states = Counter(record.outcome for record in results.study.trials.values())
    tally = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
    if best is None:
        found = "meets the constraints" if states["infeasible"] else "is complete"
        say(f"No trial {found}{f' ({tally})' if tally else ''}.")
    else:
        epoch = f"{best.unit} {(best.best_index or 0) + 1} of {len(best.history)}"
        when = "as it returned" if best.returned else epoch
        when = f"as the mean of {len(best.repeats) + 1} runs" if best.repeats else when
        trials = counted(len(results.study.trials), "trial")
        say(f"Best by {best.metric}: trial {best.number}, {when}. {trials}: {tally}.", "bold")
        _print_params(best)
        say()
        if isinstance(results, TableResults):
            _print_metrics(results, best)
            if results.ensemble:
                _print_ensemble(results.ensemble)
            if results.final_fit == "complete":
                say("  After these scores, its members were trained once more, on all rows.", "dim")
            elif results.final_fit == "failed":
                say(f"  {results.stand_in}", "red")
            _print_decisions(results)
            _print_tasks(results)
            if results.manifest.experiment.data.choices:
                _print_choices(results)
        else:
            metrics, spread = best.metrics, best.spread
            rows = ([name, _with_spread(metrics, spread, name)] for name in metrics)
            print_table(["metric", "value"], rows)
        if results.study.objective.has_several:
            _print_front(results.study.front)
    say()
    if advice := results.waiting_advice():
        say(advice, "yellow")
        say()
    if results.pending and isinstance(results, FunctionResults) and not results.has_file:
        say(f"{results.pending} to go. If the sweep has stopped, call fl.sweep as before.")
    elif results.pending:
        say(f"{results.pending} to go. If the sweep has stopped, resume it:")
        say(f"  feedline tune {run}")
    elif best is not None:
        say("Next:")
        if isinstance(results, TableResults):
            say(f"  feedline predict {run} DATA --out predictions.csv")
        say(f"  feedline report {run}")


def _print_front(front: Sequence[TrialRecord]) -> None:
    names = front[0].objective.names
    say()
    say(f"The front has {counted(len(front), 'trial')}, which no other beats:", "bold")
    rows = ([str(r.number), *(_validation(r, name) for name in names)] for r in front[:_LEADERS])
    print_table(["trial", *names], rows)
    if len(front) > _LEADERS:
        say(f"  and {len(front) - _LEADERS:,} more, which show --json lists")


def print_trial(record: TrialRecord) -> None:
    say(f"Trial {record.number}: {record.outcome}", "bold")
    _print_params(record)
    if record.history:
        say()
        names = list(dict.fromkeys(name for metrics in record.history for name in metrics))
        print_table(
            [record.unit, *names],
            (
                [str(epoch), *(short(metrics.get(name)) for name in names)]
                for epoch, metrics in enumerate(record.history, 1)
            ),
        )
    if record.error:
        say()
        say(record.error, "red")


def print_output(folder: RunFolder, record: TrialRecord) -> None:
    """What the run has stored of a trial besides its results."""
    trace, files = folder.of(record) / TRACEBACK, Path(folder.users_files(record))
    parts = {
        "Output": folder.output(record),
        "Traceback": folder.read(trace).decode(errors="replace") if trace.is_file() else "",
    }
    for title, text in parts.items():
        if text:
            say()
            say(f"{title}:", "bold")
            say(printable_output(text).rstrip("\n"))
    # Repeats and a command's earlier attempts have folders of their own.
    if found := sorted(files.parent.glob(f"{files.name}*")):
        say()
        paths = (str(folder.path / each.relative_to(folder.root)) for each in found)
        say(f"Its files are in {', '.join(paths)}")


def _print_params(record: TrialRecord) -> None:
    if record.params:
        rows = ([name, short(value)] for name, value in record.params.items())
        print_table(["parameter", "value"], rows)
    if record.user_attrs:
        rows = ([name, short(value)] for name, value in record.user_attrs.items())
        print_table(["attribute", "value"], rows)


def _print_metrics(results: TableResults, best: TrialRecord) -> None:
    baseline, control = results.baseline(), results.study.control
    names = [name.removeprefix("val_") for name in best.history[0] if name.startswith("val_")]

    def column(split: str, metrics: Metrics) -> list[str]:
        return [short(metrics.get(f"{split}_{name}")) for name in names]

    columns = [
        ["metric", *names],
        ["validation", *(_validation(best, f"val_{name}") for name in names)],
    ]
    if control is not None:
        columns.append(["control", *(_validation(control, f"val_{name}") for name in names)])
    columns.append(["baseline", *column("val", baseline)])
    if (test := results.study.test) is not None:
        columns += [["test", *column("test", test)], ["baseline", *column("test", baseline)]]
    header, *rows = zip(*columns, strict=True)
    print_table(header, rows)
    say("  The baseline ignores the inputs.", "dim")
    if control is not None and control.state == "failed":
        say(f"  The control failed: {control.error}", "red")
    elif control is not None:
        say("  The control has the same parameters, and learnt from shuffled labels.", "dim")
    if best.spreads[0]:
        say("  ± is the standard deviation over folds and repeats.", "dim")


def _print_ensemble(ensemble: EnsembleRecord) -> None:
    metrics, weights = ensemble.metrics, ensemble.weights
    members = ", ".join(f"trial {number} ({weight:.0%})" for number, weight in weights.items())
    say()
    say(f"Ensemble, which predict uses: {members}.", "bold")
    names = [name.removeprefix("val_") for name in metrics if name.startswith("val_")]
    columns = [
        ["metric", *names],
        ["validation", *(_with_spread(metrics, ensemble.spread, f"val_{name}") for name in names)],
    ]
    if "test_loss" in metrics:
        columns.append(["test", *(short(metrics.get(f"test_{name}")) for name in names)])
    header, *rows = zip(*columns, strict=True)
    print_table(header, rows)


def _print_decisions(results: TableResults) -> None:
    labels, scored = results.binary_labels, results.ensemble or results.study.best
    if not labels or not scored:
        return
    say()
    for sentence in describe_decisions(labels, results.thresholds):
        say(sentence)
    metrics = (results.study.test or {}) | scored.metrics
    for name in labels:
        recalls = (metric_name(split, results.schema, name, "recall") for split in ("val", "test"))
        if 0 in map(metrics.get, recalls):
            f1 = metric_name("val", results.schema, name, "f1")
            say(
                f"The model never predicts that class of {name!r} where it is true. To have a "
                f"threshold chosen, tune with search.metric: {f1}, or give predict a --threshold.",
                "yellow",
            )


def _print_tasks(results: TableResults) -> None:
    for label, tasks in results.task_metrics.items():
        scored = [task for task in tasks if tasks[task]["roc_auc"] is not None]
        shown = list(tasks)
        if len(tasks) > _MOST_METRICS:
            shown = sorted(scored, key=lambda task: tasks[task]["roc_auc"] or 0)[:_WEAKEST_TASKS]
        say()
        say(f"The metrics of {label!r} are means over its tasks. On the test rows:", "bold")
        names = ["rows", "positives", "roc_auc", "pr_auc", "f1"]
        rows = ([task, *(short(tasks[task][name]) for name in names)] for task in shown)
        print_table(["task", *names], rows)
        if len(shown) < len(tasks):
            say(f"  These are the weakest of {len(tasks):,} tasks. show --json lists all.", "dim")
        if unscored := len(tasks) - len(scored):
            say(f"  The means leave out {counted(unscored, 'task')} without both 0 and 1.", "dim")


def _print_choices(results: TableResults) -> None:
    from feedline.report.choices import HEADER, effects_of, note_for  # It imports Optuna.

    for effect in effects_of(results):
        say()
        say(f"{effect.name}: {effect.verdict}", "bold")
        print_table(HEADER, effect.rows)
    say(f"  {note_for(results)}", "dim")


def _validation(record: TrialRecord, metric: str) -> str:
    """A metric beside the trial's value, with its spread if the trial has several models."""
    return _with_spread(record.metrics, record.spread, metric)


def _with_spread(metrics: Metrics, spreads: Metrics, metric: str) -> str:
    spread = spreads.get(metric)
    return short(metrics.get(metric)) + ("" if spread is None else f" ± {spread:.2g}")


def print_columns(schema: Schema) -> None:
    """Print each column as a model gets it by name."""
    columns: list[Input | Label] = [*schema.inputs.values(), *schema.labels.values()]
    print_table(["column", "role", "type", "dtype", "shape", "codes"], map(_column_row, columns))
    say()


def _column_row(column: Input | Label) -> list[str]:
    size = f"{column.size:,}" if column.form == "category" else ""
    if isinstance(column, Label):
        dtype = "int64" if column.form == "category" else "float32"
        shape = f"[B, {column.size}]" if column.form == "multilabel" else "[B]"
        return [column.name, "label", column.form, dtype, shape, size]
    shape = TensorSpec(column.name, column.shape, column.dtype).batch_shape
    return [column.name, "input", column.type, column.dtype, shape, size]


def print_verdict(probes: Sequence[Probe], advice: str | None) -> None:
    say(f"forward gets {', '.join(map(str, probes[0].inputs))}")
    sizes = [probe.parameters for probe in probes]
    span = f"{min(sizes):,}" + (f" to {max(sizes):,}" if max(sizes) > min(sizes) else "")
    say(f"The model has {span} parameters.")
    say(
        f"Forward, loss, backward and an optimizer step work at "
        f"{counted(len(probes), 'point')} of the search space.",
        "green",
    )
    if advice:
        say(advice)
