"""What a run notices of the files that its datasets name and its trials read."""

import argparse
import gzip
import importlib
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path

import file_datasets
import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from file_datasets import Arrayed, Computed, Framed, Listed, Named, total, write_data

import feedline as fl
from feedline.errors import RunError, WorkFailed
from feedline.sweeps.runs import file_digests

KINDS = [Named, Framed, Arrayed, Computed, Listed]
RECORD = Path("run/files.jsonl.gz")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def sweep(function, trials, options=None, **parameters):
    options = {"metric": "loss", "mode": "min", "out": "run", "jobs": 1} | (options or {})
    with fl.with_parameters(function, **parameters) as bound:
        return fl.sweep(bound, {"x": {"uniform": [0, 1]}}, trials=trials, quiet=True, **options)


def refused(change):
    return pytest.raises(RunError, match=rf"What changed:\n(  .*\n)*  {change}")


def copy(source, target):
    """The files get new times, as with `cp -r`."""
    return shutil.copytree(source, target, copy_function=shutil.copyfile)


@pytest.mark.parametrize("kind", KINDS)
def test_an_edited_file_is_refused_until_it_is_accepted(foreground, kind):
    data = kind(write_data("data"))
    sweep(total, 1, data=data)
    Path("data/dog/3.txt").write_text("7")
    with refused(r"the file data/dog/3.txt \(edited\)"):
        sweep(total, 2, data=data)
    Path("data/dog/3.txt").write_text("3")
    sweep(total, 2, data=data)
    Path("data/dog/3.txt").write_text("7")
    sweep(total, 3, {"accept_changes": True}, data=data)
    assert sweep(total, 4, data=data).trials.sort("number")["loss"].to_list() == [6, 6, 10, 10]


@pytest.mark.parametrize("kind", KINDS)
def test_a_removed_file_is_refused(foreground, kind):
    data = kind(write_data("data"))
    sweep(total, 1, data=data)
    Path("data/cat/2.txt").unlink()
    with refused(r"the file data/cat/2.txt \(it is missing\)"):
        sweep(total, 2, data=data)


class Compiled:
    """Opens its files in C, as h5py and OpenCV do."""

    def __init__(self, *paths):
        self.paths, self.settings = list(paths), {"results": "results.csv"}

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return pa.OSFile(self.paths[index]).size()


def over_given(trial, data):
    return data[0]


def over_own(trial, loader, count):
    return next(iter(loader(Compiled(*(f"{n}.h5" for n in range(count))), 1))).item()


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (over_given, {"data": Compiled("0.h5")}),
        (over_own, {"loader": fl.Loader, "count": 1}),
        (over_own, {"loader": torch.utils.data.DataLoader, "count": 1001}),
    ],
)
def test_a_file_that_a_dataset_names_counts_whoever_builds_the_dataset_and_opens_the_file(
    foreground, function, parameters
):
    Path("0.h5").write_text("0")
    sweep(function, 1, **parameters)
    Path("0.h5").write_text("00")
    with refused(r"the file 0.h5 \(edited\)"):
        sweep(function, 2, **parameters)


def test_what_h5py_reads_counts_and_what_it_writes_does_not(foreground):
    def write(value):
        with h5py.File("data.h5", "w") as file:
            file["value"] = value

    def function(trial):
        with h5py.File("data.h5") as data, h5py.File("log.h5", "a") as log:
            log[str(trial.number)] = value = data["value"][()]
        with h5py.File("last.h5", mode="w") as last:
            last["number"] = trial.number
        return value

    write(1.0)
    for trials in (2, 3):
        assert len(sweep(function, trials).trials) == trials
    write(2.0)
    with refused(r"the file data.h5 \(edited\)"):
        sweep(function, 4)


def test_the_outputs_that_a_trials_own_dataset_names_do_not_count(foreground):
    Path("0.h5").touch()
    for trials in (1, 2):
        Path("results.csv").write_text("x" * trials)
        assert len(sweep(over_own, trials, loader=fl.Loader, count=1).trials) == trials


