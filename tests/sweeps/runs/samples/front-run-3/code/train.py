import optuna


def train(trial):
    width = trial.suggest_int("width", 2, 10, step=2)
    rate = trial.suggest_categorical("rate", [1, 2]) if width > 4 else 1
    trial.set_user_attr("seed", trial.seed)
    trial.track(state=(state := {"loss": 100 + trial.seed % 5}))
    for step in range(trial.step, 3):
        state["loss"] -= width * rate
        trial.report((state["loss"], width), step)
        if trial.should_prune():
            raise optuna.TrialPruned
        trial.checkpoint()
    return state["loss"], width
