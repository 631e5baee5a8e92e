import numpy as np
import pytest
import torch

import feedline as fl
from feedline.common.usercode import Code
from feedline.errors import ExperimentError
from feedline.tabular.encoding.schema import Input, Schema
from feedline.tabular.training.augment import Augmentation

IMAGE = torch.arange(3 * 4 * 6.0).view(3, 4, 6)
INPUTS = {
    "photo": Input("photo", "image", "vector", (3, 4, 6), "photo?"),
    "scan": Input("scan", "image", "vector", (384,), "scan?"),
}


def augmentation(*steps, column="photo"):
    return Augmentation({column: steps}, Schema(INPUTS, {}), Code())


def trained(*steps, batch_size=200):
    table = {"photo": np.tile(IMAGE.numpy(), (200, 1, 1, 1))}
    loader = fl.Loader(
        table, batch_size, seed=0, transform=augmentation(*steps).train, device="cpu"
    )
    return torch.cat([batch["photo"] for batch in loader])


def test_crop_takes_every_window_in_training_and_the_centre_in_evaluation():
    step, corners = {"name": "crop", "size": [2, 4]}, set()
    for window in trained(step):
        top, left = divmod(int(window[0, 0, 0]), 6)
        assert window.equal(IMAGE[:, top : top + 2, left : left + 4])
        corners.add((top, left))
    assert corners == {(top, left) for top in range(3) for left in range(3)}
    cropping = augmentation(step, {"name": "flip", "probability": 1})
    assert cropping.evaluate({"photo": IMAGE[None]})["photo"][0].equal(IMAGE[:, 1:3, 1:5])
    assert cropping.schema["photo"].shape == (3, 2, 4)


@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 2), ("vertical", 1)])
def test_flip_mirrors_some_rows(direction, axis):
    images = trained({"name": "flip", "direction": direction, "probability": 0.25})
    flipped = sum(image.equal(IMAGE.flip(axis)) for image in images)
    assert 30 < flipped < 70
    assert sum(image.equal(IMAGE) for image in images) == 200 - flipped


def test_the_batch_size_changes_no_row():
    steps = {"name": "crop", "size": 3}, {"name": "flip"}
    assert trained(*steps).equal(trained(*steps, batch_size=7))


@pytest.mark.parametrize(
    ("column", "step", "message"),
    [
        ("photo", {"name": "crop", "size": 5}, r"from 1 to \[4, 6\]"),
        ("photo", {"name": "crop", "size": [2]}, r"but is \[2\]"),
        ("photo", {"name": "crop", "length": 2}, "no parameter 'length'.*'size'"),
        ("photo", {"name": "flip", "direction": "up"}, "horizontal or vertical"),
        ("scan", {"name": "flip"}, "pixels of images"),
        ("scan", {"name": "crop", "size": 2}, "pixels of images"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(column, step, message):
    with pytest.raises(ExperimentError, match=message):
        augmentation(step, column=column)
