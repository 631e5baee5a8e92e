import gc
import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from preloading import Python

from feedline.data.sharing.private_ray import private_ray, private_settings

# A call to Ray without a connection would start an instance with Ray's open defaults.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Or torch's idle threads spin, on the cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(50_000)  # Imports and model tracing make many objects, and little garbage.

RAY_FIXTURES = ("ray_instance", "ray_cluster")
SLOW_FIXTURES = {"ranks", "seen"}  # These start a process group, and a private Ray.


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded_torch():
    """A loader's default seed is drawn from torch's generator, and no test may depend on chance."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def python():
    """An interpreter that starts with torch imported. `preloading` says what it is good for."""
    with Python() as python:
        yield python.preload("torch._dynamo", "torch.distributed.run", "optuna", "pydantic.main")


@pytest.fixture(scope="session")
def frameworks_python(python):
    """One that also starts with Lightning, Accelerate and the Hugging Face Trainer.

    Files that import these have the xdist group "frameworks", so that one process pays for it.
    """
    with Python() as own:
        yield own.preload("lightning", "accelerate", "transformers.trainer", base=python.path)


@pytest.fixture
def preloaded(python):
    """The test's Python processes, a sweep's workers included, start with torch imported."""
    with python.as_executable() as path:
        yield path


@pytest.fixture(scope="session")
def ray_folder():
    """Ray's logs and sockets go here. pytest's own folders are too long for a socket's path."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.1")
        patch.setenv("RAY_worker_niceness", "0")  # Or other tests starve Ray's workers.
        yield folder


class RayConnection:
    """A process has one connection to Ray. It is kept for as long as the next tests need it."""

    def __init__(self):
        self.kind, self.value, self.stack = None, None, ExitStack()

    def open(self, kind, start):
        if self.kind != kind:
            self.close()
            self.kind, self.value = kind, self.stack.enter_context(start())
        return self.value

    def close(self):
        if self.kind is not None:
            gc.unfreeze()  # Ray's clients must end with their instance.
        self.kind = None
        self.stack.close()


connection = RayConnection()


def ray_kind(item):
    """The fixture that gives the test its Ray. The mark is for one that asks for it as it runs."""
    if mark := item.get_closest_marker("ray"):
        return mark.args[0]
    return next((name for name in RAY_FIXTURES if name in getattr(item, "fixturenames", ())), "")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a Ray run in a row and in one process, and so do those of any other file.

    Ray's come first, then the files with slow tests, so that no process ends long after the others.
    """
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            file = item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(ray_kind(item) or file))
        if ray_kind(item) or SLOW_FIXTURES.intersection(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)
    yield
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (ray_kind(item), item.path in slow), reverse=True)


def pytest_runtest_logstart():
    """Spare each test's collections the millions of objects that imports have left before it."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    if nextitem is not None and ray_kind(nextitem) == connection.kind:
        return (yield)
    try:
        return (yield)
    finally:
        connection.close()


@pytest.fixture(scope="session")
def ray_connection():
    return connection


@pytest.fixture(scope="module")
def ray_instance(ray_folder, python):
    """Ray's context for a private instance with four CPUs and two make-believe GPUs."""
    return connection.open("ray_instance", lambda: one_node(python))


@pytest.fixture(scope="module")
def ray_cluster(ray_folder, python):
    """A connected `Cluster` of two nodes with two CPUs each, and the resource "head" or "far".

    The far node has its own folder for shared objects, so it fetches them as another machine would.
    """
    return connection.open("ray_cluster", lambda: two_nodes(ray_folder, python))


# Ray reads its settings at import. So each instance's workers have a server of their own, which
# starts once the private settings are in force. Ray's daemons start before it, and are not forked.


@contextmanager
def one_node(python):
    options = {"num_cpus": 4, "num_gpus": 2, "object_store_memory": 200 << 20}
    # Its workers can import the tests' modules.
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    with Python() as workers, ExitStack() as stack:
        options["runtime_env"] = {"env_vars": {"PYTHONPATH": path}, "py_executable": workers.path}
        with workers.as_executable():
            context = stack.enter_context(private_ray(**options))
        workers.preload("ray.data", "ray.train.torch", "ray.tune", base=python.path)
        yield context


@contextmanager
def two_nodes(ray_folder, python):
    import ray
    from ray.cluster_utils import Cluster

    with Python() as workers, private_settings() as real_home:
        del os.environ["RAY_ADDRESS"]
        cluster = Cluster()
        try:
            with workers.as_executable(), pytest.MonkeyPatch.context() as patch:
                head = cluster.add_node(
                    num_cpus=2, resources={"head": 100}, include_dashboard=False
                )
                os.environ.update(real_home)
                patch.setenv("FEEDLINE_SHARED_DIR", f"{ray_folder}/far")
                cluster.add_node(num_cpus=2, resources={"far": 100})
            runtime_env = {"env_vars": real_home, "py_executable": workers.path}
            ray.init(address=cluster.address, runtime_env=runtime_env)
            assert ray.get_runtime_context().get_node_id() == head.node_id
            workers.preload("ray", base=python.path)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
