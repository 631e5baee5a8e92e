"""Tiny training loops in the styles of real scripts, each with the place where it must resume.

Each trains 3 epochs of 4 batches, and calls `tick` once for each. Workers import this by name.
"""

import copy
import functools
import io
import itertools
import logging
import os
import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from tqdm import tqdm, trange

import feedline as fl

EPOCHS, BATCHES = 3, 4
STEPS = EPOCHS * BATCHES
X = torch.linspace(-1, 1, 32).reshape(16, 2)
Y = X.sum(1, keepdim=True).sin()
DATA = TensorDataset(X, Y)
LOG = logging.getLogger("loop_styles")

STYLES = {}
"""Each loop by its name, with where it resumes and what its notice must say."""


def resumes(where, notice=None):
    def register(loop):
        STYLES[loop.__name__] = loop, where, notice
        return loop

    return register


def disturbed(trial, loops):
    """Run a loop. The file `calls-N` gets a line for each call, with a dot for each batch."""
    with Path(f"calls-{trial.number}").open("a") as calls:
        calls.write("\n")
        is_first = calls.tell() == 1
    LOG.calls, LOG.at = calls.name, trial.params["at"] if is_first else 0  # No resume compares it.
    return loops[trial.params["style"]](trial)


def tick():
    """Count a batch, and disturb the trial's first call at the batch that its `at` names."""
    with Path(LOG.calls).open("a") as calls:
        calls.write(".")
        is_due = calls.tell() == 1 + LOG.at
    if is_due and (name := os.environ.get("SIGNAL")):
        os.kill(os.getpid(), signal.Signals[name])
    elif is_due:  # In the test's own process, it has a function for this moment.
        signal.raise_signal(signal.SIGUSR2)


def learner():
    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def tracked(trial, repeat=False, **more):
    model, optimizer = learner()
    loader = fl.Loader(DATA, 4, shuffle=True, repeat=repeat)
    trial.track(model=model, optimizer=optimizer, loader=loader, **more)
    return model, optimizer, loader


def loss_of(model, batch):
    tick()
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def step(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := loss_of(model, batch)).backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def error(model):
    return nn.functional.mse_loss(model(X), Y).item()


# These resume in the middle of an epoch.


@resumes("mid-epoch")
def docs(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            loss = loss_of(model, (x, y))
            loss.backward()
            optimizer.step()
        trial.report(loss=error(model), last=loss)


@resumes("mid-epoch")
def timers(trial):
    model, optimizer, loader = tracked(trial)
    began, today, waited = time.time(), datetime.now(), 0.0
    for epoch in range(trial.step, EPOCHS):
        epoch_began = end = time.perf_counter()
        for batch in loader:
            waited += time.perf_counter() - end
            step(model, optimizer, batch)
            end = time.perf_counter()
        LOG.debug("%s %s %s", epoch, time.perf_counter() - epoch_began, waited)
        trial.report(loss=error(model))
    LOG.debug("%s %s", time.time() - began, datetime.now() - today)


@resumes("mid-epoch")
def progress_bars(trial):
    model, optimizer, loader = tracked(trial)
    for epoch in trange(trial.step, EPOCHS, file=io.StringIO()):
        bar = tqdm(loader, desc=f"epoch {epoch}", file=io.StringIO())
        for batch in bar:
            bar.set_postfix(loss=step(model, optimizer, batch))
        trial.report(loss=error(model))


class Stopwatch:
    def __init__(self):
        self.began = time.monotonic()


@resumes("mid-epoch")
def optional_bar_and_log_file(trial):
    model, optimizer, loader = tracked(trial)
    watch, verbose = Stopwatch(), True
    with Path("log").open("a") as log:
        for _ in tqdm(range(trial.step, EPOCHS), disable=True):
            for batch in tqdm(loader, disable=True) if verbose else loader:
                with torch.autocast("cpu", enabled=False):
                    loss = step(model, optimizer, batch)
                print(loss, time.monotonic() - watch.began, file=log)
            trial.report(loss=error(model))


@resumes("mid-epoch")
def sums_in_a_tracked_dict(trial):
    model, optimizer, loader = tracked(trial, state=(state := {"best": 9.0}))
    for _ in range(trial.step, EPOCHS):
        state["total"] = 0.0
        for batch in loader:
            state["total"] += step(model, optimizer, batch)
            _, largest = batch[0].max(0)
        state["best"] = min(state["best"], state["total"])
        trial.report(loss=state["total"], best=state["best"], largest=largest[0])


@resumes("mid-epoch")
def while_loader_epoch(trial):
    model, optimizer, loader = tracked(trial)
    while loader.epoch < EPOCHS:
        for batch in loader:
            step(model, optimizer, batch)
            if loader.current.step % 2:
                trial.report(loss=error(model))


@resumes("mid-epoch")
def counted_while(trial):
    model, optimizer, loader = tracked(trial)
    epoch = trial.step
    while epoch < EPOCHS:
        for batch in loader:
            step(model, optimizer, batch)
        trial.report(loss=error(model))
        epoch += 1


@resumes("mid-epoch")
def rate_from_the_epoch(trial):
    model, optimizer, loader = tracked(trial)
    first = trial.step + 1
    for epoch in range(first, EPOCHS + 1):
        rate = 0.1 / epoch
        optimizer.param_groups[0]["lr"], model[1].p = rate, rate
        loader.set_epoch(epoch - 1)
        for batch in loader:
            step(model, optimizer, batch)
        trial.report(loss=error(model), rate=rate)
    return rate


def train_one_epoch(model, optimizer, scheduler, loader, epoch):
    model.train()
    for batch in loader:
        LOG.debug("%s %s", epoch, step(model, optimizer, batch))
        scheduler.step()


def fit(trial, model, optimizer, scheduler, loader, start):
    for epoch in range(start, EPOCHS):
        train_one_epoch(model, optimizer, scheduler, loader, epoch)
        trial.report(loss=error(model.eval()))


@resumes("mid-epoch")
def helpers(trial):
    model, optimizer, loader = tracked(trial)
    trial.track(scheduler=(scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)))
    fit(trial, model, optimizer, scheduler, loader, trial.step)


