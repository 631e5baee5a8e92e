"""The ray engine and the trainable, on a Ray that the calling program has started."""

import csv
import os
import time
from collections import defaultdict
from pathlib import Path

import pytest
import ray
import safetensors.torch
import torch
from ray import tune
from ray.tune.logger import CSVLoggerCallback, TBXLoggerCallback
from ray.tune.schedulers import PopulationBasedTraining
from tensorboardX.proto.event_pb2 import Event

import feedline as fl
from feedline.errors import ArgumentError, ExperimentError, WorkFailed

pytestmark = pytest.mark.usefixtures("ray_instance")

ON_CPU = {"gpus": 0}
CHOICES = {"inputs": {"a": {"type": {"choice": ["number", "rank"]}}, "b": None}}


class Recorder(tune.Callback):
    def __init__(self):
        self.calls, self.configs = defaultdict(list), {}

    def on_trial_start(self, iteration, trials, trial, **info):
        self.calls[str(trial)].append("start")
        self.configs[str(trial)] = trial.config

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.calls[str(trial)].append((result["training_iteration"], result["val_loss"]))

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.calls[str(trial)].append("complete")

    def on_trial_error(self, iteration, trials, trial, **info):
        self.calls[str(trial)].append("error")


def calls_for(trial):
    epochs = [(epoch["epoch"], epoch["val_loss"]) for epoch in trial["history"]]
    return ["start", *epochs, "error" if trial["state"] == "failed" else "complete"]


def tensorboard_values(folder):
    """A record is its length in eight bytes, then the event between two checksums."""
    [file] = Path(folder).glob("events.out.tfevents.*")
    content = file.read_bytes()
    while content:
        size = int.from_bytes(content[:8], "little")
        yield from Event.FromString(content[12 : 12 + size]).summary.value
        content = content[16 + size :]


def wait_until_all_is_free():
    while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:
        time.sleep(0.05)


def test_fused_folds_and_the_control_are_as_without_ray_and_callbacks_see_each_trial(
    project, tune_here, outcome
):
    search = {"folds": 2, "control": True, "fuse": True, "ensemble": True}
    experiment = project.experiment(search=search, resources=ON_CPU)
    recorder = Recorder()
    callbacks = [recorder, TBXLoggerCallback(), CSVLoggerCallback()]
    shown = fl.tune(experiment, out="run", engine="ray", jobs=1, callbacks=callbacks).to_dict()
    assert outcome("run") == tune_here(experiment, "here")

    trials = {f"trial_{trial['number']}": trial for trial in shown["trials"]}
    trials[f"control_{shown['best']['number']}"] = shown["control"]
    assert recorder.calls == {name: calls_for(trial) for name, trial in trials.items()}
    assert recorder.configs == {name: trial["params"] for name, trial in trials.items()}

    losses = [epoch["val_loss"] for epoch in trials["trial_1"]["history"]]
    values = list(tensorboard_values("run/tune/trial_1"))
    assert [v.simple_value for v in values if v.tag == "ray/tune/val_loss"] == pytest.approx(losses)
    assert any(b"train.optimizer.lr" in v.metadata.plugin_data.content for v in values)
    with Path("run/tune/trial_1/progress.csv").open() as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == losses

    assert ray.is_initialized()
    wait_until_all_is_free()


def test_data_choices_and_the_final_fit_are_as_without_ray(project, tune_here, outcome):
    model = {"class": "tabular", "params": {"width": 8}}
    experiment = project.experiment(
        data=CHOICES, model=model, search={"folds": 2}, resources=ON_CPU
    )
    shown = fl.tune(experiment, out="run", engine="ray", jobs=2).to_dict()
    assert shown["final_fit"] == "complete"
    assert outcome("run") == tune_here(experiment, "here")


