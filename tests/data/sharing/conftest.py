import sys
import time

import cloudpickle
import pytest


@pytest.fixture
def shared_files(tmp_path, monkeypatch):
    """A function that lists the files of the objects that this test has shared."""
    monkeypatch.setenv("FEEDLINE_SHARED_DIR", str(tmp_path / "shared"))
    return lambda: sorted((tmp_path / "shared").glob("*/*"))


@pytest.fixture(scope="module")
def by_value(request):
    """Ray's workers cannot import a test module, so its functions and classes travel whole."""
    from ray import cloudpickle as ray_pickle

    module = sys.modules[request.module.__name__]
    for pickler in (cloudpickle, ray_pickle):
        pickler.register_pickle_by_value(module)
    yield
    for pickler in (cloudpickle, ray_pickle):
        pickler.unregister_pickle_by_value(module)


@pytest.fixture(scope="session")
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    return wait
