import pytest

from feedline.common import locks


@pytest.mark.parametrize("held_shared", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_only_shared_locks_admit_each_other(tmp_path, held_shared, shared):
    with locks.acquire(tmp_path / "lock", shared=held_shared):
        assert locks.is_refused(tmp_path / "lock", shared=shared) != (held_shared and shared)
    assert not locks.is_refused(tmp_path / "lock", shared=shared)


def test_asking_creates_no_file(tmp_path):
    assert not locks.is_refused(tmp_path / "lock")
    assert not any(tmp_path.iterdir())


def test_a_holder_is_seen_without_the_right_to_write(tmp_path):
    with locks.locked(path := tmp_path / "lock"):
        path.chmod(0o400)
        assert locks.is_refused(path, shared=True)
