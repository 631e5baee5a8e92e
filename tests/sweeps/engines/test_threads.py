"""Trials that talk to the driver from several threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import feedline as fl


@pytest.mark.slow
@pytest.mark.usefixtures("project", "preloaded")
def test_each_thread_gets_its_own_answer():
    def function(trial):
        def fold(number):
            trial.set_user_attr(f"rows{number}", [number] * 100_000)
            return trial.suggest_int(f"x{number}", number, number)

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(fold, range(16))) == list(range(16))
        return 0

    run = fl.sweep(function, trials=1, out="run", resources={"gpus": 0})
    assert run.best["user_attrs"] == {f"rows{n}": [n] * 100_000 for n in range(16)}
