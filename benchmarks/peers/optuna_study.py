"""A plain Optuna script, with tensors indexed by hand: python optuna_study.py DATA"""

import sys

import optuna
import workload


def main(path):
    data = workload.load(path)

    def objective(trial):
        lr = trial.suggest_float("lr", workload.LOWEST_RATE, workload.HIGHEST_RATE, log=True)
        return min(workload.epochs_by_hand(data, lr))

    # One trial at a time: Optuna's n_jobs are threads, which such small steps do not gain from.
    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    study.optimize(objective, n_trials=workload.TRIALS)
    print(study.best_value)


if __name__ == "__main__":
    main(*sys.argv[1:])
