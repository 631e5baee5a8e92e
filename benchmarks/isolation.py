"""Running one side of a benchmark in a process of its own.

Nothing heavy is imported here, since a peer that spawns workers would import it in each of them.
"""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

# No client asks any host but a server that the benchmark starts.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "benchmark",
    "AWS_SECRET_ACCESS_KEY": "benchmark",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}


def alone(function, *arguments, cache=None):
    """Call the function in a new process. Its caches are empty, or else in the folder `cache`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        names = "FEEDLINE_CACHE", "HF_HOME", "LITDATA_CACHE_DIR"
        os.environ.update(dict.fromkeys(names, str(cache or empty)))
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, _start_as_a_script) as pool:
            return pool.submit(function, *arguments).result()


def _start_as_a_script():
    """A spawned process would spawn its workers too, where a user's script forks them."""
    multiprocessing.set_start_method(None, force=True)
