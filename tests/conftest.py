import os
import tempfile

import pytest

from feedline.sharing.private_ray import private_ray, private_settings


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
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


# A process has one connection to Ray, so a test module uses one of these two fixtures at most.


@pytest.fixture(scope="module")
def ray_instance(ray_folder):
    """Ray's context for a private instance with four CPUs and two make-believe GPUs."""
    options = {"num_cpus": 4, "num_gpus": 2, "object_store_memory": 200 << 20}
    with private_ray(**options) as context:
        yield context


@pytest.fixture(scope="module")
def ray_cluster(ray_folder):
    """A connected `Cluster` of two nodes with two CPUs each, and the resource "head" or "far".

    The far node has its own folder for shared objects, so it fetches them as another machine would.
    """
    import ray
    from ray.cluster_utils import Cluster

    with private_settings() as real_home:
        del os.environ["RAY_ADDRESS"]
        cluster = Cluster()
        try:
            head = cluster.add_node(num_cpus=2, resources={"head": 100}, include_dashboard=False)
            os.environ.update(real_home)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("FEEDLINE_SHARED_DIR", f"{ray_folder}/far")
                cluster.add_node(num_cpus=2, resources={"far": 100})
            ray.init(address=cluster.address, runtime_env={"env_vars": real_home})
            assert ray.get_runtime_context().get_node_id() == head.node_id
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
