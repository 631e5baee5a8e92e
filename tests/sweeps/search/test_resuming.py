import errno
import os
import shutil
from pathlib import Path

import pytest

import feedline as fl
from feedline.errors import RunError, WorkFailed
from feedline.sweeps.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("foreground")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new, 1))


def test_more_trials_extend_a_finished_sweep(project, foreground):
    experiment = project.experiment()
    fl.tune(experiment, out="run", trials=2)
    extended = fl.tune("run", trials=5)
    assert [job.payload.configs[0].number for job in foreground.history] == [0, 1, 2, 3, 4]
    assert extended.to_dict() == fl.tune(experiment, out="whole", trials=5).to_dict()


def test_a_finished_sweep_is_left_as_it_is(project):
    experiment = project.experiment()
    before = contents(fl.tune(experiment, out="run").path)
    assert contents(fl.tune(experiment, out="run").path) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (("data.csv", "red", "green"), "the data"),
        (("model.py", "0.1", "0.2"), "the code in model.py"),
        (("layers.py", "2", "3"), "the code in layers.py"),
        (("experiment.yaml", '"epochs": 3', '"epochs": 4'), "train.epochs"),
    ],
)
def test_a_change_is_refused_by_name_and_nothing_is_overwritten(project, change, named):
    Path("layers.py").write_text("SCALE = 2\n")
    experiment = project.experiment(forward="import layers", search={"trials": 1})
    fl.tune(experiment, out="run")
    before = contents("run")
    edit(*change)
    with pytest.raises(RunError, match=f"What changed:\n.*{named}"):
        fl.tune(experiment, out="run", trials=2)
    assert contents("run") == before


def test_resources_and_the_place_of_the_data_may_change(project):
    fl.tune(project.experiment(), out="run", trials=1)
    shutil.move("data.csv", "moved.csv")
    experiment = project.experiment(data={"path": "moved.csv"}, resources={"cpus": 2})
    assert len(fl.tune(experiment, out="run").trials) == 3


def test_a_folder_with_other_things_in_it_is_refused(project):
    Path("mine/code").mkdir(parents=True)
    with pytest.raises(RunError, match="exists and is no run folder"):
        fl.tune(project.experiment(), out="mine")
    assert Path("mine/code").exists()


def test_a_folder_in_use_is_refused_at_once(project):
    with RunFolder(Path("run")).locked():
        refused = project.run("tune", project.experiment(), "--out", "run", status=2)
    assert "in use by another sweep" in refused.stderr


def test_a_sweep_that_cannot_begin_leaves_no_folder(project):
    with pytest.raises(fl.FeedlineError, match="no such thing"):
        fl.tune(project.experiment(forward="raise KeyError('no such thing')"), out="run")
    assert not Path("run").exists()


def test_an_entry_that_was_cut_short_is_ignored_and_a_damaged_one_named(project):
    experiment = project.experiment()
    whole = fl.tune(experiment, out="run").to_dict()
    journal = Path("run/journal.jsonl")
    os.truncate(journal, journal.stat().st_size * 2 // 3)
    assert "unfinished" in fl.Run("run").trials["state"] or len(fl.Run("run").trials) < 3
    assert fl.tune(experiment, out="run").to_dict() == whole
    edit(journal, '"epoch", ', "")
    with pytest.raises(RunError, match=r"journal\.jsonl is damaged at line 2"):
        fl.Run("run")


@pytest.mark.slow
def test_a_full_disk_at_any_write_loses_nothing_that_was_complete(project, monkeypatch):
    experiment = project.experiment(search={"trials": 2})
    whole = fl.tune(experiment, out="whole").to_dict()
    fsync, allowed = os.fsync, [0]

    def fsync_until_full(descriptor):
        allowed[0] -= 1
        if allowed[0] < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_until_full)
    writes = sum(path.suffix in (".json", ".safetensors") for path in contents("whole"))
    for room in range(writes):
        allowed[0] = room
        with pytest.raises(WorkFailed, match=r"No space left on device.*resume"):
            fl.tune(experiment, out=f"run{room}")
        allowed[0] = writes
        assert fl.tune(experiment, out=f"run{room}").to_dict() == whole