def test_a_file_that_is_added_to_a_listed_folder_is_refused(foreground):
    data = Listed(write_data("data"))
    sweep(total, 1, data=data)
    Path("data/cat/.DS_Store").touch()
    sweep(total, 2, data=data)
    Path("data/cat/9.txt").write_text("9")
    with refused(r"the file data/cat/9.txt \(added\)"):
        sweep(total, 3, data=data)


@pytest.mark.parametrize("is_absolute", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_elsewhere_is_accepted_and_other_data_is_not(foreground, kind, is_absolute):
    here = Path.cwd() if is_absolute else Path()
    sweep(total, 1, data=kind(write_data(here / "data")))
    (copy("data", here / "other/data") / "dog/1.txt").write_text("5")
    with refused(r"the file other/data/dog/1.txt \(edited\)"):
        sweep(total, 2, data=kind(here / "other/data"))
    copy("data", "a/longer/name")
    shutil.rmtree("data")
    sweep(total, 2, data=kind(here / "a/longer/name"))
    Path("a/longer/name/cat/0.txt").write_text("5")
    with refused(r"the file a/longer/name/cat/0.txt \(edited\)"):
        sweep(total, 3, data=kind(here / "a/longer/name"))


def test_one_folder_may_move_while_another_stays_but_no_class_may_be_renamed(foreground):
    def both(trial, train, held_out):
        return total(trial, train) + total(trial, held_out)

    held_out = Named(write_data(Path("data/test").absolute()))
    sweep(both, 1, train=Named(write_data(Path("data/train").absolute())), held_out=held_out)
    train = copy("data/train", Path("fast/train").absolute())
    sweep(both, 2, train=Named(train), held_out=held_out)
    data = Named(train)
    (train / "cat").rename(train / "bird")
    data.samples = [(path.replace("/cat/", "/bird/"), label) for path, label in data.samples]
    with refused("train"):
        sweep(both, 3, train=data, held_out=held_out)


def test_a_path_that_leads_to_nothing_compared_is_an_ordinary_value(foreground):
    def length(trial, path):
        return len(path)

    sweep(length, 1, path=str(write_data("a").absolute()))
    with refused("path"):
        sweep(length, 2, path=str(write_data("bb").absolute()))


def test_a_whole_project_may_be_copied(foreground, monkeypatch):
    def opens(trial):
        return total(trial, Listed("data")) + total(trial, Computed(os.environ["SCRATCH"]))

    write_data("data")
    monkeypatch.setenv("SCRATCH", str(write_data("../job-1").resolve()))
    sweep(opens, 1)
    monkeypatch.setenv("SCRATCH", str(copy("../job-1", Path("../job-2").resolve())))
    monkeypatch.chdir(copy(".", Path("../copy").resolve()))
    shutil.rmtree("../job-1")
    Path("../project/data/cat/0.txt").write_text("1")
    sweep(opens, 2)
    Path("data/cat/0.txt").write_text("1")
    with refused("the file data/cat/0.txt"):
        sweep(opens, 3)


def test_a_mapped_array_counts_by_its_file(foreground):
    def mapped(folder, values):
        Path(folder).mkdir()
        np.save(f"{folder}/x.npy", values)
        return np.load(f"{folder}/x.npy", mmap_mode="r")

    def first(trial):
        return rows[0]

    options = {"metric": "loss", "mode": "min", "out": "run"}
    rows = mapped("a", [1, 2])
    fl.sweep(first, {}, trials=1, **options)
    rows = mapped("b", [1, 2])
    fl.sweep(first, {}, trials=2, **options)
    rows = mapped("c", [1, 3])
    with refused("the file c/x.npy"):
        fl.sweep(first, {}, trials=3, **options)


def test_a_table_and_shards_are_known_by_themselves_wherever_they_are(foreground):
    def first(trial, table, shards):
        return int(table[0]["x"]) + int(shards[0]["x"])

    def opened(folder):
        return {
            "table": fl.Table.open(f"{folder}/table"),
            "shards": fl.Shards(f"{folder}/*.parquet"),
        }

    Path("data").mkdir()
    fl.Table({"x": [1, 2]}).save("data/table")
    pl.DataFrame({"x": [1, 2]}).write_parquet("data/0.parquet")
    sweep(first, 1, **opened("data"))
    copy("data", "copy")
    shutil.rmtree("data")
    assert sweep(first, 2, **opened("copy")).trials["loss"].to_list() == [2, 2]


def test_the_files_behind_cached_rows_count_and_the_store_does_not(foreground):
    def cached():
        return fl.cached(Computed("data"), static=True, folder="store")

    write_data("data")
    total(None, cached())
    sweep(total, 1, data=cached())
    shutil.rmtree("store")
    sweep(total, 1, data=cached())
    Path("data/dog/1.txt").write_text("7")
    with refused("the file data/dog/1.txt"):
        sweep(total, 2, data=cached())


def test_the_outputs_of_the_trials_and_of_the_script_cause_no_refusal(foreground):
    data = Listed(write_data("data"))
    data.settings = settings = {"log": "log.txt", "results": "results.json", "own": "script.txt"}
    Path("log.txt").touch()
    torch.save({}, "last.pt")
    Path("logs/version_0").mkdir(parents=True)
    with closing(sqlite3.connect("tracker.db")) as tracker:
        tracker.execute("create table earlier (loss)")
    with closing(logging.FileHandler("script.txt")) as handler:
        for trials in (2, 3, 4):
            print(trials, file=handler.stream, flush=True)
            Path("results.json").write_text(str(trials))
            Path(f"slurm-{trials}.out").touch()
            run = sweep(file_datasets.with_outputs, trials, data=data, settings=settings)
            assert run.trials["loss"].to_list() == [8] * trials
            Path("data/cat/cache.npy").unlink()
    Path("data/cat/0.txt").write_text("1")
    with refused("the file data/cat/0.txt"):
        sweep(file_datasets.with_outputs, 5, data=data, settings=settings)


WRITERS = {
    "csv": lambda path, rows: pl.DataFrame({"x": range(rows)}).write_csv(file=path),
    "sink": lambda path, rows: pl.LazyFrame({"x": range(rows)}).sink_parquet(Path(path)),
    "arrow": lambda path, rows: pq.write_table(pa.table({"x": range(rows)}), path),
    "traced": lambda path, rows: traced(rows).save(path),
}


def traced(rows):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and still used.
        return torch.jit.trace(torch.nn.Linear(1, rows), torch.ones(1))


def rewrites(trial, write):
    Path("results").read_bytes()
    write("results", 2 + trial.number)
    return 1


@pytest.mark.parametrize("writer", WRITERS)
def test_a_trial_may_overwrite_with_compiled_code_what_it_has_read(foreground, writer):
    Path("results").write_text("earlier")
    for trials in (2, 3):
        assert len(sweep(rewrites, trials, write=WRITERS[writer]).trials) == trials


def test_a_file_that_trials_overwrite_unseen_stops_the_sweep_only_once(foreground):
    def write(path, rows):
        subprocess.run(f"seq {rows} > {path}", shell=True, check=True)

    Path("results").write_text("earlier")
    with pytest.raises(WorkFailed, match=r"the file results(.|\n)*if your trials write that file"):
        sweep(rewrites, 3, write=write)
    assert len(sweep(rewrites, 3, {"accept_changes": True}, write=write).trials) == 3
    assert len(sweep(rewrites, 4, write=write).trials) == 4


def test_what_a_trial_writes_just_before_a_kill_causes_no_refusal(foreground, monkeypatch):
    def train(trial):
        list(Path("saved").iterdir())
        Path("results").read_text()
        trial.report(loss=1)
        Path("saved/weights").touch()
        Path("results").write_text("later")
        if os.environ["KILLS"]:
            raise KeyboardInterrupt

    Path("saved").mkdir()
    Path("results").touch()
    monkeypatch.setenv("KILLS", "yes")
    with pytest.raises(KeyboardInterrupt):
        sweep(train, 1)
    monkeypatch.setenv("KILLS", "")
    assert sweep(train, 1).trials["state"].to_list() == ["complete"]


def test_the_removal_of_the_last_file_is_accepted_for_good(foreground):
    def train(trial):
        return len(Path("extra").read_text()) if Path("extra").exists() else 0

    Path("extra").touch()
    sweep(train, 1)
    Path("extra").unlink()
    sweep(train, 2, {"accept_changes": True})
    assert len(sweep(train, 3).trials) == 3


def test_a_script_that_its_trials_copy_counts_as_code_and_not_as_data(foreground, monkeypatch):
    source = (
        "import shutil\ndef train(trial):\n    shutil.copy(__file__, 'kept.py')\n    return 1\n"
    )
    Path("copying.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "copying", raising=False)
    train = importlib.import_module("copying").train
    sweep(train, 1)
    Path("copying.py").write_text(f"{source}# A comment.\n")
    assert len(sweep(train, 2).trials) == 2


@pytest.mark.parametrize(
    ("kind", "name"), [(Named, "cat/0.txt"), (Computed, "cat/0.txt"), (Listed, "cat/00.txt")]
)
def test_a_change_while_the_sweep_runs_stops_it_and_no_result_has_seen_it(foreground, kind, name):
    def edit(trial, metrics):
        Path("data", name).write_text("9")

    data = kind(write_data("data"))
    with pytest.raises(WorkFailed, match=f"while the sweep ran.*\n  the file data/{name}"):
        sweep(total, 3, {"callbacks": [edit]}, data=data)
    with refused(f"the file data/{name}"):
        sweep(total, 3, data=data)
    shutil.rmtree("data")
    write_data("data")
    assert sweep(total, 3, data=data).trials["loss"].to_list() == [6, 6, 6]


def test_a_file_that_is_only_touched_stops_nothing(foreground):
    options = {"callbacks": [lambda trial, metrics: Path("data/cat/0.txt").write_text("0")]}
    assert len(sweep(total, 3, options, data=Computed(write_data("data"))).trials) == 3


def test_many_files_take_little_room_and_a_change_is_still_named(foreground, monkeypatch):
    monkeypatch.setattr(file_digests, "_GROUPS", 8)
    monkeypatch.setattr(file_digests, "_BYTES_AT_ONCE", 0)  # So a thread hashes them.
    monkeypatch.setattr(file_digests, "_SECONDS_TO_FINISH", 60)
    data = Named(write_data(Path("data").absolute(), 1200))
    sweep(total, 1, data=data)
    assert RECORD.stat().st_size < 3000
    Path("data/dog/777.txt").write_text("0")
    with refused(r"the file data/dog/777.txt \(edited\)"):
        sweep(total, 2, data=data)
    Path("data/dog/777.txt").unlink()
    with refused(r"the file \S+/data/dog/777.txt \(it is missing\)"):
        sweep(total, 2, data=data)
    shutil.rmtree("data")
    assert len(sweep(total, 2, data=Named(write_data(Path("copy").absolute(), 1200))).trials) == 2


def test_content_that_was_never_hashed_is_compared_with_the_original(foreground, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_digests.Hasher, "add", lambda *arguments: None)
        sweep(total, 1, data=Named(write_data("data")))
    copy("data", "copy")
    Path("data").rename("gone")
    with refused("the file copy/cat/0.txt .*had not hashed its content"):
        sweep(total, 2, data=Named("copy"))
    Path("gone").rename("data")
    sweep(total, 2, data=Named("copy"))


def test_a_record_may_be_cut_but_not_damaged(foreground):
    data = Computed(write_data("data"))
    sweep(total, 1, data=data)
    RECORD.write_bytes((content := RECORD.read_bytes()) + content[:30])
    sweep(total, 2, data=data)
    RECORD.write_bytes(content[:-8] + bytes(8))
    with pytest.raises(RunError, match=r"files\.jsonl\.gz is damaged"):
        sweep(total, 3, data=data)


@pytest.mark.parametrize("kind", [Named, Listed])
@pytest.mark.parametrize("mode", [0o700, 0o755])
def test_the_record_shows_no_private_name_and_no_secret(foreground, kind, mode):
    data = kind(write_data("data"))
    data.key = "/k7MDENG/bPxRfiCY"
    for path in Path("data").glob("*"):
        path.chmod(mode)
    Path("data").chmod(0o755)
    sweep(total, 1, data=data)
    assert data.key.encode() not in gzip.decompress(RECORD.read_bytes())
    assert RECORD.stat().st_mode & 0o044 == Path("run/run.json").stat().st_mode & 0o044 & mode


def test_a_replay_warns_of_an_edited_file(foreground, capsys):
    data = Computed(write_data("data"))
    sweep(total, 1, data=data)
    Path("data/cat/0.txt").write_text("1")
    with fl.with_parameters(total, data=data) as bound:
        fl.Run("run", function=bound).replay(0)
    assert "changes to the file data/cat/0.txt" in capsys.readouterr().err


def test_arguments_that_the_function_cannot_read_may_change(foreground):
    def train(trial, args):
        return scaled(2, options=args)

    sweep(train, 1, args=argparse.Namespace(rate=0.1, trials=1))
    sweep(train, 2, args=argparse.Namespace(rate=0.1, trials=2, jobs=4))
    with refused("args.rate"):
        sweep(train, 3, args=argparse.Namespace(rate=0.2, trials=3))


def scaled(value, options):
    return value * options.rate


def test_a_file_that_a_tables_model_reads_counts(project, foreground):
    (scale := Path("scale.txt").absolute()).write_text("1")
    forward = f"x = x * float(Path({str(scale)!r}).read_text())"
    experiment = project.experiment(forward=forward, train={"epochs": 1})
    fl.tune(experiment, out="run", trials=1)
    scale.write_text("2")
    with refused("the file scale.txt"):
        fl.tune(experiment, out="run", trials=2)
    scale.write_text("1")
    assert len(fl.tune(experiment, out="run", trials=2).trials) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", ["local", pytest.param("ray", marks=pytest.mark.ray("ray_instance"))]
)
def test_what_a_trials_children_read_counts(engine, request):
    request.getfixturevalue("ray_instance" if engine == "ray" else "preloaded")
    data = {name: Computed(write_data(name)) for name in ("forked", "spawned")}
    options = {"engine": engine, "resources": {"gpus": 0}}
    assert sweep(file_datasets.in_children, 1, options, **data).best["metrics"]["loss"] == 12
    for name in data:
        Path(name, "dog/3.txt").write_text("0")
    with refused("the file forked/dog/3.txt.*\n  the file spawned/dog/3.txt"):
        sweep(file_datasets.in_children, 2, options, **data)


@pytest.mark.slow
def test_what_another_rank_reads_counts(preloaded):
    data, options = Computed(write_data("data")), {"resources": {"gpus": 0, "workers": 2}}
    sweep(file_datasets.on_the_last_rank, 1, options, data=data)
    Path("data/dog/3.txt").write_text("0")
    with refused("the file data/dog/3.txt"):
        sweep(file_datasets.on_the_last_rank, 2, options, data=data)


def test_a_file_that_a_trial_beside_this_one_writes_stops_nothing(foreground):
    def train(trial):
        Path("shared.txt").read_text()
        trial.report(loss=1)
        trial.report(loss=0)

    def write_unannounced(trial, metrics):
        if trial["number"] == 0 and Path("shared.txt").read_text() == "":
            Path("shared.txt").write_text("written")
            foreground._backend._groups[1].worker._files.on_write(str(Path.cwd() / "shared.txt"))

    Path("shared.txt").touch()
    foreground.jobs = 2
    run = sweep(train, 3, {"callbacks": [write_unannounced], "pruner": "none"})
    assert [len(trial["history"]) for trial in run.to_dict()["trials"]] == [2, 2, 2]
