"""Several runs side by side, for a person at a terminal."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from feedline.cli.terminal import print_table, say
from feedline.common.formatting import counted, printable, short
from feedline.errors import abridged
from feedline.report.evidence import DETAILED_LABELS
from feedline.report.pairing import Paired, Unpaired, pair, shared_labels
from feedline.sweeps.runs.results import Results
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.training.metrics import MODES


def print_comparison(runs: Sequence[Results]) -> None:
    names = [str(run.folder.path) for run in runs]
    if rows := list(_differing([dict(_leaves(run.settings.to_dict())) for run in runs])):
        print_table(["setting", *names], rows)
    else:
        say("The settings are the same.")
    for run in runs[1:]:
        for difference in _beyond_settings(runs[0], run):
            say(printable(f"{run.folder.path} and {names[0]} differ in {difference}."))
    for title, columns in (
        ("sweep", [_progress(run) for run in runs]),
        ("best parameter", [run.study.best.params if run.study.best else {} for run in runs]),
        ("metric", [_metrics(run) for run in runs]),
    ):
        if keys := dict.fromkeys(key for column in columns for key in column):
            say()
            print_table([title, *names], ([k, *(short(c.get(k)) for c in columns)] for k in keys))
    for run in runs[1:]:
        _print_pairs(runs[0], run)


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _differing(columns: Sequence[Mapping[str, Any]]) -> Iterator[list[str]]:
    """Values are shown as JSON and never rounded, so that different ones look different."""
    for key in sorted({key for column in columns for key in column}):
        cells = [json.dumps(c[key], ensure_ascii=False) if key in c else "-" for c in columns]
        if len(set(cells)) > 1:
            yield [key, *cells]


def _beyond_settings(first: Results, second: Results) -> Iterator[str]:
    if len({r.manifest.source_digest for r in (first, second) if isinstance(r, TableResults)}) > 1:
        yield "their data"
    one, other = first.manifest, second.manifest
    # Each format has its own way to compute an identity.
    is_comparable = (one.workload, one.format) == (other.workload, other.format)
    if is_comparable and one.identity != other.identity:
        # What only one of them has is mostly the names that its code uses, such as `nn`.
        parts = [p for p, digest in one.identity.items() if other.identity.get(p, digest) != digest]
        yield f"their code or its values: {abridged(sorted(parts), 5)}" if parts else "their code"


def _progress(run: Results) -> dict[str, Any]:
    best = run.study.best
    has_ensemble = isinstance(run, TableResults) and run.ensemble
    return {
        "trials": len(run.study.trials),
        "finished": "no" if run.pending else "yes",
        "best by": run.study.metric,
        "metrics of": "the ensemble" if has_ensemble else best and f"trial {best.number}",
    }


def _metrics(run: Results) -> Mapping[str, Any]:
    if isinstance(run, TableResults) and run.ensemble:
        return run.ensemble.metrics
    return run.summary(run.study.best)["metrics"] if run.study.best else {}


def _print_pairs(first: Results, second: Results) -> None:
    names = str(first.folder.path), str(second.folder.path)
    say()
    say(printable(f"{names[1]} against {names[0]}"), "bold")
    if not isinstance(first, TableResults) or not isinstance(second, TableResults):
        say("No paired difference. Only the runs of tables store test predictions.")
        return
    try:
        labels = shared_labels(first, second)
    except Unpaired as reason:
        say(printable(f"No paired difference. {reason}"))
        return
    for label in labels[:DETAILED_LABELS]:
        try:
            _print_paired(label, pair(first, second, label), names)
        except Unpaired as reason:
            say(printable(f"No paired difference for {label!r}. {reason}"))
    if rest := labels[DETAILED_LABELS:]:
        say(f"No paired difference is computed for {counted(len(rest), 'more label')}.")


def _print_paired(label: str, paired: Paired, names: tuple[str, str]) -> None:
    shared = f"{label!r} on the {counted(paired.rows, 'test row')} that both held out"
    if max(paired.held_out) > paired.rows:
        shared += f", of their {paired.held_out[0]:,} and {paired.held_out[1]:,}"
    say(f"{shared}:")
    rows = []
    for metric, difference in paired.difference.items():
        interval = better = "-"
        if ends := paired.intervals.get(metric):
            interval = " to ".join(map(_signed, ends))
            is_clear = ends[0] > 0 or ends[1] < 0
            better = names[(ends[0] > 0) == (MODES[metric] == "max")] if is_clear else "unclear"
        scores = short(paired.first[metric]), short(paired.second[metric])
        rows.append([metric, *scores, _signed(difference), interval, better])
    print_table(["metric", *names, "difference", "95% interval", "better"], rows)
    if not paired.intervals:
        say("  Too few of these rows are known to be independent for an interval.", "dim")
    elif paired.clusters:
        kinds = " and ".join(f"{count:,} {kind}" for kind, count in paired.clusters.items())
        say(printable(f"  The intervals resample {kinds}."), "dim")


def _signed(value: float | None) -> str:
    return f"+{short(value)}" if value and value > 0 else short(value)
