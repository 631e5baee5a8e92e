import numpy as np
import polars as pl

from feedline.tabular.encoding.column_types import number


def test_columns_fitted_together_get_the_encoders_that_they_get_alone(prepare, monkeypatch):
    monkeypatch.setattr(number, "rounded", lambda *moments: moments)
    monkeypatch.setattr(number, "_BLOCK_VALUES", 1000)
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 7)) * 10.0 ** np.arange(7)
    values[::9, 1] = np.nan
    frame = pl.DataFrame(values).with_columns(y=rng.integers(0, 2, 300))
    inputs = {
        name: {"type": "number", "standardize": index != 4}
        for index, name in enumerate(frame.columns[:-1])
    }

    def fitted(inputs):
        return prepare(frame, inputs=inputs).encoders[0].saved.encoders

    assert fitted(inputs) == {name: fitted({name: spec})[name] for name, spec in inputs.items()}