@resumes("mid-epoch")
def validation_loaders(trial):
    model, optimizer, loader = tracked(trial)
    held_out, torchs = fl.Loader(DATA, 8), DataLoader(DATA, 8, shuffle=True)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        total = 0.0
        for x, _y in itertools.chain(held_out, torchs):
            total += model(x).sum().item()
        trial.report(loss=total)


class Engine:
    def __init__(self):
        self.model, self.optimizer = learner()
        self.loader, self.seen, self.best = fl.Loader(DATA, 4, shuffle=True), 0, 9.0

    def fit(self, trial):
        for _ in range(trial.step, EPOCHS):
            self.train_epoch()
            self.best = min(self.best, error(self.model))
            trial.report(loss=self.best, seen=self.seen)

    def train_epoch(self):
        for batch in self.loader:
            step(self.model, self.optimizer, batch)
            self.seen += 1


class SavedEngine(Engine):
    def state_dict(self):
        return {"seen": self.seen, "best": self.best}

    def load_state_dict(self, state):
        self.seen, self.best = state["seen"], state["best"]


def fit_engine(trial, engine, /, **more):
    trial.track(model=engine.model, optimizer=engine.optimizer, loader=engine.loader, **more)
    engine.fit(trial)


@resumes("mid-epoch")
def class_with_a_state_dict(trial):
    fit_engine(trial, engine := SavedEngine(), engine=engine)


@resumes("mid-epoch")
def language_model(trial):
    model, optimizer, loader = tracked(trial, repeat=True, state=(state := {"step": 0}))
    batches = iter(loader)
    for number in range(state["step"], STEPS):
        optimizer.param_groups[0]["lr"] = 0.1 * min(1, (number + 1) / 6)
        loss = step(model, optimizer, next(batches))
        state["step"] = number + 1
        if number % 4 == 3:
            trial.report(loss=loss)


def forever(loader):
    while True:
        yield from loader


@resumes("mid-epoch")
def endless_generator(trial):
    model, optimizer, loader = tracked(trial)
    for batch in forever(loader):
        step(model, optimizer, batch)
        if loader.current.step % 4 == 3:
            trial.report(loss=error(model))
        if loader.current.step == STEPS - 1:
            break


@resumes("mid-epoch")
def accumulation_by_the_loaders_step(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            loss_of(model, batch).backward()
            if loader.current.step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        trial.report(loss=error(model))


class Scaled(Dataset):
    def __init__(self):
        self._scale, self.weights = 1.0, torch.ones(len(X))

    def set_scale(self, scale):
        self._scale = scale

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] * self._scale * self.weights[index], Y[index]


class SavedScaled(Scaled):
    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def fit_with(trial, after_epoch, dataset=DATA, /, **more):
    model, optimizer = learner()
    loader = fl.Loader(dataset, 4, shuffle=True)
    trial.track(model=model, optimizer=optimizer, loader=loader, **more)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        after_epoch(model, loader)
        trial.report(loss=error(model), rows=len(loader.dataset))


def halve_weights(model, loader):
    loader.dataset.weights *= 0.5


@resumes("mid-epoch")
def tracked_dataset(trial):
    fit_with(trial, halve_weights, data := SavedScaled(), data=data)


class Caching(Scaled):
    def __getitem__(self, index):
        return vars(self).setdefault("cache", {}).setdefault(index, super().__getitem__(index))


