"""A private Ray instance, looked at from this machine while it runs."""

import ipaddress
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
import ray
from ray import _raylet
from ray._private import ray_constants, worker
from ray.dashboard.utils import get_address_for_submission_client as get_address

from feedline.data.sharing.private_ray import (
    kill_instance,
    private_ray,
    private_settings,
    without_notices,
)
from feedline.errors import ArgumentError, RunError

# Runs in each of Ray's Python processes. It stops a look-up or a connection that would leave the
# machine before it is made, and notes it down.
WATCHER = """
import os, socket, sys

def note(*words):
    with open(os.path.join(os.path.dirname(__file__), "log"), "a") as log:
        print(*words, file=log)

def watch(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1", socket.gethostname()):
        note("stopped", host, *sys.orig_argv[:3])
        raise PermissionError(host)

sys.addaudithook(watch)
note("watching", *sys.orig_argv[:3])
"""

# Asks the instance for its nodes, without its token.
STRANGER = """
import sys
from ray._raylet import GcsClient
print(len(GcsClient(address=sys.argv[1]).get_all_node_info(timeout=5)), "nodes")
"""


def listening(processes):
    return {
        (process.name(), connection.laddr.ip)
        for process in processes
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture(scope="module")
def seen(tmp_path_factory, ray_folder):
    """What one instance showed during its life, and after it."""
    watched = tmp_path_factory.mktemp("watched")
    (watched / "sitecustomize.py").write_text(WATCHER)
    me, seen = psutil.Process(), SimpleNamespace(home=str(Path.home()))
    others = set(me.children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(watched), prepend=os.pathsep)
        seen.before = dict(os.environ)
        with private_ray(num_cpus=1, object_store_memory=100 << 20) as context:
            worker_home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
            seen.homes = {worker_home, os.environ["HOME"]}
            seen.state_api = ray.get(ray.remote(lambda: get_address(None)).remote())
            seen.processes = set(me.children(recursive=True)) - others
            seen.listening = listening([me, *seen.processes])
            with pytest.raises(RunError) as seen.second, private_ray():
                pass
            seen.stranger = subprocess.run(
                [sys.executable, "-c", STRANGER, context.address_info["address"]],
                env=seen.before
                | {"RAY_AUTH_MODE": "disabled", "RAY_py_gcs_connect_timeout_s": "1"},
                capture_output=True,
                text=True,
            )
        seen.after = dict(os.environ)
    seen.log = (watched / "log").read_text()
    return seen


def test_it_listens_on_loopback_only(seen):
    assert {"gcs_server", "raylet"} <= {name for name, _ in seen.listening}
    assert [entry for entry in seen.listening if not is_loopback(entry[1])] == []


def test_it_reaches_for_no_other_host(seen):
    assert "dashboard.py" in seen.log  # The process that would report, and query the metadata.
    assert "stopped" not in seen.log


def test_its_workers_poll_no_port_for_a_dashboard_that_is_off(seen):
    assert urlsplit(seen.state_api).hostname is None


def test_it_refuses_a_client_without_the_token(seen):
    assert seen.stranger.returncode != 0
    assert "token" in seen.stranger.stderr.lower()


def test_the_block_and_the_workers_see_the_real_home(seen):
    assert seen.homes == {seen.home}


def test_it_leaves_no_process_and_no_variable_behind(seen, eventually):
    assert seen.after == seen.before
    eventually(lambda: not any(process.is_running() for process in seen.processes))


def test_it_does_not_replace_a_connection(seen):
    assert seen.second.match("already connected")


def test_it_takes_no_address():
    with pytest.raises(ArgumentError, match="address='local'"), private_ray(address="local"):
        pass


def in_this_process():
    return ray_constants.ENABLE_RAY_CLUSTER, _raylet.get_authentication_mode(), dict(os.environ)


def test_the_settings_reach_a_ray_that_is_imported_already_and_are_undone():
    before, tokens = in_this_process(), set()
    for _ in range(2):
        with private_settings():
            assert is_loopback(ray.util.get_node_ip_address())
            assert _raylet.get_authentication_mode() == _raylet.AuthenticationMode.TOKEN
            tokens.add(token := _raylet.AuthenticationTokenLoader.instance().get_raw_token())
            assert token == Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text()
        assert in_this_process() == before
    assert len(tokens) == 2


def refusal(reason):
    """Assert that the instance is refused for `reason`, and leaves the environment as it was."""
    before = dict(os.environ)
    with pytest.raises(RunError, match=f"Ray {ray.__version__} .*{reason}"), private_ray():
        pytest.fail("The block ran.")
    assert os.environ == before


@pytest.fixture
def no_start(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started."))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (ray_constants, "ENABLE_RAY_CLUSTER"),
        (_raylet, "Config"),
        (_raylet, "AuthenticationTokenLoader"),
        (_raylet, "AuthenticationMode"),
        (_raylet, "get_authentication_mode"),
    ],
    ids=lambda part: getattr(part, "__name__", part),
)
def test_a_ray_that_has_moved_an_internal_is_not_started(no_start, monkeypatch, module, name):
    before = in_this_process()
    with monkeypatch.context() as patch:
        patch.delattr(module, name)
        refusal(f"internals have changed.*{name}")
    assert in_this_process() == before


