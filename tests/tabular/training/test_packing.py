import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.tabular.training import packing


@pytest.mark.slow
def test_joined_number_columns_train_and_predict_as_separate_ones(tmp_path, tune_here, monkeypatch):
    values = np.random.default_rng(0).normal(size=(40, 5))
    values[::4, 1] = np.nan
    frame = pl.DataFrame(values).with_columns(y=values[:, 0] > 0)
    frame.insert_column(3, pl.Series("site", ["a", "b"] * 20))
    schema = (data := fl.encode(frame, "y", inputs=frame.columns[1:-1])).schema

    def result(name):
        experiment = {"data": {"labels": "y", "inputs": list(schema.inputs)}}
        outcome = tune_here(experiment, tmp_path / name, data=frame, trials=1, epochs=2)
        return outcome[1], fl.Run(tmp_path / name).predict(frame).rows()

    separate = result("separate")
    monkeypatch.setattr(packing, "_FEWEST_COLUMNS", 2)
    assert [c.shape for c in packing.packed(data.train, schema)[1].inputs.values()] == [
        (3,),
        (),
        (2,),
    ]
    assert result("joined") == separate