def test_a_local_run_resumes_on_one_reused_actor_with_pruning_a_failure_and_a_death(
    project, tune_here, outcome, capfd, monkeypatch
):
    driver = os.getpid()

    class Net(torch.nn.Linear):
        def __init__(self, in_features, out_features, width):
            super().__init__(in_features, out_features)
            self.width, self.steps = width, 0

        def forward(self, x):
            self.steps += self.training and len(x) > 10  # The check's batches are smaller.
            if self.width == 5 and self.steps == 6:
                raise ValueError("unlucky")
            if os.getpid() != driver and self.training and self.steps == 1:
                print("process", os.getpid())
            doomed = os.getpid() != driver and self.width == 3 and self.steps == 6
            if doomed and not Path("died").exists():
                Path("died").touch()
                os._exit(1)
            return super().forward(x)

    experiment = project.experiment(
        model={"params": {"width": {"choice": list(range(12))}}},
        train={"epochs": 4, "optimizer": {"name": "Adam", "lr": 0.01}},
        search={"sampler": "grid", "trials": 12, "pruner": "asha"},
        resources=ON_CPU,
    )
    expected = tune_here(experiment, "whole", model=Net)
    assert {trial["state"] for trial in expected[0]["trials"]} == {"complete", "pruned", "failed"}
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "0")
    with pytest.raises(SystemExit):
        tune_here(experiment, "run", reports=3, model=Net)
    assert Path("run/trials/0/checkpoint.safetensors").exists()

    capfd.readouterr()
    recorder = Recorder()
    fl.tune(experiment, out="run", model=Net, engine="ray", jobs=1, callbacks=[recorder])
    found = outcome("run")
    for shown, _ in (found, expected):  # A class that travels by value loses its file's name.
        assert shown["trials"][5].pop("error").endswith("ValueError: unlucky.")
    assert found == expected
    for number in (3, 5):
        assert recorder.calls[f"trial_{number}"] == calls_for(expected[0]["trials"][number])
    out, errors = capfd.readouterr()
    assert "Trial 3 lost its worker (its process ended" in errors
    assert len({line for line in errors.splitlines() if line.startswith("process ")}) == 2
    assert "\nprocess " not in f"\n{out}"
    assert "Traceback" not in errors


@pytest.mark.skipif(torch.cuda.is_available(), reason="The GPUs must be make-believe.")
def test_a_worker_takes_the_gpu_that_ray_assigned_and_says_why_it_cannot_start(project):
    with pytest.raises(WorkFailed, match=r"(?i)workers cannot start \(.*(cuda|nvidia).*gpus to 0"):
        fl.tune(project.experiment(), out="run", engine="ray", jobs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [TBXLoggerCallback]}, "Give instances"),
        ({"address": "127.0.0.1:0"}, "already connected to Ray at"),
    ],
)
def test_arguments_that_cannot_work_are_refused(project, options, message):
    with pytest.raises(ArgumentError, match=message):
        fl.tune(project.experiment(resources=ON_CPU), out="run", engine="ray", **options)


def test_the_trainable_runs_under_pbt(project, tune_here, tmp_path):
    experiment = project.experiment(
        forward="pass",
        train={"epochs": 4, "optimizer": {"name": "Adam", "lr": {"choice": [0.03, 1e-9]}}},
        search={"sampler": "grid"},
        resources=ON_CPU,
    )
    leader = tune_here(experiment, "here")[0]["trials"][0]
    trainable = fl.trainable(experiment)
    Path("model.py").unlink()
    assert trainable.search_space()["train.optimizer.lr"].categories == [0.03, 1e-9]

    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"train.optimizer.lr": tune.uniform(0.01, 0.03)},
        resample_probability=0,
        perturbation_factors=(1.5, 1.5),
        synch=True,
    )
    # Not `metrics_dataframe`, which can lose results: when a paused trial goes on, Tune overwrites
    # its log with the copy that it last stored, however old that is.
    recorder = Recorder()
    results = tune.Tuner(
        trainable,
        param_space={"train.optimizer.lr": tune.grid_search([0.03, 1e-9])},
        tune_config=tune.TuneConfig(
            "min", "val_loss", scheduler=scheduler, reuse_actors=True, max_concurrent_trials=2
        ),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0, callbacks=[recorder]),
    ).fit()
    trainable.close()

    assert not results.errors
    good, poor = results
    losses = [epoch["val_loss"] for epoch in leader["history"]]
    [calls] = (calls for name, calls in recorder.calls.items() if good.metrics["trial_id"] in name)
    assert [call for call in calls if call != "start"] == calls_for(leader)[1:]
    # It took over the leader's weights after two epochs, and went on at a rate beyond the range.
    assert poor.config["train.optimizer.lr"] == pytest.approx(0.045)
    assert poor.metrics["epoch"] == 4
    assert losses[1] > poor.metrics["val_loss"] != losses[3]
    weights = safetensors.torch.load_file(Path(good.checkpoint.path, "weights-0.safetensors"))
    kept = safetensors.torch.load_file("here/trials/0/weights-0.safetensors")
    torch.testing.assert_close(weights, kept, rtol=0, atol=0)


@pytest.fixture
def in_process(project, monkeypatch):
    """Makes a trainable's instances here. Without a Tuner, they have no folder of their own."""
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(project.folder))
    threads = torch.get_num_threads()
    yield lambda **sections: fl.trainable(project.experiment(resources=ON_CPU, **sections))
    torch.set_num_threads(threads)


