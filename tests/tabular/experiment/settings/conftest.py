from pathlib import Path
from textwrap import dedent

import pytest

from feedline.errors import ExperimentError
from feedline.tabular.experiment.settings import load, parse

DATA = "data: {path: d.csv, labels: {y: category}}\n"


@pytest.fixture
def sample():
    """A file in the first version of the format, which every later release must read."""
    return Path(__file__).with_name("version_1.yaml")


@pytest.fixture
def read(tmp_path):
    """Loads YAML text. A data section is put at its end unless it has one."""

    def read(text):
        text = dedent(text).lstrip("\n").rstrip(" ")
        path = tmp_path / "experiment.yaml"
        path.write_text(text if "data:" in text else f"{text}\n{DATA}", encoding="utf-8")
        return load(path)

    return read


@pytest.fixture
def mistakes(read):
    """The lines of the error that YAML text gets, one per mistake."""

    def mistakes(text):
        with pytest.raises(ExperimentError) as caught:
            read(text)
        return [line.strip() for line in str(caught.value).splitlines()[1:]]

    return mistakes


@pytest.fixture
def make():
    """An experiment in which only what is given is searched."""

    def make(params=None, sampler="random", seed=0, **train):
        return parse(
            {
                "seed": seed,
                "data": {"path": "d.csv", "labels": ["y"]},
                "model": {"class": "model.py:Net", "params": params},
                "train": {"optimizer": "SGD", **train},
                "search": {"sampler": sampler, "metric": "val_accuracy"},
            }
        )

    return make
