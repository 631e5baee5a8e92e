"""Loaders that the releases pickled, as users do inside their checkpoints."""

import pickle
import warnings
from pathlib import Path

import pytest
from loader_states import meaning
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
    pickled, (first, batches, last) = cases[case]
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "fl.cached has no store")  # It ended with its process.
        for each in (pickled, pickle.dumps(pickle.loads(pickled))):
            before, found, after = continued(each)
            assert (meaning(before), found, meaning(after)) == (
                meaning(first),
                batches,
                meaning(last),
            )


def test_only_the_names_that_pickles_hold_are_found_at_their_old_paths():
    with pytest.raises(ImportError):
        from feedline.loading.loader import watch  # noqa: F401
    with pytest.raises(ImportError):
        import feedline.loading.columnar  # noqa: F401
