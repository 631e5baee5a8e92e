import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def photos(tmp_path):
    """A folder with ten reddish and ten bluish images of different sizes."""
    random = np.random.default_rng(0)
    for label, tint in (("red", (150, 0, 0)), ("blue", (0, 0, 150))):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for number in range(10):
            pixels = random.integers(100, size=(20 + number, 30, 3)) + tint
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"photos/{label}/{number}.png")
    return tmp_path / "photos"
