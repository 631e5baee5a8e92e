"""Everything that run folders of formats 1 and 2 need. All other code knows only format 3.

The upgrade happens in memory, so reading a run never changes it. A resume writes `run.json` in
the current format, but the journal only grows, and so keeps its older entries. Those have no
checksum of their own, and the first new entry's covers them.
"""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

FORMAT_VERSION = 3

_MODEL_CLASS = "the code of the model class"
# This is no context variable, since the threads that a trial starts must see it too.
_first_format = FORMAT_VERSION


@contextmanager
def as_begun_in(first_format: int) -> Iterator[None]:
    """Run the user's code of a run that began in this format, so that `fl.encode` can follow it."""
    global _first_format
    outer, _first_format = _first_format, first_format
    try:
        yield
    finally:
        _first_format = outer


def is_in_earlier_run() -> bool:
    """Return whether the code that is running belongs to a run that began before format 3.

    Such a run ranks all of its trials by their best report, whatever they return.
    """
    return _first_format < 3


def prunes_by_steps_alone(first_format: int) -> bool:
    """Return whether the run's pruner compares equal steps, even if they fall inside a pass."""
    return first_format < 3


def halves_by_best_report(first_format: int) -> bool:
    """Return whether ASHA compares the trials' best reports so far, and not their latest."""
    return first_format >= 3


def avoids_running_trials(first_format: int) -> bool:
    """Return whether TPE keeps away from the points of trials that have no result yet."""
    return first_format >= 3


def keeps_its_trials(first_format: int) -> bool:
    """Return whether the run keeps its number of trials when it is resumed with a time alone."""
    return first_format < 3


def follows_script(first_format: int) -> bool:
    """Return whether a run's trials get the global options and module values that its script sets.

    Those of earlier runs did not, and a run's remaining trials must be comparable with the others.
    """
    return first_format >= 3


def seeds_loaders(first_format: int) -> bool:
    """Return whether a loader's default seed follows from the sweep's. In earlier runs it is 0."""
    return first_format >= 3


def upgrade_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `run.json` with today's keys. `format` stays as it was stored."""
    values = {"first_format": values["format"], "code_checksums": {}, "final_fit": False} | values
    values = {"links": {}, "chooses_thresholds": False} | values
    if values["format"] == FORMAT_VERSION:
        return values
    if values.get("workload") == "function":
        return values | {"folders": [], "identity": values["digests"]}
    # Format 1 names no workload, since it had only tables.
    digest = values["class_digest"]
    return values | {
        "workload": "table",
        "folders": ["controls", "encoders"],
        "identity": {} if digest is None else {_MODEL_CLASS: digest},
        "accepted": [],
    }


def upgrade_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a journal's entry with today's keys."""
    return entry | {"kind": "control"} if entry.get("control") else entry


def comparable_identity(
    format: int, workload: str, stored: Mapping[str, str], now: Mapping[str, str], subject: Any
) -> Mapping[str, str]:
    """Return the identity `now`, computed in the way that a run of this format computed `stored`.

    `subject` is the swept function, or the model class if it was given from Python.
    """
    if format == FORMAT_VERSION:
        return now
    if workload == "function":
        from feedline.common.released_identity import function_parts

        # The digests of files that the function imports when it runs are the same in all formats.
        files = {name: now[name] for name in now if name in stored and "the code in " in name}
        return function_parts(**{"the function": subject}) | files
    return {_MODEL_CLASS: class_digest(subject)} if stored else {}


def cause_of_other_data(format: int) -> str:
    """Say how the data of a run of this format may have changed through no act of the user's."""
    if format == FORMAT_VERSION:
        return ""
    return (
        "If these values come from fl.encode, its default split and its reading of some tables "
        "have changed since this run began. Trials on other rows are not comparable, so finish "
        "such a run with the release that began it, or start a new one.\n"
        "If your script calls fl.encode on arrays of several dimensions, do not just accept the "
        "change: fl.encode flattened them when this run began, and now keeps their shape. First "
        "state each flat shape, as in fl.encode(..., inputs={'img': {'type': 'vector', 'shape': "
        "[3072]}, 'age': None}), listing all inputs in their earlier order. Then resume with "
        "accept_changes=True."
    )


def class_digest(model: Any) -> str:
    """Return the digest that formats 1 and 2 stored of a model class. It must never change."""
    return hashlib.sha256(repr(list(_parts(model, model.__module__, set()))).encode()).hexdigest()


def _parts(value: Any, module: str, seen: set[int]) -> Iterator[object]:
    value = getattr(value, "__func__", getattr(value, "fget", value))
    if value is None or isinstance(value, int | float | str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, module, seen)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        yield from _parts(value.co_consts, module, seen)
    elif isinstance(value, type | FunctionType) and value.__module__ == module:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, type):
            members = vars(value).items()
            used = [item for name, item in members if callable(item) or not name.startswith("_")]
            yield from _parts([*value.__bases__, *used], module, seen)
        else:
            found = inspect.getclosurevars(value)
            used = [*found.nonlocals.values(), *dict(sorted(found.globals.items())).values()]
            yield from _parts([value.__code__, value.__defaults__, *used], module, seen)
