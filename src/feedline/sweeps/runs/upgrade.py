"""Everything that run folders of formats 1 and 2 need. All other code knows only format 3.

The upgrade happens in memory, so reading a run never changes it. A resume writes `run.json` in
the current format, but the journal only grows, and so keeps its older entries.
"""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 3

_MODEL_CLASS = "the code of the model class"


def upgrade_manifest(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `run.json` with today's keys. `format` stays as it was stored."""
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
    from feedline.sweeps.runs.released_digests import class_digest, function_parts

    if workload == "function":
        # The digests of files that the function imports when it runs are the same in all formats.
        files = {name: now[name] for name in now if name in stored and "the code in " in name}
        return function_parts(**{"the function": subject}) | files
    return {_MODEL_CLASS: class_digest(subject)} if stored else {}