def test_a_restored_trainable_follows_its_own_config_and_not_the_checkpoints(in_process, tmp_path):
    trainable = in_process(train={"optimizer": {"name": "SGD", "lr": 0.1, "momentum": 0.5}})
    first = trainable({})
    first.train()
    first.save(str(tmp_path / "saved"))
    expected = first.train()["val_loss"]

    def next_loss(config):
        trial = trainable(config)
        trial.restore(str(tmp_path / "saved"))
        return trial.train()["val_loss"]

    assert next_loss({}) == expected
    assert next_loss({"train.optimizer.momentum": 0.9}) != expected
    with pytest.raises(ArgumentError, match="checkpoint is of another model"):
        next_loss({"model.params.width": 9})


def test_a_trainables_config_picks_among_the_data_choices(in_process):
    searched, key = in_process(data=CHOICES), "data.inputs.a.type"
    assert searched.search_space()[key].categories == ["number", "rank"]
    plain = in_process(data={"inputs": {"a": "rank", "b": None}})({}).train()["val_loss"]
    losses = [searched(config).train()["val_loss"] for config in ({key: "rank"}, {})]
    assert losses[0] == plain != losses[1]
    with pytest.raises(ArgumentError, match="'a' was not encoded as"):
        searched({key: "category"})


def test_a_trainable_without_a_class_trains_the_default_model(in_process, tmp_path):
    trainable = in_process(model={"class": None}, train={"optimizer": {"lr": 0.01}})
    first, mlp = trainable({}), in_process()({})
    for name, trial in {"mlp": mlp, "tabular": first}.items():
        trial.train()
        trial.save(str(tmp_path / name))
    expected = first.train()["val_loss"]

    def next_loss(config, saved="tabular"):
        trial = trainable(config)
        trial.restore(str(tmp_path / saved))
        return trial.train()["val_loss"]

    assert next_loss({}) == expected != next_loss({"train.optimizer.lr": 0.02})
    with pytest.raises(ArgumentError, match="checkpoint is of another model"):
        next_loss({"model.params.width": 9})
    with pytest.raises(ArgumentError, match=r"set model\.class to mlp"):
        next_loss({}, "mlp")


def test_a_trainable_steps_from_validation_to_validation(in_process, tmp_path):
    train = {"epochs": 1, "batch_size": 15, "accumulate": 2, "validate_every": 3, "warmup": 2}
    trainable = in_process(train=train)
    first, second = trainable({}), trainable({})
    results = [first.train()]
    first.save(str(tmp_path / "saved"))
    results += [first.train(), first.train()]
    assert [(r["validation"], r["done"]) for r in results] == [(1, False), (2, False), (3, True)]
    second.restore(str(tmp_path / "saved"))
    assert [second.train()["val_loss"] for _ in range(2)] == [r["val_loss"] for r in results[1:]]


def test_a_trainables_trial_that_diverges_says_so(in_process):
    trial = in_process(train={"optimizer": {"name": "SGD", "lr": 1e30}})({})
    with pytest.raises(WorkFailed, match="diverged"):
        trial.train()


def test_a_trainable_has_one_worker(project):
    with pytest.raises(ExperimentError, match=r"resources\.workers: it is 2"):
        fl.trainable(project.experiment(resources={"workers": 2}))


def test_an_objective_of_optuna_is_as_without_ray_and_callbacks_get_its_parameters(project):
    from inline_engine import Foreground
    from optuna_objectives import curve
    from ray import tune

    configs = {}

    class Logger(tune.Callback):
        def on_trial_start(self, trial, **_):
            configs[str(trial)] = trial.config

    options = {"trials": 12, "lag": 2, "resources": {"gpus": 0}}
    with Foreground().installed():
        whole = fl.sweep(curve, out="whole", **options).to_dict()
    run = fl.sweep(curve, out="run", engine="ray", jobs=2, callbacks=[Logger()], **options)
    assert run.to_dict() == whole
    assert configs == {f"trial_{trial['number']}": trial["params"] for trial in whole["trials"]}


def test_several_metrics_and_repeats_are_as_without_ray(project):
    from inline_engine import Foreground
    from optuna_objectives import two_objectives

    options = {"mode": ["min", "max"], "repeats": 2, "trials": 4, "resources": {"gpus": 0}}
    with Foreground().installed():
        whole = fl.sweep(two_objectives, out="whole", **options).to_dict()
    assert fl.sweep(two_objectives, out="run", engine="ray", jobs=2, **options).to_dict() == whole
