"""What other tests rely on when they start a program through `preloading`."""

import os
import signal
import subprocess

import pytest
from preloading import FRESH_PYTHON

pytestmark = pytest.mark.slow

DESCRIBE = """
import os, sys
print(__name__, sys.argv[1:], sys.path[:2], os.getcwd(), os.environ["MINE"], input())
sys.exit("an error")
"""
DRAW = """
import random, numpy, torch
print(random.random(), numpy.random.rand(), torch.rand((), dtype=torch.float64).item())
"""
# Real-time signals are queued, so one that is sent twice arrives twice.
COUNT_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, both := [signal.SIGRTMIN, signal.SIGRTMIN + 1])
print("ready", flush=True)
while signal.sigwait(both) == signal.SIGRTMIN:
    print("signal", flush=True)
"""


@pytest.mark.parametrize("program", [["-c", DESCRIBE], ["-m", "mine"], ["-P", "mine.py"]])
def test_a_program_sees_what_it_would_in_a_fresh_interpreter(python, tmp_path, program):
    def run(interpreter):
        variables = os.environ | {"MINE": "set", "PYTHONPATH": "first"}
        options = {"cwd": tmp_path, "env": variables, "input": b"typed", "capture_output": True}
        done = subprocess.run([interpreter, *program, "argument"], **options)
        return done.returncode, done.stdout, done.stderr

    (tmp_path / "mine.py").write_text(DESCRIBE)
    assert run(python.path) == run(FRESH_PYTHON)


def test_programs_draw_different_random_numbers(python):
    first, second = (subprocess.check_output([python.path, "-c", DRAW]).split() for _ in range(2))
    assert set(first).isdisjoint(second)


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("end", ["asked", "killed"])
def test_a_signal_arrives_once_and_a_kill_ends_the_program(python, send, end):
    command = [python.path, "-c", COUNT_SIGNALS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as program:
        program.stdout.readline()
        send(program.pid, signal.SIGRTMIN)
        assert program.stdout.readline() == b"signal\n"
        send(program.pid, signal.SIGKILL if end == "killed" else signal.SIGRTMIN + 1)
        assert program.stdout.read() == b""
    assert program.returncode == (-signal.SIGKILL if end == "killed" else 0)
