import os


def train(trial):
    assert trial.number != 2 or "BROKEN" not in os.environ
    trial.track(own={"number": trial.number})
    trial.set_user_attr("size", size := trial.suggest_int("size", 1, 9))
    return trial.params["x"] + size / 10
