"""Loaders in torch.distributed.checkpoint. Run under a release, this file writes its samples."""

import json
import shutil
import sys
import tempfile
import zipfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

SAMPLES = Path(__file__).parent / "samples"
TABLES = {name: {"id": np.arange(9) + 100 * n} for n, name in enumerate(["web", "c.4", "math"])}


@pytest.fixture
def dcp():
    import torch.distributed.checkpoint

    return torch.distributed.checkpoint


class Stream(IterableDataset):
    """A stream whose state has keys and shapes that depend on its place."""

    def __init__(self):
        self.seen, self.made = [], 0

    def __iter__(self):
        while len(self.seen) < 30:
            self.seen.append(len(self.seen))
            self.made += 1
            yield {"id": self.seen[-1]}

    def state_dict(self):
        return {"seen": torch.tensor(self.seen), "last": [{str(n): n} for n in self.seen[-2:]]}

    def load_state_dict(self, state):
        self.seen = state["seen"].tolist()
        assert state["last"] == self.state_dict()["last"]


def mixed(size=4, **weights):
    mix = fl.Mix({name: TABLES[name] for name in weights}, weights)
    return fl.Loader(mix, global_batch_size=size, shuffle=True, seed=1, repeat=True)


KINDS = {
    "table": lambda: fl.Loader(TABLES["web"], 2, shuffle=True, seed=1),
    "stream": lambda: fl.Loader(Stream(), 4, seed=1),
    "mix": lambda: mixed(web=1, **{"c.4": 3}),
}


def take(loader, count):
    return [batch["id"].tolist() for batch in islice(loader, count)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_loader_is_restored_whole(kind, dcp, tmp_path):
    first, second = KINDS[kind](), KINDS[kind]()
    take(batches := iter(first), 2)
    assert first.state_dict().keys() == KINDS["table"]().state_dict().keys()
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert take(second, 9) == (expected := take(batches, 9))
    assert kind != "stream" or second.dataset.made == 30 - 8
    (third := KINDS[kind]()).load_state_dict(fl.read_loader_state(tmp_path))
    assert take(third, 9) == expected


def test_a_save_in_the_background_keeps_a_streams_state(dcp, tmp_path):
    take(batches := iter(first := KINDS["stream"]()), 2)
    saving = dcp.async_save({"loader": first}, checkpoint_id=tmp_path)
    expected = take(batches, 3)
    saving.result()
    dcp.load({"loader": (second := KINDS["stream"]())}, checkpoint_id=tmp_path)
    assert take(second, 3) == expected
    assert second.dataset.made < 20


def test_a_resume_adds_a_source_and_a_running_loop_goes_back(dcp, tmp_path):
    before = take(first := mixed(web=1), 5)
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    second, plain = mixed(6, web=1, math=2), mixed(6, web=1, math=2)
    plain.load_state_dict(first.state_dict())
    after, batches = take(plain, 3), iter(second)
    for _ in range(2):
        dcp.load({"loader": second}, checkpoint_id=tmp_path)
        assert take(batches, 3) == after
    second.seek(0)
    assert take(batches, 8) == before + after


@pytest.mark.parametrize("missing", ["details", "dataset", "offset", "step", "seed"])
def test_a_partial_load_raises(missing, dcp, tmp_path):
    take(first := fl.Loader(Stream(), 4), 2)
    state = {key: value for key, value in first.state_dict().items() if key != missing}
    dcp.save({"loader": state}, checkpoint_id=tmp_path)
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(fl.StateMismatch, match="loaded only in part"):
        dcp.load({"loader": fl.Loader(Stream(), 4)}, checkpoint_id=tmp_path, planner=partial)


@pytest.mark.parametrize(
    ("release", "kind"), [("769c6ca", "table"), *(("7dfb5af", kind) for kind in KINDS)]
)
def test_a_released_state_is_read_by_one_call_and_never_in_part(release, kind, dcp, tmp_path):
    shutil.unpack_archive(SAMPLES / f"distributed-{release}.zip", tmp_path)
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(fl.StateMismatch, match="read_loader_state"):
        dcp.load({kind: KINDS[kind]()}, checkpoint_id=tmp_path, planner=partial)
    for key in (kind, f"app.{kind}"):
        (loader := KINDS[kind]()).load_state_dict(fl.read_loader_state(tmp_path, key))
        assert take(loader, 4) == json.loads((tmp_path / "next.json").read_text())[kind]
    with pytest.raises(fl.StateMismatch, match=f"no loader under the key 'loader'.*'{kind}'"):
        fl.read_loader_state(tmp_path)


def write_sample(release):
    import torch.distributed.checkpoint as dcp

    kinds = KINDS if hasattr(fl, "Mix") else ["table"]
    loaders, following = {kind: KINDS[kind]() for kind in kinds}, {}
    if "mix" in loaders:  # Its weights have changed.
        take(earlier := mixed(web=1), 3)
        loaders["mix"].load_state_dict(earlier.state_dict())
    loops = {kind: iter(loader) for kind, loader in loaders.items()}
    for loop in loops.values():
        take(loop, 2)
    with tempfile.TemporaryDirectory() as folder:
        nested = {kind: loader.state_dict() for kind, loader in loaders.items()}
        dcp.save(loaders | {"app": nested}, checkpoint_id=folder)
        following = {kind: take(loop, 4) for kind, loop in loops.items()}
        Path(folder, "next.json").write_text(json.dumps(following))
        with zipfile.ZipFile(SAMPLES / f"distributed-{release}.zip", "w", zipfile.ZIP_LZMA) as file:
            for path in Path(folder).iterdir():
                file.write(path, path.name)


if __name__ == "__main__":
    write_sample(sys.argv[1])
