import pytest


@pytest.fixture
def shared_files(tmp_path, monkeypatch):
    """A function that lists the files of the stores that this test has made."""
    monkeypatch.setenv("FEEDLINE_SHARED_DIR", str(tmp_path / "shared"))
    return lambda pattern="*": sorted((tmp_path / "shared").glob(f"*/{pattern}"))
