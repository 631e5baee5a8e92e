"""Every checkpoint of Lightning resumes with the next batch, also where Lightning reads ahead."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from itertools import islice

import pytest
import torch
import torch.distributed as dist

import feedline as fl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
    pytest.mark.filterwarnings("error::UserWarning:feedline"),
]

TABLE = fl.Table({"row": torch.arange(10)})


class Stream(torch.utils.data.IterableDataset):
    def set_epoch(self, epoch):
        self.first = 10 * epoch

    def __iter__(self):
        return ({"row": self.first + row} for row in range(10))


def loader_for(kind):
    options = {"global_batch_size": 4, "count": lambda batch: batch["row"].sum() + 1}
    if "stream" in kind:
        return fl.Loader(Stream(), repeat="repeat" in kind, **options)
    data = fl.Mix({"a": TABLE, "b": TABLE}, weights={"a": 2, "b": 1}) if kind == "mix" else TABLE
    return fl.Loader(data, shuffle=True, seed=1, repeat=kind != "sized", **options)


def described(loader, batch):
    return batch["row"].tolist(), loader.current.rows.tolist(), loader.current.weight


def fit(kind, folder, options, saving, resume=None):
    """Return what each training step saw. The checkpoints are named by the number of those."""
    import lightning  # Not at the top, since every collection of the tests would wait for it.

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(described(loader, batch))
            self.log("batches", float(len(self.seen)))
            return self.scale * batch["row"].sum()

        def validation_step(self, batch):
            assert len(batch["row"]) == len(validation.current.rows) or self.trainer.world_size > 1

        def configure_optimizers(self):
            if estimates:  # As for a scheduler. It makes Lightning set up the data early.
                assert self.trainer.estimated_stepping_batches > 0
            return torch.optim.SGD(self.parameters())

    options, callbacks, model = dict(options), lightning.pytorch.callbacks, Recorder()
    estimates = options.pop("estimates", False)
    saver = callbacks.ModelCheckpoint(folder, "{batches:.0f}", save_top_k=-1, **saving)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[saver], **quiet, **options)
    loader, validation = loader_for(kind), loader_for("stream")
    trainer.fit(model, loader, validation, ckpt_path=resume)
    return model.seen


def check_resumes(kind, folder, options, saving):
    whole = fit(kind, folder, options, saving)
    loader = loader_for(kind)
    alone = (described(loader, batch) for _ in range(3) for batch in loader)
    assert whole == list(islice(alone, len(whole)))
    checkpoints = {int(path.stem.partition("=")[2]): path for path in folder.glob("*.ckpt")}
    assert min(checkpoints) < len(whole)
    for batches in sorted(checkpoints.keys() - {len(whole)}):
        resumed = fit(kind, folder / str(batches), options, saving, checkpoints[batches])
        assert resumed == whole[batches:], batches


STEPS, EPOCHS = {"max_steps": 5}, {"max_epochs": 3}
EACH_STEP = {"every_n_train_steps": 1}


@pytest.mark.parametrize(
    ("kind", "options", "saving"),
    [
        ("repeat", STEPS, EACH_STEP),
        ("repeat stream", STEPS, EACH_STEP),
        ("mix", STEPS | {"accumulate_grad_batches": 2}, EACH_STEP),
        ("mix", STEPS | {"val_check_interval": 2}, EACH_STEP),
        ("mix", STEPS | {"val_check_interval": 2}, {}),
        ("mix", STEPS | {"val_check_interval": 2, "check_val_every_n_epoch": None}, {}),
        ("mix", STEPS | EPOCHS | {"estimates": True}, EACH_STEP),
        ("mix", EPOCHS | {"limit_train_batches": 2}, EACH_STEP),
        ("repeat", EPOCHS | {"limit_train_batches": 4}, EACH_STEP),
        ("mix", EPOCHS | {"limit_train_batches": 2}, {}),
        ("repeat", {"max_steps": 9, "limit_train_batches": 4}, {}),
        ("stream", EPOCHS, EACH_STEP),
        ("stream", EPOCHS, {}),
        ("stream", EPOCHS | {"accumulate_grad_batches": 2}, EACH_STEP),
        ("sized", EPOCHS | {"estimates": True}, EACH_STEP),
    ],
    ids=str,
)
def test_every_checkpoint_resumes_with_the_next_batch(kind, options, saving, tmp_path):
    check_resumes(kind, tmp_path, options, saving)


def test_an_endless_run_that_max_steps_has_ended_continues_with_a_higher_limit(tmp_path):
    whole, seen = fit("mix", tmp_path / "whole", {"max_steps": 6}, {}), []
    for limit in (2, 4, 6):
        last = next((tmp_path / str(limit - 2)).glob("*.ckpt"), None)
        saving = {"save_on_train_epoch_end": True}
        seen += fit("mix", tmp_path / str(limit), {"max_steps": limit}, saving, last)
    assert seen == whole


def run_rank(rank, folder):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    os.environ.update(zip(names, map(str, (rank, rank, 2, 2)), strict=True))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", TORCHELASTIC_RUN_ID="test")
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=60), 2, rank)
    options = {"devices": 2, "strategy": "ddp", "val_check_interval": 2}
    check_resumes("mix", folder / "mix", STEPS | options, {"every_n_train_steps": 3})
    check_resumes("sized", folder / "sized", EPOCHS | options, {"every_n_train_steps": 4})
    gc.collect()  # A DDP model that outlives the group can deadlock.
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_validate_and_resume(tmp_path, pytestconfig, monkeypatch, frameworks_python):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    context = multiprocessing.get_context("spawn")
    with frameworks_python.as_executable(), ProcessPoolExecutor(2, context) as pool:
        list(pool.map(run_rank, range(2), [tmp_path] * 2))
