"""Damage to a run's text files is an error that names the file, and never another result."""

import re
from pathlib import Path

import pytest

import feedline as fl
from feedline.errors import RunError
from feedline.sweeps.runs.folder import RunFolder

JOURNAL = Path("run/journal.jsonl")


@pytest.fixture
def sweep(project, foreground):
    def sweep(trials=2):
        space, options = {"x": {"int": [1, 3]}}, {"metric": "e", "mode": "min", "sampler": "grid"}
        return fl.sweep(lambda t: t.params["x"] + 0.5, space, out="run", trials=trials, **options)

    return sweep


@pytest.mark.parametrize("path", [JOURNAL, Path("run/run.json")], ids=str)
def test_a_flipped_bit_is_refused_unless_it_only_renames_the_checksum(sweep, path):
    def read():
        folder, entries = RunFolder(Path("run")), []
        folder.read_journal(entries.append)
        return folder.metadata(dict)

    sweep()
    whole, unnoticed = path.read_bytes(), set()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        try:
            read()
        except RunError as error:
            assert str(path) in str(error)  # noqa: PT017
        else:
            unnoticed.add(place)
    key = whole.rindex(b"crc32")
    assert unnoticed <= (set() if path == JOURNAL else set(range(key, key + len('crc32": '))))


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: [*lines[:4], lines[4].replace("2.5", "0.5"), *lines[5:]],
        lambda lines: lines[:4] + lines[5:],
        lambda lines: lines[:4] + lines[3:],
    ],
    ids=["changed", "lost", "repeated"],
)
def test_the_fix_that_a_damaged_journal_names_restores_the_run(sweep, damage):
    whole = sweep().to_dict()
    lines = damage(JOURNAL.read_text().splitlines(keepends=True))
    JOURNAL.write_text("".join(lines))
    for action in (sweep, lambda: fl.Run("run")):
        with pytest.raises(
            RunError, match=r"journal\.jsonl is damaged at line 5.*delete that line"
        ):
            action()
    JOURNAL.write_text("".join(lines[:4]))
    assert sweep().to_dict() == whole


def test_lines_without_checksums_are_read_and_then_covered_by_new_ones(sweep):
    sweep(trials=1)
    JOURNAL.write_text(re.sub(r', "crc32": "\w+"', "", JOURNAL.read_text()))
    assert sweep().trials["e"].to_list() == [1.5, 2.5]
    JOURNAL.write_text(JOURNAL.read_text().replace('"e": 1.5', '"e": 9.5'))
    with pytest.raises(RunError, match="damaged at line 1"):
        fl.Run("run")


@pytest.mark.parametrize("workload", ["table", "function"])
def test_a_damaged_copy_of_the_code_is_not_run(project, command, workload):
    if workload == "table":
        experiment, name = project.experiment(forward="x = x * 1", train={"epochs": 1}), "model.py"
    else:
        experiment, name = "sweep.yaml", "train.py"
        Path(name).write_text("def train(trial):\n    return 2 * 1\n")
        Path(experiment).write_text("function: train.py:train\nsearch: {metric: e, mode: min}")
    command("tune", experiment, "--out", "run", "--trials", 1)
    copy = Path("run/code", name)
    copy.write_text(copy.read_text().replace("* 1", "* 9"))
    for arguments in (["tune", "run", "--trials", 2], ["replay", "run", "--trial", 0]):
        assert f"{copy} is missing, damaged or edited" in command(*arguments, status=2).stderr
    copy.write_text(Path(name).read_text())
    command("tune", "run", "--trials", 2)
