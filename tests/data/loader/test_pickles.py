"""Loaders that the releases pickled, as users do inside their checkpoints."""

import pickle
import warnings
from pathlib import Path

import pytest
from pickled_loaders import continued, publish

SAMPLES = {
    path.stem: pickle.loads(path.read_bytes())
    for path in sorted(Path(__file__).parent.glob("samples/loaders-*.pickle"))
}


@pytest.mark.usefixtures("new_machine")
@pytest.mark.parametrize(
    ("release", "case"), [(name, case) for name, (_, cases) in SAMPLES.items() for case in cases]
)
def test_a_pickled_loader_continues_as_it_did_in_its_release(release, case, tmp_path, monkeypatch):
    files, cases = SAMPLES[release]
    monkeypatch.chdir(tmp_path)
    Path("rows.table").write_bytes(files["rows.table"])
    publish(files.get("shards.zip", b""))
    pickled, expected = cases[case]
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "fl.cached has no store")  # It ended with its process.
        assert continued(pickled) == expected
        again = pickle.dumps(pickle.loads(pickled))
        assert continued(again) == expected


def test_only_the_names_that_pickles_hold_are_found_at_their_old_paths():
    with pytest.raises(ImportError):
        from feedline.loading.loader import watch  # noqa: F401
    with pytest.raises(ImportError):
        import feedline.loading.columnar  # noqa: F401
