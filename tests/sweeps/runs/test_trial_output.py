"""What a run keeps of each trial besides its metrics: output, files and weights."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import feedline as fl
from feedline.errors import ArgumentError, RunError, WorkFailed
from feedline.sweeps.objective import Objective
from feedline.sweeps.runs.folder import RunFolder, made_for_trial
from feedline.sweeps.runs.study import TrialRecord

OPTIONS = {"metric": "loss", "mode": "min", "out": "run", "sampler": "grid"}
OPTIONS |= {"resources": {"gpus": 0}}
ENGINES = ["local", pytest.param("ray", marks=pytest.mark.ray("ray_instance"))]


def with_weights():
    return sorted({int(path.parent.name) for path in Path("run").glob("trials/*/weights-*")})


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_each_trial_has_its_own_output_and_files(project, command, request, capfd, engine):
    def function(trial):
        if trial.number == 1:
            print("python", "\x1b]0;title\x07")
            print("1%\r\x1b[32m100%\x1b[0m", file=sys.stderr)
            subprocess.run(["printf", r"child \377\n"], check=True)
            print("no line break", end="")
            ctypes.CDLL(None).printf(b", compiled")
            (trial.folder / "checkpoint.safetensors").write_text("mine")
        if trial.number == 3:
            os.write(2, b"last words\n")
            raise ValueError("unlucky")
        return {"loss": trial.number, "size": 7}

    request.getfixturevalue("ray_instance" if engine == "ray" else "preloaded")
    fl.sweep(function, {"x": {"int": [0, 3]}}, engine=engine, jobs=1, **OPTIONS)
    assert sorted(path.name for path in Path("run/trials").iterdir()) == ["1", "3"]
    assert Path("run/trials/1/files/checkpoint.safetensors").read_text() == "mine"
    assert "python \\x1b]0;title\\x07\n1%\r\x1b[32m100%" in capfd.readouterr().err

    shown = command("show", "run", "--trial", 1).stdout
    assert "python \\x1b]0;title\\x07\n100%\nchild \\xff\n" in shown
    assert ("no line break" in shown, ", compiled" in shown) == (True, True)
    assert shown.endswith("Its files are in run/trials/1/files\n")
    assert "last words\n\nTraceback:" in command("show", "run", "--trial", 3).stdout
    as_json = json.loads(command("show", "run", "--trial", 3, "--json").stdout)
    assert (as_json["state"], as_json["output"]) == ("failed", "last words\n")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_compiled_code_may_print_much_while_it_holds_the_gil(project, request, capfd, engine):
    def function(trial):
        if not trial.number:
            ctypes.PyDLL(None).write(1, b"." * (17 << 20), 17 << 20)
        else:
            subprocess.run("echo next > /dev/stderr", shell=True, check=True)
        return 0

    request.getfixturevalue("ray_instance" if engine == "ray" else "preloaded")
    fl.sweep(function, {"x": {"int": [0, 1]}}, engine=engine, jobs=1, **OPTIONS)
    assert capfd.readouterr().err.count("." * 1024) == 17 << 10
    assert Path("run/trials/1/output.txt").read_text() == "next\n"


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_the_last_words_of_a_table_whose_worker_crashes_are_kept(project):
    forward = """
    if self.training and len(x) > 10 and not Path("crashed").exists():
        Path("crashed").touch()
        os.write(2, b"out of luck")
        os._exit(3)
    """
    run = fl.tune(project.experiment(forward=forward, search={"trials": 1}), jobs=1)
    assert (run.path / "trials/0/output.txt").read_text() == "out of luck"


def test_long_output_keeps_its_beginning_and_its_end(tmp_path):
    folder, record = RunFolder(tmp_path), TrialRecord(0, Objective(("loss",), ("min",)), {}, {})
    lines = [f"{number:099}\n" for number in range(40_000)]
    for first in range(0, len(lines), 500):
        folder.add_output(record, "".join(lines[first : first + 500]))
        assert len(folder.output(record)) <= 1 << 20
    head, tail = folder.output(record).split("\n[Some output is left out here.]\n")
    assert ("".join(lines).startswith(head), "".join(lines).endswith(tail)) == (True, True)
    assert (len(head), len(tail) >= 1 << 19) == (1 << 17, True)


def test_show_lists_every_metric(project, command):
    metrics = {"loss": 0.5} | {f"m{number}": number for number in range(22)}
    fl.sweep(lambda trial: metrics, {"x": {"int": [4, 4]}}, **OPTIONS)
    header, row, rest, *_ = command("show", "run").stdout.splitlines()
    assert (header.split()[3:7], row.split()[3:7]) == (
        ["loss", "x", "m0", "m1"],
        ["0.5", "4", "0", "1"],
    )
    assert "2 more metrics" in rest
    assert command("show", "run", "--all").stdout.splitlines()[0].endswith("m21")
    assert "m21" in command("show", "run", "--trial", 0).stdout
    assert "has trials 0 to 0" in command("show", "run", "--trial", 1, status=2).stderr


def test_neither_a_replay_nor_a_fixed_function_touches_a_trials_files(project, foreground):
    def broken(trial):
        with (trial.folder / "log").open("a") as file:
            file.write("once")
        (trial.folder / ".download.partial").touch()
        raise ValueError("unlucky")

    with pytest.raises(WorkFailed):
        fl.sweep(broken, {}, **OPTIONS)
    with pytest.raises(ValueError, match="unlucky"):
        fl.Run("run", function=broken).replay(0)
    with pytest.raises(RunError, match="Nothing was overwritten"):
        fl.sweep(lambda trial: 1, {}, **OPTIONS)
    assert Path("run/trials/0/files/log").read_text() == "once"
    assert Path("run/trials/0/files/.download.partial").exists()


def test_a_machine_without_the_run_folder_makes_none_of_its_own(tmp_path):
    with pytest.raises(WorkFailed, match="all nodes share"):
        made_for_trial(f"{tmp_path}/run/trials/0/files")
    assert list(tmp_path.iterdir()) == []


def test_keep_deletes_the_weights_of_all_but_the_best_as_the_sweep_runs(project, foreground):
    def function(trial):
        trial.track(own={"number": trial.number})
        (trial.folder / "weights-0.safetensors").touch()
        return trial.params["loss"]

    def sweep(**options):
        return fl.sweep(function, {"loss": {"choice": [3, 1, 4, 2, 5, 0]}}, **OPTIONS | options)

    sweep(trials=3)
    assert with_weights() == [0, 1, 2]
    seen = []
    run = sweep(keep=2, callbacks=[lambda *_: seen.append(with_weights())])
    assert (seen[1], with_weights()) == ([1, 3, 4], [1, 5])
    assert (run.state("own"), run.state("own", trial=1)) == ({"number": 5}, {"number": 1})
    assert len(list(Path("run").glob("trials/*/files/weights-0.safetensors"))) == 6
    with pytest.raises(RunError, match="trial 3 was deleted"):
        fl.Run("run").state("own", trial=3)
    with pytest.raises(ArgumentError, match="no trial 6"):
        run.state("own", trial=6)

    # A kill between the journal's entry and the deletion leaves the files behind.
    shutil.copy("run/trials/1/weights-0.safetensors", "run/trials/3")
    sweep(keep=1)
    assert with_weights() == [5]


@pytest.mark.slow
def test_keep_changes_no_ensemble_and_a_longer_sweep_retrains_nothing(project, foreground, capsys):
    rows = [f"{n % 17},{n % 5},{(n % 17 - 8) ** 2 + n % 7}" for n in range(300)]
    Path("data.csv").write_text("\n".join(["a,b,y", *rows]))
    experiment = project.experiment(
        data={"labels": ["y"], "meta": [], "split": "random"},
        train={"optimizer": {"name": "Adam", "lr": 0.1}, "epochs": 6},
        search={"trials": 6, "ensemble": True},
    )
    whole, run = fl.tune(experiment, out="whole"), fl.tune(experiment, out="run", keep=1)
    assert run.to_dict() == whole.to_dict()
    members = {member["trial"] for member in run.ensemble["members"]} | {run.best["number"]}
    assert with_weights() == sorted(members)
    assert 1 < len(members) < 6
    assert run.predict("data.csv").equals(whole.predict("data.csv"))
    longer = fl.tune(experiment, out="run", trials=7)
    assert {member["trial"] for member in longer.ensemble["members"]} <= members | {6}
    assert "trains again" not in capsys.readouterr().err
