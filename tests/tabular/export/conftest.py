import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest

import feedline as fl


def feed_for(session, frame):
    feed = {}
    for port in session.get_inputs():
        if port.name in frame.columns and port.type == "tensor(string)":
            feed[port.name] = frame[port.name].cast(pl.String).to_numpy()
        elif port.name in frame.columns and len(port.shape) == 1:
            feed[port.name] = frame[port.name].cast(pl.Float64).to_numpy()
        elif port.name in frame.columns:
            rows = [row or [None] * port.shape[1] for row in frame[port.name].to_list()]
            feed[port.name] = np.array(rows, float).reshape(-1, port.shape[1])
    return feed


class Exported:
    """A run and its file."""

    def __init__(self, run, path):
        run.export(path)
        onnx.checker.check_model(path, full_check=True)
        self.run, self.path = run, path
        self.session = onnxruntime.InferenceSession(path)

    def predict(self, frame, **prepared):
        feed = feed_for(self.session, frame.drop(prepared, strict=False)) | prepared
        names = [port.name for port in self.session.get_outputs()]
        values = self.session.run(None, feed)
        return {name: column.tolist() for name, column in zip(names, values, strict=True)}

    def assert_agrees(self, frame, **prepared):
        found = self.predict(frame, **prepared)
        carried = {*self.run.encoders[0].saved.meta, *self.run.encoders[0].schema.inputs}
        expected = self.run.predict(frame).drop(carried, strict=False)
        assert list(found) == expected.columns
        for column in expected:
            assert type(found[column.name][0]) is type(column[0])
            if column.dtype.is_float():
                np.testing.assert_allclose(found[column.name], column, rtol=2e-5, atol=2e-6)
            else:
                assert found[column.name] == column.to_list()


@pytest.fixture
def exported(tmp_path):
    return lambda run: Exported(run, tmp_path / "model.onnx")


@pytest.fixture
def tuned(project, foreground):
    """Tunes briefly on a frame, with any further keys of `data`, and any other sections."""

    def tuned(frame, labels, *, model=None, train=None, search=None, **data):
        frame.write_parquet("table.parquet")
        experiment = {
            "data": {"path": "table.parquet", "labels": labels, **data},
            "model": {"class": "mlp"} | (model or {"params": {"width": 8, "depth": 1}}),
            "train": {"epochs": 1, "optimizer": {"name": "Adam", "lr": 0.01}} | (train or {}),
            "search": {"trials": 1, "sampler": "random", "pruner": "none"} | (search or {}),
        }
        return fl.tune(experiment, out="run", quiet=True)

    return tuned
