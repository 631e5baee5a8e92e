import json

import anndata
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse

import feedline as fl
from feedline.sweeps.runs.folder import RunFolder
from feedline.tabular.experiment.results import TableResults

pytestmark = pytest.mark.slow

Y = np.arange(200) % 2
X = np.random.default_rng(0).poisson(0.2, (200, 40)).astype("float32")
X[:, :8] += Y[:, None]
AGE = np.random.default_rng(1).normal(size=200)
GENES = [f"gene{n}" for n in range(40)]
FUSED = {
    "resources": {"gpus": 0},
    "model": {"class": "mlp", "params": {"width": 8, "depth": 1, "dropout": 0.0}},
    "search": {"fuse": True, "folds": 2, "sampler": "random", "pruner": "none"},
}


def tuned(matrix, out, sections, **options):
    experiment, data = {"data": {"labels": "y"}, **sections}, {"X": matrix, "age": AGE, "y": Y}
    return fl.tune(experiment, data=data, out=out, trials=2, epochs=3, quiet=True, **options)


def falls(run):
    found = TableResults.read(RunFolder(run.path)).study.importance["y"]
    return {each.first: each.fall for each in found.inputs}


@pytest.mark.parametrize("sections", [{}, FUSED], ids=["default", "fused"])
def test_a_run_gives_what_it_does_on_the_dense_matrix(sections, project, foreground):
    run, dense = tuned(sparse.csr_array(X), "sparse", sections), tuned(X, "dense", sections)
    assert run.best["metrics"] == pytest.approx(dense.best["metrics"], rel=1e-4)
    assert run.best["metrics"]["test_roc_auc"] > 0.6
    assert falls(run) == pytest.approx(falls(dense), abs=1e-3)
    assert falls(run)["X"] > 0.05
    for rows in (slice(2), slice(None)):
        expected = dense.predict({"X": X[rows], "age": AGE[rows]})["y_1"]
        for matrix in (X[rows], sparse.csr_array(X[rows])):
            found = run.predict({"X": matrix, "age": AGE[rows]})["y_1"]
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_ray_gives_the_same_metrics(project, ray_instance):
    local = tuned(sparse.csr_array(X), "local", FUSED, jobs=1)
    on_ray = tuned(sparse.csr_array(X), "ray", FUSED, jobs=1, engine="ray")
    assert on_ray.best["metrics"] == pytest.approx(local.best["metrics"], rel=1e-4)


def test_predictions_and_the_export_follow_the_var_names(project, foreground):
    """The matrix has searched settings, and the label has two tasks."""
    obs = pd.DataFrame({"y_0": X[:, 9] > 0, "y_1": Y}, [f"cell{n}" for n in range(200)])
    cells = anndata.AnnData(sparse.csr_matrix(X), obs, pd.DataFrame(index=GENES))
    inputs = {"X": {"type": "vector", "standardize": {"choice": [True, False]}}}
    experiment = {
        "data": {"inputs": inputs, "labels": {"y_*": "multilabel"}, "meta": "obs_names"},
        "model": {"params": {"width": 8, "depth": 1, "dropout": 0.0}},
        "train": {"optimizer": {"lr": 0.01}},
        "search": {"sampler": "grid", "folds": 1},
    }
    run = fl.tune(experiment, data=cells, out="run", epochs=2, quiet=True)
    assert sorted(run.trials["data.inputs.X.standardize"]) == [False, True]
    expected = run.predict(cells)
    assert expected["obs_names"].to_list() == list(obs.index)
    assert run.predict(cells[:, ::-1]).equals(expected)
    with pytest.raises(fl.DataError, match="have no names"):
        run.predict([{"X": X[0]}])
    run.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["feedline"])
    assert metadata["features"] == {"X": GENES}
    (found,) = session.run(["y_1"], {"X": X.astype(float)})
    np.testing.assert_allclose(found, expected["y_1"], atol=1e-5)
