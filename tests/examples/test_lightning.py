"""Lightning keeps its own place in an epoch, which must agree with the loader's at every step."""

import pytest
import torch

import feedline as fl

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),
]

STEPS_PER_EPOCH, EPOCHS = 3, 3


def fit(folder, *, validate, resume=None, **saving):
    """The rows of each step that a Trainer takes. It leaves its checkpoints in `folder`."""
    import lightning  # Not at the top, since every collection of the tests would wait for it.

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.append(batch["row"].tolist())
            return self.scale * batch["row"].sum()

        def validation_step(self, batch):
            self.outputs.append(batch["row"] * 2)

        def on_validation_epoch_start(self):
            self.outputs = []

        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                assert validation.gather(self.outputs).equal(data["row"] * 2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    seen, data = [], {"row": torch.arange(10)}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    validation = fl.Loader(data, 4) if validate else None
    loader = fl.Loader(data, 4, shuffle=True, **({} if resume else {"seed": 0}))
    trainer.fit(Recorder(), loader, validation, ckpt_path=resume)
    return seen


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize(
    ("saving", "interval"),
    [({"every_n_train_steps": 1}, 1), ({}, STEPS_PER_EPOCH)],
    ids=["by steps", "by epochs"],
)
def test_every_checkpoint_resumes_with_the_next_batch(saving, interval, validate, tmp_path):
    loader = fl.Loader({"row": torch.arange(10)}, 4, shuffle=True, seed=0)
    expected = [batch["row"].tolist() for _ in range(EPOCHS) for batch in loader]
    assert fit(tmp_path, validate=validate, **saving) == expected
    for step in range(interval, 2 * STEPS_PER_EPOCH + 1, interval):
        checkpoint = tmp_path / f"step={step}.ckpt"
        resumed = fit(tmp_path / str(step), validate=validate, resume=checkpoint, **saving)
        assert resumed == expected[step:], step
