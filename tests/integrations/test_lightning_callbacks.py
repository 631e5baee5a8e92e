import os
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import feedline as fl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}


@pytest.mark.filterwarnings("error:Couldn't infer the batch indices")
def test_the_prediction_writer_gets_each_batchs_rows():
    import lightning  # Not at the top, since every collection of the tests would wait for it.

    class Echo(lightning.LightningModule):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return batch

    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            by_batch.append((prediction.tolist(), batch_indices))

        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            by_epoch.extend(batch_indices)

    by_batch, by_epoch = [], []
    loaders = [fl.Loader(range(5), 2, rank=1, world_size=2), DataLoader(range(3), 2)]
    lightning.Trainer(callbacks=Writer("batch_and_epoch"), **QUIET).predict(Echo(), loaders)
    assert by_batch == [([2, 3], [2, 3]), ([4], []), ([0, 1], [0, 1]), ([2], [2])]
    assert by_epoch == [[[2, 3], []], [[0, 1], [2]]]

    assert not loaders[0].batch_sampler
    with pytest.raises(TypeError, match="forms its batches itself"):
        list(DataLoader(range(5), batch_sampler=loaders[0].batch_sampler))
    with pytest.raises(AttributeError):
        loaders[0].batch_sampler.batch_size = 4
    by_batch.clear()
    trainer = lightning.Trainer(callbacks=Writer("batch"), **QUIET)
    trainer.predict(Echo(), fl.Loader(iter(range(3)), 2))
    assert by_batch == [([0, 1], [0, 1]), ([2], [2])]


EPOCHS = 5
X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X.sum(1, keepdim=True))
LOADERS = {
    "uneven": lambda: DataLoader(DATA, 9),
    "Loader": lambda: fl.Loader(DATA, 8, shuffle=True),
    "endless": lambda: fl.Loader(DATA, 8, shuffle=True, repeat=True),
    "DataLoader": lambda: DataLoader(DATA, 8, shuffle=True),
    "own generator": lambda: DataLoader(DATA, 8, True, generator=torch.Generator().manual_seed(1)),
}


def net(lr, plateau=False):
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
            self.layers, self.rows = torch.nn.Sequential(*layers), 0

        def training_step(self, batch):
            with Path("epochs").open("a") as epochs:
                epochs.write(str(self.current_epoch))
            if os.environ.get("TERMINATE") == str(self.global_step):
                Path("terminated").touch()
                os.kill(os.getpid(), signal.SIGTERM)
            loss = (self.layers(batch[0]) - batch[1]).square().mean()
            self.rows += len(batch[0])
            self.log("train_loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", (self.layers(batch[0]) - batch[1]).square().mean())

        def on_train_epoch_start(self):
            self.layers[0].bias.data += 0.01 * torch.randn(8, device=self.device)

        def on_train_epoch_end(self):
            self.log_dict({"rows": float(self.rows), "steps": float(self.global_step)})

        def on_save_checkpoint(self, checkpoint):
            checkpoint["rows"] = self.rows

        def on_load_checkpoint(self, checkpoint):
            self.rows = checkpoint["rows"]

        def configure_optimizers(self):
            adam, schedulers = torch.optim.Adam(self.parameters(), lr), torch.optim.lr_scheduler
            scheduler = {"scheduler": schedulers.OneCycleLR(adam, lr, 25), "interval": "step"}
            if plateau:
                stalled = schedulers.ReduceLROnPlateau(adam, "max", 0.5, patience=1)
                scheduler = {"scheduler": stalled, "monitor": "val_loss"}
            return {"optimizer": adam, "lr_scheduler": scheduler}

    return Net()


def fit(trial):
    import lightning

    from feedline.integrations.lightning import ReportCallback

    params = {"lr": 0.05, "loader": "Loader", "plateau": False, "trainer": {}} | trial.params
    callbacks = [ReportCallback(trial)]
    if params["plateau"]:  # It ends the run after the fourth epoch.
        callbacks.append(lightning.pytorch.callbacks.EarlyStopping("val_loss", 100, patience=3))
    options = QUIET | {"max_epochs": EPOCHS, "callbacks": callbacks} | params["trainer"]
    if trial.device.type == "cuda":
        options |= {"accelerator": "cuda", "devices": [trial.device.index]}
    validation = DataLoader(DATA, 16) if params["loader"] != "Loader" else fl.Loader(DATA, 16)
    model = net(params["lr"], params["plateau"])
    lightning.Trainer(**options).fit(model, LOADERS[params["loader"]](), validation)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")

    def sweep(space, out="run", function=fit, **options):
        defaults = {"metric": "val_loss", "mode": "min", "trials": 1, "pruner": "none"}
        return fl.sweep(function, space, out=out, quiet=True, **defaults | options)

    return sweep


def epochs_trained():
    epochs = Path("epochs").read_text()[::5]
    Path("epochs").unlink()
    return epochs


