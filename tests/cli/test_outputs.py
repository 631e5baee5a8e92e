"""Where the commands' files go, and what is left when writing them fails."""

import os
import pty
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import polars as pl
import pytest
from places import TESTS

from feedline.cli.terminal import print_file
from feedline.tabular.encoding import output

PREDICT = ["predict", "run", "data.csv", "--out"]
WRITERS = [PREDICT, ["report", "run", "--out"], ["show", "run", "--study"]]


@pytest.fixture(autouse=True)
def run(project):
    samples = TESTS / "tabular/experiment/samples"
    shutil.copytree(samples / "run-1", "run")
    shutil.copy(samples / "data.csv", "data.csv")


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer[0])
def test_a_link_and_a_mode_stay_and_the_runs_own_files_are_refused(command, writer):
    private, link = Path("private"), Path("link")
    private.touch(0o600)
    link.symlink_to(private)
    command(*writer, link)
    assert link.is_symlink()
    assert private.stat().st_size
    assert private.stat().st_mode & 0o777 == 0o600

    Path("alias").symlink_to("run/journal.jsonl")
    for own in map(Path, ["run/run.json", "alias", "run/trials/0/weights-0.safetensors"]):
        before = own.read_bytes()
        assert "run's own files" in command(*writer, own, status=2).stderr
        assert own.read_bytes() == before


def test_a_link_in_the_run_folder_does_not_redirect_the_report(command):
    Path("run/report.html").symlink_to("../data.csv")
    command("report", "run")
    assert Path("data.csv").read_text().startswith("id,")


@pytest.mark.parametrize(("name", "read"), [("p.csv", pl.read_csv), ("p.parquet", pl.read_parquet)])
def test_a_pipe_gets_the_rows(command, name, read):
    os.mkfifo(name)
    with os.fdopen(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        command(*PREDICT, name)
        assert len(read(reader.read())) == len(pl.read_csv("data.csv"))
    assert Path(name).is_fifo()


def test_standard_output_gets_the_rows_and_nothing_else(command, capfd):
    os.write(1, b"before\n")
    result = command(*PREDICT, "/dev/stdout")
    assert capfd.readouterr().out.startswith("before\nid,")
    assert "Wrote" in result.stderr
    assert not result.stdout


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["p.csv", "p.parquet", "p.arrow", "p.arrow.gz", "p.jsonl"])
def test_a_full_disk_gets_a_message_in_every_format(command, name):
    pl.concat([pl.read_csv("data.csv")] * 20).write_csv("data.csv")
    Path(name).symlink_to("/dev/full")
    message = f"Cannot write {name}: No space left on device. Make room."
    assert message in command(*PREDICT, name, status=1).stderr


@pytest.mark.parametrize(
    ("number", "default"),
    [(signal.SIGTERM, signal.SIG_DFL), (signal.SIGINT, signal.default_int_handler)],
    ids=["SIGTERM", "SIGINT"],
)
def test_a_signal_leaves_the_old_file_and_nothing_else(
    command, monkeypatch, request, number, default
):
    # As in a new process. Ray leaves a handler behind, and a background job ignores SIGINT.
    earlier = signal.signal(number, default)
    request.addfinalizer(lambda: signal.signal(number, earlier))

    def frames_then_signal(frames, *rest, write=output._write):
        def interrupted():
            yield from frames
            signal.raise_signal(number)

        return write(interrupted(), *rest)

    Path("out").mkdir()
    Path("out/p.arrow").write_text("old")
    monkeypatch.setattr(output, "_write", frames_then_signal)
    monkeypatch.setattr(tempfile, "tempdir", str(Path("out").absolute()))
    stderr = command(*PREDICT, "out/p.arrow", status=128 + number).stderr
    assert stderr.endswith(f"Stopped by {number.name}.\n")
    assert [path.read_text() for path in Path("out").iterdir()] == ["old"]


def test_a_terminal_gets_no_escape_codes():
    screen, terminal = pty.openpty()
    output.write_predictions([pl.DataFrame({"a": ["\x1b[2J"]})], os.ttyname(terminal))
    with os.fdopen(terminal, "w") as stream, redirect_stdout(stream):
        print_file("b\x1b[31m\n")
        sys.stdout.flush()
        shown = b""
        while b"31m" not in shown:
            shown += os.read(screen, 100)
    os.close(screen)
    assert shown.split() == [b"a", rb"\x1b[2J", rb"b\x1b[31m"]