@resumes("mid-epoch")
def dataset_that_is_only_measured(trial):
    fit_with(trial, lambda *_: None, Caching())


@resumes("mid-epoch")
def hooks_from_the_start_and_a_numpy_number(trial):
    model, optimizer, loader = tracked(trial, state=(state := {"scale": np.float32(1)}))
    model[0].weight.register_hook(lambda grad: grad * float(state["scale"]))
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
            state["scale"] *= np.float32(1.1) if type(state["scale"]) is np.float32 else 0
        trial.report(loss=error(model), scale=state["scale"])


@resumes("mid-epoch")
def tracked_generators(trial):
    pythons, numpys, torchs = random.Random(0), np.random.default_rng(0), torch.Generator()
    model, optimizer, loader = tracked(trial, pythons=pythons, numpys=numpys, torchs=torchs)
    for _ in range(trial.step, EPOCHS):
        for x, y in loader:
            noise = pythons.gauss() + numpys.random() + torch.rand((), generator=torchs)
            step(model, optimizer, (x + noise, y))
        trial.report(loss=error(model))


@resumes("mid-epoch")
def generators_in_a_tracked_dict(trial):
    state = {"kept": (kept := np.random.RandomState(0)), "replaced": []}
    model, optimizer, loader = tracked(trial, state=state)
    for epoch in range(trial.step, EPOCHS):
        philox = np.random.Generator(np.random.Philox(epoch))
        state["replaced"] = [philox, random.Random(epoch), torch.Generator().manual_seed(epoch)]
        for x, y in loader:
            noise = kept.normal() + state["replaced"][0].random() + state["replaced"][1].random()
            step(model, optimizer, (x + noise, y + torch.rand((), generator=state["replaced"][2])))
        trial.report(loss=error(model))


def own_file(name):
    return Path(f"{LOG.calls}-{name}")


@resumes("mid-epoch")
def timer_bar_log_and_weights_that_are_never_read(trial):
    model, optimizer, loader = tracked(trial)
    began = time.time()
    own_file("log").write_text("loss\n")
    for _ in range(trial.step, EPOCHS):
        for batch in tqdm(loader, file=io.StringIO()):
            with own_file("log").open("a") as log:
                print(step(model, optimizer, batch), time.time() - began, file=log)
            torch.save(model.state_dict(), own_file("last.pt"))
        trial.report(loss=error(model))


@resumes("mid-epoch")
def best_weights_reloaded_for_the_test(trial):
    model, optimizer, loader = tracked(trial, state=(state := {"best": 9.0}))
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        if (loss := error(model)) < state["best"]:
            state["best"] = loss
            torch.save(model.state_dict(), own_file("best.pt"))
        trial.report(loss=loss)
    model.load_state_dict(torch.load(own_file("best.pt")))
    trial.report(test=error(model))


@resumes("mid-epoch")
def settings_of_the_process_from_the_start(trial):
    os.environ["LOOP_SCALE"] = "2"
    torch.backends.cudnn.benchmark = True
    nn.modules.module.register_module_forward_hook(lambda _, x, y: y * 0.9)
    np.save(own_file("targets.npy"), Y.numpy())
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        for x, y in loader:
            step(model, optimizer, (x * int(os.environ["LOOP_SCALE"]), y))
        trial.report(loss=error(model) + np.load(own_file("targets.npy")).max())


class Jittered(Scaled):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return X[index] + self.rng.random(), Y[index]


@resumes("mid-epoch")
def generator_of_the_dataset(trial):
    fit_with(trial, lambda *_: None, Jittered())


@resumes("mid-epoch")
def tracked_generator_of_the_dataset(trial):
    fit_with(trial, lambda *_: None, data := Jittered(), rng=data.rng)


# These resume at the start of an epoch.