@pytest.mark.parametrize(
    ("space", "reports"),
    [
        *[({"loader": loader}, 5) for loader in LOADERS if loader != "endless"],
        ({"loader": "endless", "trainer": {"limit_train_batches": 5}}, 5),
        ({"loader": "DataLoader", "plateau": True}, 4),
        ({"trainer": {"check_val_every_n_epoch": 2, "accumulate_grad_batches": 2}}, 2),
        ({"trainer": {"limit_val_batches": 0}}, 5),
    ],
    ids=str,
)
def test_a_killed_trial_goes_on_with_the_undisturbed_history(
    sweep, foreground, outcome, space, reports
):
    whole = sweep(space, "whole", metric="train_loss")
    assert len(whole.best["history"]) == reports
    assert whole.best["history"][-1]["rows"] >= 160
    assert whole.state("model").keys() == net(0.1).state_dict().keys()
    epochs = epochs_trained()
    for _ in range(2):
        foreground.reports_left = 3
        with pytest.raises(SystemExit):
            sweep(space, metric="train_loss")
    sweep(space, metric="train_loss")
    assert outcome("run") == outcome("whole")
    resumed = epochs_trained()
    assert resumed.count("0") == 1
    assert len(resumed) <= len(epochs) + 2


@pytest.mark.parametrize(
    ("loader", "options", "expected"),
    [
        ("uneven", {"max_epochs": 3}, ([40, 80, 120], False)),
        ("uneven", {"max_epochs": 3, "limit_train_batches": 2}, ([18, 36, 54], True)),
        ("endless", {"max_steps": 6, "val_check_interval": 2}, ([16, 32, 48], True)),
    ],
    ids=str,
)
def test_the_pruner_is_told_the_rows_of_each_report(
    sweep, foreground, outcome, loader, options, expected
):
    space, foreground.reports_left = {"loader": loader, "trainer": options}, 3
    with pytest.raises(SystemExit):
        sweep(space)
    [record] = sweep(space)._results.study.trials.values()
    assert (record.rows, record.reports_in_pass) == expected
    sweep(space, "whole")
    assert outcome("run") == outcome("whole")


def test_a_pruned_trial_trains_no_further(sweep, foreground):
    space = {"lr": {"choice": [0.05, 0.04, 0.03, 0.06, 0.045, 1e-6]}}
    run = sweep(space, sampler="grid", trials=6, pruner="asha", steps=EPOCHS)
    trials = run.to_dict()["trials"]
    assert (trials[0]["state"], trials[-1]["state"]) == ("complete", "pruned")
    assert len(epochs_trained()) == sum(len(trial["history"]) for trial in trials) < 6 * EPOCHS


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_sigterm_lets_a_worker_end_its_epoch_and_take_a_checkpoint(
    sweep, monkeypatch, pytestconfig, frameworks_python, gpus
):
    monkeypatch.setattr("sys.executable", frameworks_python.path)
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "1000")
    whole = sweep({}, "whole", resources={"gpus": gpus})
    assert epochs_trained() == "01234"
    monkeypatch.setenv("TERMINATE", "7")
    assert sweep({}, resources={"gpus": gpus}).to_dict() == whole.to_dict()
    assert Path("terminated").exists()
    assert Path("epochs").read_text() == "".join(5 * epoch for epoch in "01234")


def fit_twice(trial):
    fit(trial)
    fit(trial)


def fit_from_last(trial):
    import lightning

    class Report(lightning.Callback):
        def on_validation_epoch_end(self, trainer, module):
            trial.report(val_loss=trainer.callback_metrics["val_loss"])

    saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", save_last=True)
    options = QUIET | {"enable_checkpointing": True, "max_epochs": 3, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(callbacks=[Report(), saver], **options)
    trainer.fit(net(0.1), DataLoader(DATA, 8), DataLoader(DATA, 16), ckpt_path="last")


def test_a_trainer_that_resumes_by_itself_is_refused(sweep, foreground):
    foreground.reports_left = 2
    with pytest.raises(SystemExit):
        sweep({}, function=fit_from_last)
    with pytest.raises(fl.FeedlineError, match="Leave out ckpt_path, and add ReportCallback"):
        sweep({}, function=fit_from_last)


def test_what_it_cannot_follow_is_refused_with_the_fix(sweep, foreground, monkeypatch):
    with pytest.raises(fl.FeedlineError, match="to the last Trainer alone"):
        sweep({}, "twice", fit_twice)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.FeedlineError, match=r"resources\.workers is 2.*Set it to 1"):
        sweep({})


def test_a_lightning_module_as_a_tables_model_is_pointed_to_the_callback(project, command):
    experiment = project.experiment(forward="pass", search={"trials": 1})
    code = Path("model.py").read_text().replace("(nn.Module)", "(lightning.LightningModule)")
    Path("model.py").write_text("import lightning" + code)
    output = " ".join(command("tune", experiment, "--out", "run", status=2).output.split())
    assert "training_step and configure_optimizers are ignored" in output
    assert "ReportCallback" in output