def test_a_ray_that_would_leave_loopback_is_not_started(no_start, monkeypatch):
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    refusal("address 192.0.2.1")


def test_a_ray_that_would_need_no_token_is_not_started(no_start, monkeypatch):
    disabled = _raylet.AuthenticationMode.DISABLED
    monkeypatch.setattr(_raylet, "get_authentication_mode", lambda: disabled)
    refusal("ignores RAY_AUTH_MODE")


@pytest.fixture
def open_port():
    """The port of a server on loopback that asks for no token."""
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "key", "reason"),
    [
        ("192.0.2.1", "Renamed", "address 192.0.2.1"),
        ("127.0.0.1", "RuntimeEnvAgentPort", "without a token with status 501"),
        ("127.0.0.1", "Renamed", "cannot be checked"),
    ],
)
def test_a_node_that_turns_out_open_is_shut_down(monkeypatch, open_port, address, key, reason):
    calls = []
    monkeypatch.setattr(ray, "init", lambda **_: calls.append("init"))
    monkeypatch.setattr(ray, "shutdown", lambda: calls.append("shutdown"))
    monkeypatch.setattr(ray, "nodes", lambda: [{"NodeManagerAddress": address, key: open_port}])
    refusal(reason)
    assert calls == ["init", "shutdown"]


def test_notices_are_silent_within_the_block_only(capsys):
    with without_notices():
        worker.print_worker_logs({"lines": ["within"], "pid": "raylet"}, sys.stdout)
    worker.print_worker_logs({"lines": ["after"], "pid": "raylet"}, sys.stdout)
    assert capsys.readouterr().out.split()[1:] == ["after"]


def test_notices_that_cannot_be_silenced_are_no_error(monkeypatch):
    monkeypatch.delattr(worker, "_worker_logs_enabled")
    with without_notices():
        assert not hasattr(worker, "_worker_logs_enabled")


@pytest.mark.slow
def test_an_instance_can_be_ended_by_sigkill(ray_folder, eventually):
    with private_ray(num_cpus=1, object_store_memory=100 << 20):
        daemons = dict(worker._global_node.live_processes())
        agents = psutil.Process(daemons["raylet"].pid).children(recursive=True)
        kill_instance()
        assert not ray.is_initialized()
        assert {daemon.wait() for daemon in daemons.values()} == {-signal.SIGKILL}
    assert agents
    eventually(lambda: not any(agent.is_running() for agent in agents))


def test_a_ray_that_cannot_be_ended_by_sigkill_is_shut_down_as_usual(monkeypatch):
    calls = []
    monkeypatch.delattr("ray._private.worker._global_node")
    monkeypatch.setattr(ray, "shutdown", lambda: calls.append("shutdown"))
    kill_instance()
    assert calls == ["shutdown"]