@resumes("epoch", "`total` has changed")
def running_sum(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        total = 0.0
        for batch in loader:
            total += step(model, optimizer, batch)
        trial.report(loss=total / len(loader))
    return total


@resumes("epoch", "`i` depends on the batches")
def cifar_tutorial(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        running_loss = 0.0
        for i, data in enumerate(loader, 0):
            running_loss += step(model, optimizer, data)
            if i % 3 == 2:
                running_loss = 0.0
        trial.report(loss=running_loss)


@resumes("epoch", "`i` depends on the batches")
def accumulation_by_enumerate(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        for i, batch in enumerate(tqdm(loader, file=io.StringIO())):
            loss_of(model, batch).backward()
            if i % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        trial.report(loss=error(model))


@resumes("epoch", "`batch_idx` depends on the batches")
def optunas_example(trial):
    model, optimizer = learner()
    trial.track(model=model, optimizer=optimizer, loader=(loader := fl.Loader(DATA, 2, True)))
    for _ in range(trial.step, EPOCHS):
        for batch_idx, batch in enumerate(loader):
            step(model, optimizer, batch)
            if batch_idx == BATCHES - 1:
                break
        trial.report(loss=error(model))


@resumes("epoch", "this statement depends on the batches")
def sum_over_a_generator(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        trial.report(loss=sum(step(model, optimizer, batch) for batch in loader))


@resumes("epoch", "this statement depends on the batches")
def list_of_losses(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        losses = [step(model, optimizer, batch) for batch in loader]
        trial.report(loss=np.mean(losses))


class AverageMeter:
    def __init__(self):
        self.sum, self.count = 0.0, 0

    def update(self, value):
        self.sum, self.count = self.sum + value, self.count + 1


def train_with_meter(model, optimizer, loader):
    losses = AverageMeter()
    for batch in loader:
        losses.update(step(model, optimizer, batch))
    return losses.sum / losses.count


@resumes("epoch", "`losses.")
def imagenet_meters(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        trial.report(loss=train_with_meter(model, optimizer, loader))


@resumes("epoch", "`hidden` has changed")
def hidden_state_of_an_rnn(trial):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        hidden = torch.zeros(4, 2)
        for x, y in loader:
            step(model, optimizer, (hidden := 0.5 * hidden + x, y))
        trial.report(loss=error(model))


@resumes("epoch", "`first` depends on the batches")
def two_loaders(trial):
    model, optimizer, loader = tracked(trial)
    trial.track(other=(other := fl.Loader(DATA, 4, shuffle=True, seed=5)))
    for _ in range(trial.step, EPOCHS):
        for first, second in zip(loader, other, strict=True):
            step(model, optimizer, (first[0], second[1]))
        trial.report(loss=error(model))


@resumes("epoch", "this statement depends on the batches")
def slices_of_an_endless_loader(trial):
    model, optimizer, loader = tracked(trial, repeat=True)
    batches = iter(loader)
    for _ in range(trial.step, EPOCHS):
        for batch in itertools.islice(batches, BATCHES):
            step(model, optimizer, batch)
        trial.report(loss=error(model))


@resumes("epoch", "`number` would not continue")
def steps_from_the_reports(trial):
    model, optimizer, loader = tracked(trial, repeat=True)
    batches = iter(loader)
    for number in range(trial.step * BATCHES, STEPS):
        step(model, optimizer, next(batches))
        if number % BATCHES == BATCHES - 1:
            trial.report(loss=error(model))


@resumes("epoch", "`total` has changed")
def phases_of_the_transfer_tutorial(trial):
    model, optimizer, loader = tracked(trial)
    loaders = {"train": loader, "val": fl.Loader(DATA, 8)}
    for _ in range(trial.step, EPOCHS):
        for phase in ["train", "val"]:
            total = 0.0
            for batch in loaders[phase]:
                total += step(model, optimizer, batch) if phase == "train" else error(model)
        trial.report(loss=total)


@resumes("epoch")
def dataloader_with_a_checkpoint_after_each_epoch(trial):
    model, optimizer = learner()
    trial.track(model=model, optimizer=optimizer)
    loader = DataLoader(DATA, 4, shuffle=True)
    for _ in range(trial.step, EPOCHS):
        total = sum(step(model, optimizer, batch) for batch in loader)
        trial.report(loss=total)
        trial.checkpoint()


@resumes("epoch")
def dataloader_with_a_checkpoint_before_each_epoch(trial):
    model, optimizer = learner()
    trial.track(model=model, optimizer=optimizer)
    for _ in range(trial.step, EPOCHS):
        trial.checkpoint()
        for batch in DataLoader(DATA, 4, shuffle=True):
            step(model, optimizer, batch)
        trial.report(loss=error(model))


@resumes("epoch")
def lightning_module(trial):
    import lightning

    from feedline.integrations.lightning import ReportCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = learner()[0]

        def training_step(self, batch):
            self.log("loss", loss := loss_of(self.net, batch), on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    off = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    options = dict.fromkeys(off, False) | {"accelerator": "cpu", "max_epochs": EPOCHS}
    trainer = lightning.Trainer(callbacks=[ReportCallback(trial)], **options)
    trainer.fit(Module(), DataLoader(DATA, 4, shuffle=True))


def fit_trainer(callback, before=lambda model: None):
    import transformers as hf

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = learner()[0]

        def forward(self, x, labels):
            return {"loss": loss_of(self.net, (x, labels))}

    options = {"logging_strategy": "epoch", "save_strategy": "no", "dataloader_pin_memory": False}
    args = hf.TrainingArguments(
        "output",
        per_device_train_batch_size=4,
        num_train_epochs=EPOCHS,
        learning_rate=0.1,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    before(model := Model())
    rows = [{"x": x, "labels": y} for x, y in DATA]
    hf.Trainer(model, args, train_dataset=rows, callbacks=[callback]).train()


@resumes("mid-epoch")
def trainer_with_our_callback(trial):
    from feedline.integrations.transformers import ReportCallback

    fit_trainer(ReportCallback(trial))


# These start over.


@resumes("start", "add ReportCallback(trial)")
def trainer_with_a_callback_that_checkpoints(trial):
    from transformers import TrainerCallback

    class Report(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            trial.report(loss=logs.get("loss"))
            trial.checkpoint()

    fit_trainer(Report(), before=lambda model: trial.track(model=model))


@resumes("start", "trial.track(scheduler=scheduler)")
def untracked_scheduler(trial):
    model, optimizer, loader = tracked(trial)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / 20)
    fit(trial, model, optimizer, scheduler, loader, trial.step)


@resumes("start", 'state["best"]')
def early_stopping(trial):
    model, optimizer, loader = tracked(trial)
    best, patience = 9.0, 0
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        loss = error(model)
        best, patience = (loss, 0) if loss < best else (best, patience + 1)
        trial.report(loss=best, patience=patience)


@resumes("start", "trial.track(optimizer=optimizer)")
def optimizer_made_at_unfreezing(trial):
    model, optimizer, loader = tracked(trial)
    for epoch in range(trial.step, EPOCHS):
        if epoch == 1:
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for batch in loader:
            step(model, optimizer, batch)
        trial.report(loss=error(model))


@resumes("start", "for epoch in range(loader.epoch, epochs)")
def epochs_from_zero(trial):
    model, optimizer, loader = tracked(trial, state=(state := {"updates": 0}))
    for epoch in range(EPOCHS):  # noqa: B007
        for batch in loader:
            step(model, optimizer, batch)
            state["updates"] += 1
        trial.report(loss=error(model), updates=state["updates"])


@resumes("start", "the loop over `batch`")
def checkpoint_inside_a_dataloaders_loop(trial):
    model, optimizer = learner()
    trial.track(model=model, optimizer=optimizer)
    for _ in range(trial.step, EPOCHS):
        for batch in DataLoader(DATA, 4):
            step(model, optimizer, batch)
            trial.checkpoint()
        trial.report(loss=error(model))


@resumes("start", "trial.track(scheduler=scheduler)")
def untracked_scheduler_with_a_dataloader(trial):
    model, optimizer = learner()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / 20)
    trial.track(model=model, optimizer=optimizer)
    for epoch in range(trial.step, EPOCHS):
        train_one_epoch(model, optimizer, scheduler, DataLoader(DATA, 4), epoch)
        trial.report(loss=error(model))
        trial.checkpoint()


@resumes("start", "Make trial.checkpoint() the loop's last statement")
def work_after_the_checkpoint(trial):
    model, optimizer = learner()
    trial.track(model=model, optimizer=optimizer)
    for epoch in range(trial.step, EPOCHS):
        for batch in DataLoader(DATA, 4):
            step(model, optimizer, batch)
        trial.report(loss=error(model))
        trial.checkpoint()
        optimizer.param_groups[0]["lr"] = 0.1 / (epoch + 2)


@resumes("start", "`self.")
def class_that_holds_the_counters(trial):
    fit_engine(trial, Engine())


@resumes("start", "`seen` has changed")
def counter_in_a_closure(trial):
    model, optimizer, loader = tracked(trial)
    seen = 0

    def train():
        nonlocal seen
        for batch in loader:
            step(model, optimizer, batch)
            seen += 1

    for _ in range(trial.step, EPOCHS):
        train()
        trial.report(loss=error(model), seen=seen)


GLOBAL_STEP = 0


def counted_step(model, optimizer, batch):
    global GLOBAL_STEP
    GLOBAL_STEP += 1
    optimizer.param_groups[0]["lr"] = 0.1 / GLOBAL_STEP
    step(model, optimizer, batch)


@resumes("start", "`GLOBAL_STEP` has changed")
def global_counter(trial):
    global GLOBAL_STEP
    GLOBAL_STEP = 0
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            counted_step(model, optimizer, batch)
        trial.report(loss=error(model))


@resumes("start", "trial.track(average=average)")
def untracked_moving_average(trial):
    model, optimizer, loader = tracked(trial)
    average = copy.deepcopy(model)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
            for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(parameter.data, 0.1)
        trial.report(loss=error(average))


@resumes("start", "Add trial.track(rng=rng)")
def generator_of_its_own(trial):
    model, optimizer, loader = tracked(trial)
    rng = np.random.default_rng(0)
    for _ in range(trial.step, EPOCHS):
        for x, y in loader:
            step(model, optimizer, (x * rng.random(), y))
        trial.report(loss=error(model))


class Annealed(nn.Linear):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


@resumes("start", "`model.temperature` has changed")
def attribute_of_the_model(trial):
    model, loader = Annealed(2, 1), fl.Loader(DATA, 4, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trial.track(model=model, optimizer=optimizer, loader=loader)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        trial.report(loss=error(model))
        model.temperature *= 1.5


@resumes("start", "`loader.dataset.weights` has changed")
def weights_of_the_dataset(trial):
    fit_with(trial, halve_weights, Scaled())


@resumes("start", "`loader.dataset.dataset` has changed")
def setter_under_a_subset(trial):
    subset = Subset(Scaled(), range(len(X)))
    fit_with(trial, lambda _, loader: loader.dataset.dataset.set_scale(0.5), subset)


def doubled(samples):
    return [2 * column for column in torch.utils.data.default_collate(samples)]


@resumes("start", "`loader.collate_fn` has changed")
def replaced_collate_fn(trial):
    fit_with(trial, lambda _, loader: setattr(loader, "collate_fn", doubled))


@resumes("start", "`model's hooks` has changed")
def late_hook_on_a_weight(trial):
    fit_with(trial, lambda model, _: model[0].weight.register_hook(lambda grad: grad * 0))


@resumes("start", "`model's hooks` has changed")
def late_forward_hook(trial):
    fit_with(trial, lambda model, _: model.register_forward_hook(lambda _, x, y: y / 2))


@resumes("start", "`model's layers` has changed")
def replaced_layer(trial):
    fit_with(trial, lambda model, _: model.add_module("3", nn.Tanh()))


@resumes("start", "`trial.scale` has changed")
def attribute_of_the_trial(trial):
    model, optimizer, loader = tracked(trial)
    trial.scale = 1.0
    for _ in range(trial.step, EPOCHS):
        for x, y in loader:
            step(model, optimizer, (x * trial.scale, y))
        trial.scale *= 0.5
        trial.report(loss=error(model))


@resumes("start", "`loop_styles.GLOBAL_STEP` has changed")
def counter_in_a_module(trial):
    model, optimizer, loader = tracked(trial)
    config = sys.modules[__name__]
    config.GLOBAL_STEP = 0
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
            config.GLOBAL_STEP += 1
        trial.report(loss=error(model), steps=config.GLOBAL_STEP)


class Count:
    epochs = 0


@resumes("start", "a value in `Count` has changed and is not tracked. Keep that value in a dict")
def counter_in_a_class(trial):
    model, optimizer, loader = tracked(trial)
    Count.epochs = 0
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        Count.epochs += 1
        trial.report(loss=error(model), epochs=Count.epochs)


@dataclass
class Noisy(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index] + random.random()


@resumes("start", "trial.track(held_out=held_out)")
def untracked_loader_that_draws(trial):
    model, optimizer, loader = tracked(trial)
    held_out = fl.Loader(Noisy(), 4, seed=1)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        trial.report(loss=sum(model(x).sum() for x in held_out))


@resumes("start", "the loop over `number, batch`")
def cycle_of_the_first_epoch(trial):
    model, optimizer, loader = tracked(trial)
    for number, batch in zip(range(STEPS), itertools.cycle(loader), strict=False):
        step(model, optimizer, batch)
        if number % BATCHES == BATCHES - 1:
            trial.report(loss=error(model))


@resumes("start", "`noise` is not as it was")
def draw_at_the_top_of_the_epoch(trial):
    """Only the resume can tell that it draws another value."""
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        noise = torch.rand(())
        for x, y in loader:
            step(model, optimizer, (x + noise, y))
        trial.report(loss=error(model))


def reloading(trial, save, load):
    """The set-up of a resumed call writes the file again, with other weights."""
    model, optimizer = learner()
    save(model.state_dict(), own_file("best"))
    trial.track(model=model, optimizer=optimizer, loader=(loader := fl.Loader(DATA, 4)))
    for epoch in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        if epoch == 0:
            save(model.state_dict(), own_file("best"))
        else:
            model.load_state_dict(load(own_file("best")))
        trial.report(loss=error(model))


@resumes("start", "-best, which has changed since")
def best_weights_reloaded_in_the_loop(trial):
    reloading(trial, torch.save, torch.load)


@resumes("start", "-best, which has changed since")
def safetensors_reloaded_in_the_loop(trial):
    reloading(trial, save_file, load_file)


def count_in_a_file(*_):
    path = own_file("count")
    path.write_text(str(count := int(path.read_text()) + 1 if path.exists() else 1))
    return count


@resumes("start", "-count, which")
def counter_in_a_file(trial):
    own_file("count").unlink(missing_ok=True)
    fit_with(trial, lambda model, _: model[0].bias.data.add_(count_in_a_file()))


@resumes("start", "-losses, which has changed since")
def log_that_is_read_at_the_end(trial):
    model, optimizer, loader = tracked(trial)
    own_file("losses").write_text("")
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            with own_file("losses").open("a") as log:
                print(step(model, optimizer, batch), file=log)
        trial.report(loss=error(model))
    return np.loadtxt(own_file("losses")).mean()


def count_in_the_environment(model, _):
    os.environ[f"LOOP_{EPOCHS}"] = count = os.environ.get(f"LOOP_{EPOCHS}", "") + "."
    model[0].bias.data.add_(len(count))


@resumes("start", "`os.environ['LOOP_3']` has changed")
def counter_in_the_environment(trial):
    os.environ["LOOP_3"] = ""
    fit_with(trial, count_in_the_environment)


def count_in_a_library(model, _):
    torch.loop_epochs += 1
    model[0].bias.data.add_(torch.loop_epochs)


@resumes("start", "`torch.loop_epochs` has changed")
def counter_in_a_library(trial):
    torch.loop_epochs = 0
    fit_with(trial, count_in_a_library)


@resumes("start", "`the option float32_matmul_precision` has changed")
def late_option_of_torch(trial):
    fit_with(trial, lambda *_: torch.set_float32_matmul_precision("medium"))


@resumes("start", "`torch's global hooks` has changed")
def late_global_hook(trial):
    fit_with(
        trial, lambda *_: nn.modules.module.register_module_forward_hook(lambda _, x, y: y / 2)
    )


class Fading(Scaled):
    def __getitem__(self, index):
        self.weights[index] *= 0.5
        return super().__getitem__(index)


@resumes("start", "`loader.dataset.dataset.weights` has changed")
def array_that_the_dataset_changes(trial):
    fit_with(trial, lambda *_: None, Subset(Fading(), range(len(X))))


class SavedFading(Fading, SavedScaled):
    pass


@resumes("start", "`loader.dataset` changes while the loader reads it")
def tracked_dataset_that_changes_itself(trial):
    fit_with(trial, lambda *_: None, data := SavedFading(), data=data)


@resumes("start", "`data` had changed again")
def tracked_dataset_changed_at_the_top_of_the_epoch(trial):
    (model, optimizer), loader = learner(), fl.Loader(data := SavedScaled(), 4)
    trial.track(model=model, optimizer=optimizer, loader=loader, data=data)
    for _ in range(trial.step, EPOCHS):
        data.weights *= 0.5
        for batch in loader:
            step(model, optimizer, batch)
        trial.report(loss=error(model))


@resumes("start", "copy.deepcopy(model.state_dict())")
def best_weights_that_are_no_copy(trial):
    model, optimizer, loader = tracked(trial, state=(state := {}))
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        state.setdefault("best", model.state_dict())
        trial.report(loss=error(model))
    model.load_state_dict(state["best"])
    return error(model)


@resumes("start", "`best` has changed")
def best_weights_in_a_buffer(trial):
    (model, optimizer, loader), best = tracked(trial), io.BytesIO()
    for epoch in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        if epoch == 0:
            torch.save(model.state_dict(), best)
        trial.report(loss=error(model))
    best.seek(0)
    model.load_state_dict(torch.load(best))
    return error(model)


def fit_at_rates(trial, rate_of):
    model, optimizer, loader = tracked(trial)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            optimizer.param_groups[0]["lr"] = rate_of(model)
            step(model, optimizer, batch)
        trial.report(loss=error(model))


@resumes("start", "has changed")
def schedule_read_from_a_buffer(trial):
    schedule = io.StringIO("".join(f"{0.1 / (1 + n)}\n" for n in range(STEPS)))
    fit_at_rates(trial, lambda _: float(next(schedule)))


@resumes("start", "has changed")
def counter_of_a_thread(trial):
    def rate(model):
        own.count += 1
        return 0.1 / own.count

    own = threading.local()
    own.count = 0
    fit_at_rates(trial, rate)


@resumes("start", "`draw's cache` has changed")
def cached_draw(trial):
    @functools.cache
    def draw():
        return random.uniform(0.01, 0.1)

    fit_at_rates(trial, lambda _: draw())


@resumes("start", "`bar.n` has changed")
def warm_up_by_a_bar(trial):
    (model, optimizer, loader), bar = tracked(trial), tqdm(total=STEPS, file=io.StringIO())
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            bar.update()
            optimizer.param_groups[0]["lr"] = 0.1 * bar.n / STEPS
            step(model, optimizer, batch)
        trial.report(loss=error(model))


@resumes("start", "`model.scale` has changed")
def tensor_on_a_model_of_torch(trial):
    model, optimizer, loader = tracked(trial)
    model.scale = torch.ones(())
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        model.scale *= 2
        trial.report(loss=error(model) * model.scale)


class Decaying(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        super().step()


class Wrapping(torch.optim.Optimizer):
    """As sharpness-aware minimisation is usually written, it does not save the inner momentum."""

    def __init__(self, parameters, rate):
        super().__init__(parameters, {"lr": rate})
        self.inner = torch.optim.SGD(self.param_groups, rate, momentum=0.9)

    def step(self):
        self.inner.step()


class Halving(torch.optim.Optimizer):
    def __init__(self, parameters, rate):
        super().__init__(parameters, {"lr": rate})
        self.factor = 0.5

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            weight -= self.defaults["lr"] * velocity.lerp_(weight.grad, self.factor)


def fit_by(trial, kind):
    model, loader = learner()[0], fl.Loader(DATA, 4, shuffle=True)
    trial.track(model=model, optimizer=(optimizer := kind(model.parameters(), 0.1)), loader=loader)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        trial.report(loss=error(model))


@resumes("start", "`optimizer.count` has changed")
def optimizer_with_a_counter(trial):
    fit_by(trial, Decaying)


@resumes("start", "`optimizer.inner` has changed")
def optimizer_around_another(trial):
    fit_by(trial, Wrapping)


@resumes("mid-epoch")
def optimizer_that_keeps_all_in_its_state(trial):
    fit_by(trial, Halving)


@resumes("start", "`model.0.weight.average` has changed")
def average_on_a_weight(trial):
    model, optimizer, loader = tracked(trial)
    model[0].weight.average = torch.zeros(4, 2)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
            model[0].weight.average.lerp_(model[0].weight.detach(), 0.5)
        trial.report(loss=model[0].weight.average.sum())


@resumes("start", "`noise` has changed")
def mode_of_an_untracked_module(trial):
    (model, optimizer, loader), noise = tracked(trial), nn.Dropout(0.5)
    for _ in range(trial.step, EPOCHS):
        for x, y in loader:
            step(model, optimizer, (noise(x), y))
        noise.eval()
        trial.report(loss=error(model))


@resumes("start", "`probe.grad` has changed")
def gradient_of_an_untracked_tensor(trial):
    (model, optimizer, loader), probe = tracked(trial), torch.ones(1, 2, requires_grad=True)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        model(probe).sum().backward()
        trial.report(loss=probe.grad.sum())


@resumes("mid-epoch")
def default_dict_and_shared_list_in_a_tracked_dict(trial):
    state = {"sums": defaultdict(float), "losses": []}
    model, optimizer, loader = tracked(trial, state=state)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            state["losses"].append(loss := step(model, optimizer, batch))
            state["sums"][len(state["losses"]) % 2] += loss
        state.setdefault("first", state["losses"])
        sums, state["sums"] = state["sums"], defaultdict(float)
        trial.report(loss=sum(sums.values()), total=sum(state["first"]))


@resumes("start", "`state's classes` has changed")
def special_dict_in_a_tracked_dict(trial):
    model, optimizer, loader = tracked(trial, state=(state := {}))
    for epoch in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
        trial.report(loss=state.setdefault("by epoch", defaultdict(lambda: 1.0))[epoch])


def fit_by_factor(trial, factor):
    (model, optimizer), loader = learner(), fl.Loader(DATA, 4, shuffle=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    trial.track(model=model, optimizer=optimizer, loader=loader, scheduler=scheduler)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
            scheduler.step()
        trial.report(loss=error(model))


@resumes("start", "`factors` has changed")
def scheduler_whose_function_counts(trial):
    factors = [1 / (1 + n) for n in range(STEPS + 1)]
    fit_by_factor(trial, lambda _: factors.pop(0))


@resumes("mid-epoch")
def scheduler_with_a_pure_function(trial):
    fit_by_factor(trial, lambda count: 1 / (1 + count))


@resumes("start", "`loader.seen` has changed")
def counter_on_the_loader(trial):
    model, optimizer, loader = tracked(trial)
    loader.seen = 0
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            step(model, optimizer, batch)
            loader.seen += 1
        trial.report(loss=error(model) / loader.seen)


@resumes("mid-epoch")
def pure_cache_log_in_memory_and_bar_beside_another_n(trial):
    rate = functools.cache(lambda epoch: 0.1 / (1 + epoch))
    log, bar, options = io.StringIO(), tqdm(file=io.StringIO()), SimpleNamespace(n=EPOCHS)
    model, optimizer, loader = tracked(trial, state=(state := {}))
    for epoch in range(trial.step, options.n):
        for batch in loader:
            optimizer.param_groups[0]["lr"] = rate(epoch)
            print(step(model, optimizer, batch), file=log)
            bar.update()
        state["best"] = copy.deepcopy(model.state_dict())
        trial.report(loss=error(model))


if __name__ == "__main__":  # The tests hold each loop to its place.
    for place, count in Counter(where for _, where, _ in STYLES.values()).items():
        print(f"{place}: {count} of {len(STYLES)} loops")
