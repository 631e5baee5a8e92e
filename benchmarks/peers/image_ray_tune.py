"""The image sweep in Ray Tune, with reused actors and torch's DataLoader."""

from pathlib import Path

import image_workload as workload
from ray import cloudpickle, tune

from feedline.sharing.private_ray import private_ray


def main(options):
    def train(config):
        for loss in workload.epochs_with_dataloader(options, **config):
            tune.report({"loss": loss})

    cloudpickle.register_pickle_by_value(workload)
    space = {name: tune.grid_search(values) for name, values in workload.grid(options).items()}
    with private_ray(num_cpus=2):
        results = tune.Tuner(
            train,
            param_space=space,
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(Path("results").absolute()), verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]
    print(results.get_best_result("loss", "min").metrics["loss"])


if __name__ == "__main__":
    main(workload.arguments())
