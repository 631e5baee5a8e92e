"""Sweeps of real programs."""

import json
import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from preloading import FRESH_PYTHON

import feedline as fl
from feedline.errors import RunError, WorkFailed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

ENGINES = ["local", pytest.param("ray", marks=pytest.mark.ray("ray_instance"))]
# Its children are a plain one, and a daemon that is deaf to SIGTERM if there is a file `deaf`.
TREE = """
import os, signal, sys, time
number, loss = sys.argv[1], float(sys.argv[2])
ready, done = os.pipe()
if os.fork() == 0:
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        if os.path.exists("deaf") and loss:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open(f"pid-{number}-{os.getpid()}", "w").close()
    os.close(done)
    time.sleep(600)
os.close(done)
os.read(ready, 1)
open(f"pid-{number}-{os.getpid()}", "w").close()
print(f"loss={loss}")
if loss:
    time.sleep(600)
print(f"loss={loss}")
"""


def experiment(script, arguments="", params=None, **search):
    Path("train.py").write_text(script)
    return {
        "command": f"{FRESH_PYTHON} train.py {arguments}",
        "metrics": {"loss": r"loss=(\S+)"},
        "params": params or {},
        "search": {"sampler": "grid", **search},
        "resources": {"gpus": 0},
    }


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def survivors():
    pids = {int(path.name.rpartition("-")[2]) for path in Path().glob("pid-*")}
    found = psutil.process_iter(["status"])
    return [each for each in found if each.pid in pids and each.info["status"] != "zombie"]


def test_each_value_arrives_as_one_argument_and_no_shell_sees_it(foreground, command):
    values = ["a b", 'it\'s "x"', "; touch hacked", "$(touch hacked) {x} *", "", 1e-5, [1, "é"]]
    script = """
import json, os, sys
open(sys.argv[-1] + "/arguments", "w").write(json.dumps([*sys.argv[1:-1], os.getcwd()]))
print("loss=1")
"""
    settings = experiment(
        script, "{x} '--x={x} {trial.number}' {trial.folder}", {"x": {"choice": values}}
    )
    Path("sub").mkdir()
    Path("train.py").rename("sub/train.py")
    Path("sub/sweep.yaml").write_text(json.dumps(settings))
    command("check", "sub/sweep.yaml")
    command("tune", "sub/sweep.yaml")
    for number, text in enumerate([*values[:5], "1e-05", '[1, "é"]']):
        found = json.loads(Path(f"runs/sweep/trials/{number}/files/arguments").read_text())
        assert found == [text, f"--x={text} {number}", str(Path("sub").absolute())]
    assert list(Path().rglob("hacked")) == []
    assert "Trial 2: complete" in command("replay", "runs/sweep", "--trial", 2).stdout
    assert "swept a command" in command("export", "runs/sweep", "--out", "m.onnx", status=2).stderr


@pytest.mark.parametrize("engine", ENGINES)
def test_pruning_a_timeout_and_an_end_leave_no_process(request, command, engine):
    request.getfixturevalue("ray_instance" if engine == "ray" else "preloaded")
    Path("deaf").touch()
    settings = experiment(TREE, "{trial.number} {x}", {"x": {"choice": [0, 1]}}, steps=2)
    run = fl.tune(settings, out="run", engine=engine, jobs=1)
    assert run.trials["state"].to_list() == ["complete", "pruned"]
    assert (len(list(Path().glob("pid-*"))), survivors()) == (6, [])
    assert "Output:\nloss=1.0\n" in command("show", "run", "--trial", 1).stdout

    Path("deaf").unlink()
    settings = experiment(TREE, "2 1", trial_timeout=3)
    with pytest.raises(WorkFailed, match="reported nothing within"):
        fl.tune(settings, out="overdue", engine=engine)
    wait_until(lambda: not survivors())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_or_killed_sweep_leaves_no_process(project, number):
    Path("sweep.yaml").write_text(json.dumps(experiment(TREE, "0 1")))
    project.python = lambda: FRESH_PYTHON  # A launcher would stand in between.
    with project.start("tune", "sweep.yaml", "--out", "run") as job, ExitStack() as stack:
        stack.callback(job.kill)
        wait_until(lambda: job.poll() or Path("run/trials/0/output.txt").exists())
        assert len(survivors()) == 3
        job.send_signal(signal.SIGTSTP)
        wait_until(lambda: {each.status() for each in survivors()} == {"stopped"})
        job.send_signal(signal.SIGCONT)
        wait_until(lambda: "stopped" not in {each.status() for each in survivors()})
        job.send_signal(number)
        job.communicate()
    wait_until(lambda: not survivors())
    assert fl.Run("run").trials["state"].to_list() == ["unfinished"]


@pytest.mark.parametrize("generation", [1, 2])
def test_a_killed_supervisor_leaves_no_process(foreground, generation):
    def kill(trial, metrics):
        chain = max((each.parents() for each in survivors()), key=len)
        chain[chain.index(psutil.Process()) - generation].kill()

    with pytest.raises(WorkFailed, match="SIGKILL"):
        fl.tune(experiment(TREE, "0 1"), out="run", callbacks=[kill])
    wait_until(lambda: not survivors())


