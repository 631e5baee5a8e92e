from contextlib import nullcontext
from pathlib import Path

import pytest
from sweep_fixtures import ForegroundEngine

import feedline as fl


@pytest.fixture
def outcome():
    """A function that gives all that must be equal in two run folders."""

    def outcome(run):
        files = Path(run).glob("*/*/weights-*")
        return fl.Run(run).to_dict(), {path.relative_to(run): path.read_bytes() for path in files}

    return outcome


@pytest.fixture
def tune_here(outcome):
    """`fl.tune` in this process, without Ray. It ends like a killed driver after `reports`."""
    import torch

    def tune(experiment, out, reports=None, **options):
        engine = ForegroundEngine()
        engine.reports_left = reports
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("feedline.search.driver.open_engine", lambda *_: nullcontext(engine))
            fl.tune(experiment, out=out, quiet=True, **options)
        return outcome(out)

    threads = torch.get_num_threads()
    yield tune
    torch.set_num_threads(threads)
