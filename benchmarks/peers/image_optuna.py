"""The image sweep as an Optuna script on two processes, with torch's DataLoader."""

import multiprocessing

import image_workload as workload
import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend


def open_study():
    return optuna.create_study(
        study_name="images",
        storage=JournalStorage(JournalFileBackend("study.log")),
        pruner=optuna.pruners.NopPruner(),
        load_if_exists=True,
    )


def work(options):
    def objective(trial):
        space = workload.grid(options)
        params = {name: trial.suggest_categorical(name, values) for name, values in space.items()}
        return min(workload.epochs_with_dataloader(options, **params))

    open_study().optimize(objective, n_trials=options.trials // 2)


def main(options):
    study = open_study()
    for point in workload.points(options):
        study.enqueue_trial(point)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(work, [options] * 2, chunksize=1)
    print(study.best_value)


if __name__ == "__main__":
    main(workload.arguments())