def test_a_stored_run_opens_and_resumes_in_another_place(foreground, command):
    shutil.copytree(Path(__file__).parents[1] / "runs/samples", ".", dirs_exist_ok=True)
    name = "command-run-3"
    assert "Output:\nloss=6\nloss=3\n" in command("show", name, "--trial", 0).stdout
    assert "Warning" not in command("tune", "sweep.yaml", "--out", name).stderr
    assert fl.Run(name).to_dict() == json.loads(Path("expected.json").read_text())[name]
    assert Path(name, "trials/2/files-1/x").read_text() == "1\n"


def test_a_replay_shows_the_output_as_text(foreground, command):
    fl.tune(experiment(r"print('\x1b]0;title\x07 loss=1')"), out="run")
    shown = command("replay", "run", "--trial", 0)
    assert ("\x1b" in shown.stdout + shown.stderr, r"\x1b]0;title" in shown.stderr) == (False, True)


def test_the_run_is_as_private_as_a_folder_that_the_command_names(foreground):
    Path("patients").mkdir(0o700)
    fl.tune(experiment("print('loss=1')", "--data=patients"), out="run")
    assert Path("run").stat().st_mode & 0o077 == 0


def test_failures_name_their_cause_and_stay_text(foreground, command):
    script = r"""
import os, sys, time
match sys.argv[1]:
    case "raises": raise ValueError("<b>\x1b]0;title\x07")
    case "killed": os.kill(os.getpid(), 9)
    case "silent": print("los=1")
    case "quotes": print(f"loss={1 / 0}")
    case "goes on": print("loss=?"), time.sleep(600)
    case text: print(f"loss={text}")
"""
    ways = ["1", "raises", "killed", "silent", "nan", "none", "quotes", "goes on"]
    params = {"how": {"choice": ways}}
    errors = fl.tune(experiment(script, "{how}", params), out="run").trials["error"].to_list()
    assert errors[:3] == [
        None,
        "the command ended with status 1: ValueError: <b>\x1b]0;title\x07",
        "the command ended with status 137 (SIGKILL).",
    ]
    causes = ["no line", "diverged", "'none', which is no", "ZeroDivisionError", "'?', which is no"]
    for error, words in zip(errors[3:], causes, strict=True):
        assert words in error
    assert "Trial 2 failed" in command("tune", "run").stderr  # It alone is the machine's failure.
    command("report", "run")
    assert r"&lt;b&gt;\x1b]0;title\x07" in Path("run/report.html").read_text()
    assert "\x1b" not in command("show", "run").stdout + command("show", "run", "--trial", 1).stdout
    with pytest.raises(WorkFailed, match="status 127: Cannot run pythn: No such file"):
        fl.tune(experiment("") | {"command": "pythn train.py"})


def test_a_fixed_script_is_accepted_and_retried_in_an_empty_folder(foreground):
    script = """
import os, sys, helper
assert os.listdir(sys.argv[2]) == []
open(sys.argv[2] + "/model", "w").write(helper.VERSION)
open(sys.argv[4], "a").write("a line")
assert sys.argv[1] == "0" or helper.VERSION == "fixed"
print("loss=1")
"""
    arguments = "{x} {trial.folder} --config=base.yaml results.csv"
    settings = experiment(script, arguments, {"x": {"int": [0, 1]}})
    for name, text in {"helper.py": "VERSION = 'old'", "base.yaml": "a: 1"}.items():
        Path(name).write_text(text)
    assert fl.tune(settings, out="run").trials["state"].to_list() == ["complete", "failed"]
    for name, text in {"helper.py": "VERSION = 'fixed'", "base.yaml": "a: 12"}.items():
        Path(name).write_text(text)
    with pytest.raises(RunError, match=r"base.yaml \(edited\)\n  the file helper.py \(edited"):
        fl.tune("run", retry_failed=True)
    run = fl.tune("run", retry_failed=True, accept_changes=True)
    assert run.trials["state"].to_list() == ["complete", "complete"]
    saved = {path.parent.name: path.read_text() for path in Path("run/trials/1").glob("*/model")}
    assert saved == {"files": "fixed", "files-1": "old"}

    settings = experiment(script, arguments + " {y}", {"x": 0, "y": {"int": [0, 0]}})
    assert len(fl.tune(settings, out="run", accept_changes=True).trials) == 3


@pytest.mark.parametrize("name", ["train.py", "config.json"])
def test_an_edit_of_the_script_or_its_settings_stops_the_sweep(foreground, name):
    def edit(trial, metrics):
        Path(name).write_text("print('loss=0.5')")

    Path("config.json").write_text("{}")
    settings = experiment("print('loss=1')", "{x} config.json", {"x": {"int": [0, 2]}})
    with pytest.raises(WorkFailed, match=rf"the file {name} \(edited\)"):
        fl.tune(settings, out="run", callbacks=[edit])
    assert 0.5 not in fl.Run("run").trials["loss"].to_list()


def test_a_command_has_a_front_constraints_and_repeats():
    script = "import sys; x, s = map(int, sys.argv[1:]); print(f'loss={x + s / 2**32} size={-x}')"
    search = {"metric": ["loss", "size"], "constraints": {"size": {"max": -1}}, "repeats": 2}
    settings = experiment(script, "{x} {trial.seed}", {"x": {"int": [0, 2]}}, **search)
    settings["metrics"]["size"] = r"size=(\S+)"
    run = fl.tune(settings, out="run", jobs=1)
    assert [trial["params"]["x"] for trial in run.front] == [1, 2]
    assert run.best["spread"]["loss"] > 0 == run.best["spread"]["size"]
