"""Shared parameters in Ray Tune, on one node."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import ray
import torch
from ray import tune

import feedline as fl

pytestmark = pytest.mark.usefixtures("ray_instance", "by_value")


def in_one_actor(trainable, folder, **options):
    """The last results of three trials that run in turn."""
    grid = tune.Tuner(
        trainable,
        param_space={"number": tune.grid_search([1, 2, 3])},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=str(folder), verbose=0, **options),
    ).fit()
    assert not grid.errors
    results = [result.metrics for result in grid]
    assert len({result["pid"] for result in results}) == 1
    return results


def requested():
    return tune.get_context().get_trial_resources().required_resources


def test_a_reused_actor_gives_each_function_trial_a_fresh_view(tmp_path, shared_files):
    def train(config, data, log):
        data["x"] += config["number"]
        log.append(config["number"])
        yield {"x": data["x"][-1].item(), "log": list(log), "cpus": requested()["CPU"]}

    class Mixin:
        def step(self):
            return super().step() | {"mixed": True}

    train.__mixins__ = (Mixin,)
    data = {"x": np.full(1000, 10)}
    trainable = fl.with_parameters(
        tune.with_resources(train, {"cpu": 3}), data=data, log=fl.lazy(list)
    )
    results = in_one_actor(trainable, tmp_path)
    assert [result["x"] for result in results] == [11, 12, 13]
    assert results[-1]["log"] == [1, 2, 3]
    assert results[0]["cpus"] == 3
    assert results[0]["mixed"]
    assert len(shared_files()) == 1
    del trainable
    gc.collect()
    assert shared_files() == [], "Ray has kept the storage alive"


def test_a_reused_actor_gives_each_class_trial_a_fresh_view(tmp_path, shared_files):
    class Trainer(tune.Trainable):
        def setup(self, config, data):
            self.data = data

        def step(self):
            self.data["x"] += self.config["number"]
            cpus = self.trial_resources.required_resources["CPU"]
            return {"x": self.data["x"][-1].item(), "cpus": cpus}

        def reset_config(self, config):
            return True

    trainable = fl.with_parameters(
        tune.with_resources(Trainer, {"cpu": 2}), data={"x": torch.full((1000,), 10)}
    )
    results = in_one_actor(
        trainable,
        tmp_path,
        stop={"training_iteration": 2},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
    )
    assert [result["x"] for result in results] == [12, 14, 16]
    assert results[0]["cpus"] == 2
    assert len(shared_files()) == 1
    del trainable
    gc.collect()
    assert shared_files() == [], "Ray has kept the storage alive"


def test_a_subclass_of_a_bound_class_runs_as_an_actor():
    class Base:
        def setup(self, config):
            return config

    class Trainer(Base):
        def setup(self, config, data):
            return super().setup(config) + data

    class WithResources(fl.with_parameters(Trainer, data=2)): ...

    actor = ray.remote(WithResources).remote()
    assert ray.get(actor.setup.remote(1)) == 3
    WithResources.close()


FIRST_DRIVER = """
import sys
import numpy as np
from ray import tune
import feedline as fl
from feedline.data.sharing.private_ray import private_ray

def train(config, data):
    tune.report({"sum": data.sum()}, checkpoint=tune.Checkpoint.from_directory("."))
    raise RuntimeError("The first attempt fails.")

trainable = fl.with_parameters(train, data=np.arange(5))  # Ray is not running yet.
with private_ray(num_cpus=1, object_store_memory=100 << 20):
    run = tune.RunConfig(name="sweep", storage_path=sys.argv[1], verbose=0)
    [result] = tune.Tuner(trainable, run_config=run).fit()
assert result.metrics["sum"] == 10 and result.error
"""


@pytest.mark.usefixtures("preloaded")
def test_a_sweep_is_restored_by_another_driver_on_another_instance(tmp_path):
    def train(config, data):
        return {"sum": data.sum(), "resumed": tune.get_checkpoint() is not None}

    subprocess.run([sys.executable, "-c", FIRST_DRIVER, tmp_path], check=True)
    trainable = fl.with_parameters(train, data=np.arange(5) * 2)
    [result] = tune.Tuner.restore(str(tmp_path / "sweep"), trainable, resume_errored=True).fit()
    assert (result.error, result.metrics["sum"], result.metrics["resumed"]) == (None, 20, True)
