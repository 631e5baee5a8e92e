import os
import re
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import feedline as fl
from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding.column_types.image import ImageColumn

PIXELS = {"type": "image", "size": 4}


@pytest.fixture
def encoded(in_order, tmp_path):
    """Encodes a file among three white images, and returns its pixels as `[H, W, 3]`."""
    Image.new("RGB", (4, 4), "white").save(tmp_path / "white.png")

    def encoded(name, spec=PIXELS):
        rows = in_order(["white.png", name, "white.png", "white.png"], spec)[1]
        return np.array(rows[1]).transpose(1, 2, 0)

    return encoded


def palette():
    image = Image.new("P", (9, 7), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("a.JPG", Image.new("RGB", (500, 375), (200, 40, 90)), {}, (200, 40, 90)),
        ("grey.jpeg", Image.new("L", (3, 50), 77), {}, (77, 77, 77)),
        ("cmyk.jpg", Image.new("CMYK", (40, 40), (255, 0, 0, 0)), {}, (0, 255, 255)),
        ("half.png", Image.new("RGBA", (5, 5), (0, 0, 255, 128)), {}, (127, 127, 255)),
        ("clear.png", Image.new("LA", (5, 5), (0, 0)), {}, (255, 255, 255)),
        ("palette.PNG", palette(), {}, (10, 200, 30)),
        ("clear.gif", palette(), {"transparency": 1}, (255, 255, 255)),
        ("deep.png", Image.new("I;16", (5, 5), 257 * 100), {}, (100, 100, 100)),
        ("float.tif", Image.new("F", (5, 5), 0.2), {}, (51, 51, 51)),
        ("dot.bmp", Image.new("1", (1, 1), 1), {}, (255, 255, 255)),
        ("webp.jpg", Image.new("RGB", (5, 5), (9, 99, 199)), {"format": "WEBP"}, (9, 99, 199)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_become_the_rgb_that_a_viewer_shows(encoded, tmp_path, name, image, options, colour):
    image.save(tmp_path / name, **options)
    np.testing.assert_allclose(encoded(name), np.broadcast_to(colour, (4, 4, 3)), atol=2)


def test_an_image_is_turned_upright_and_cut_to_its_centre(encoded, tmp_path):
    stripes = np.repeat([10, 80, 160, 250], 32).astype(np.uint8)
    image, exif = Image.fromarray(np.tile(stripes, (32, 1))), Image.Exif()
    exif[0x0112] = 6  # A quarter turn clockwise, which brings the left side to the top.
    image.save(tmp_path / "turned.jpg", exif=exif, quality=95)
    pixels = encoded("turned.jpg", {"type": "image", "size": [16, 8]})
    assert pixels.shape == (16, 8, 3)
    np.testing.assert_allclose(pixels[[3, 12], :, 0], [[80] * 8, [160] * 8], atol=3)


def test_an_empty_cell_is_a_missing_image(encoded):
    assert not encoded("").any()


def header_of(width, height):
    """Return a PNG that claims this size, and has no pixels to decode."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "names no file"),
        (b"", "is none of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is none of JPEG"),
        (header_of(8, 8), "cannot be read"),
        (header_of(10_000, 10_000), "more than 80,000,000 pixels"),
        (header_of(100_000, 100_000), "more than 80,000,000 pixels"),
    ],
    ids=["missing", "empty", "postscript", "cut", "large", "huge"],
)
def test_a_bad_image_is_named_with_its_row(encoded, write, monkeypatch, content, problem):
    monkeypatch.setattr(ImageColumn, "chunk_rows", 1)
    if content is not None:
        write(content, "bad.png")
    with pytest.raises(DataError, match=rf"data.csv, line 3, column 'x': 'bad.png' .*{problem}"):
        encoded("bad.png")


def test_the_cache_notices_a_changed_image_but_not_a_moved_one(prepare, photos, tmp_path):
    settings = {"labels": "label", "inputs": {"image": PIXELS}}
    image = photos / "red" / "0.png"
    Image.new("RGB", (4, 4), "red").save(image, "BMP")
    first, stat = prepare(photos, **settings), image.stat()
    assert prepare(shutil.copytree(photos, tmp_path / "moved"), **settings).cached
    Image.new("RGB", (4, 4), "pink").save(image, "BMP")
    os.utime(image, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed = prepare(photos, **settings)
    assert image.stat().st_size == stat.st_size
    assert changed.fingerprint != first.fingerprint
    assert changed.source_digest != first.source_digest


def test_equal_tables_beside_different_images_are_different_data(prepare, write, labelled):
    found = []
    for colour in ("red", "blue"):
        table = write(labelled(x=["a.png"] * 20), f"{colour}/data.csv")
        Image.new("RGB", (4, 4), colour).save(table.with_name("a.png"))
        found.append(prepare(table, inputs={"x": PIXELS}).folds[0].train["x"][0, :, 0, 0].tolist())
    assert found == [[255, 0, 0], [0, 0, 255]]


def test_progress_is_told_chunk_by_chunk_and_chunks_change_nothing(prepare, photos, monkeypatch):
    settings, steps = {"labels": "label", "inputs": {"image": PIXELS}}, []
    whole = prepare(photos, **settings).fingerprint
    monkeypatch.setenv("FEEDLINE_CACHE", str(photos.parent / "other cache"))
    monkeypatch.setattr(ImageColumn, "chunk_rows", 8)
    assert prepare(photos, progress=lambda *s: steps.append(s), **settings).fingerprint == whole
    assert [done for step, done, _ in steps if step == "Encoding"] == [0, 8, 16, 20]


def test_a_folder_is_read_without_its_clutter(prepare, photos, write):
    (photos / "red" / "deeper").mkdir()
    (photos / "red" / "0.png").rename(photos / "red" / "deeper" / "0.PNG")
    (photos / "blue").rename(photos.parent / "elsewhere")
    (photos / "007").symlink_to(photos.parent / "elsewhere")
    (photos / "red" / "circle").symlink_to(photos)
    stray = ".DS_Store red/._1.png red/Thumbs.db __MACOSX/red/1.png run/run.json run/journal.jsonl"
    for name in [*stray.split(), "red/notes.txt"]:
        write("stray", f"photos/{name}")
    prepared = prepare(photos, labels="label", inputs={"image": PIXELS})
    assert prepared.folds[0].schema["label"].classes == ("007", "red")
    assert sum(prepared.summary["rows"].values()) == 20
    (notice,) = prepared.omissions
    assert re.fullmatch(r"Skipped .* in photos: 'red/notes.txt'\.", notice)


def test_a_folder_of_splits_is_not_taken_for_two_classes(photos, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(photos, tmp_path / "set" / split)
    with pytest.raises(DataError, match="test and train, which are splits"):
        fl.encode(tmp_path / "set", "label")


def test_a_folder_with_a_table_is_still_its_parts(prepare, photos, write, labelled):
    write(labelled(x=[1.5, 2.5] * 10), "photos/part.csv")
    assert list(prepare(photos).folds[0].schema.inputs) == ["x"]


def test_the_notice_for_a_left_out_column_gives_its_setting(prepare, labelled):
    rows = range(20)
    columns = labelled(
        x=[row / 3 for row in rows],
        photo=[f"photos/{row}.JPG" for row in rows],
        review=[f"I have bought {row} of them" for row in rows],
    )
    photo, review = prepare(columns).omissions
    assert "{type: image, embed: facebook/dinov2-small}" in photo
    assert "{type: text, embed: sentence-transformers/all-MiniLM-L6-v2}" in review


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("text", "'x' needs 'embed'"),
        ({"type": "image", "size": 8, "embed": "a/b"}, "has its own size"),
        ({"type": "image", "size": [8, 8, 8]}, "x.size: Give a whole number"),
        ({"type": "image", "size": 0}, "x.size: Give a whole number"),
        ({"type": "number", "embed": "a/b"}, "setting of type image or text"),
    ],
)
def test_wrong_settings_are_refused(column, message):
    with pytest.raises(ArgumentError, match=message):
        fl.encode({"x": ["a"], "y": [1]}, "y", inputs={"x": column})


def convolutional(out_features):
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), torch.nn.Linear(4 * 4 * 4, out_features)
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("model", [convolutional, None])
def test_a_model_learns_from_augmented_pixels(photos, tmp_path, foreground, model):
    experiment = {
        "data": {"path": photos, "labels": "label", "inputs": {"image": {**PIXELS, "size": 8}}},
        "model": {"class": "mlp"},
        "train": {
            "optimizer": {"lr": 0.02},
            "augment": {"image": [{"name": "crop", "size": 6}, {"name": "flip"}]},
        },
    }
    run = fl.tune(experiment, model=model, out=tmp_path / "run", trials=1, epochs=15, quiet=True)
    answers = run.predict(photos)
    assert answers["label"].to_list() == [path.partition("/")[0] for path in answers["image"]]
    assert run.predict(photos / "red" / "3.png").select("image", "label").row(0) == ("3.png", "red")


def linear(in_features, out_features):
    return torch.nn.Linear(in_features, out_features)


@pytest.mark.parametrize(("model", "column"), [(None, "features"), (linear, "input")])
def test_a_model_of_the_input_matrix_gets_an_array_flat_even_by_its_arguments_name(
    tmp_path, foreground, model, column
):
    columns = {column: np.random.default_rng(0).random((20, 3, 6)), "y": ["no", "yes"] * 10}
    options = {"out": tmp_path / "run", "trials": 1, "epochs": 1, "quiet": True}
    run = fl.tune({"data": {"labels": "y"}}, data=columns, model=model, **options)
    assert len(run.predict(columns)) == 20


def test_an_array_keeps_its_shape_unless_another_is_stated(tmp_path, foreground):
    arrays = np.random.default_rng(0).random((20, 3, 6, 6), np.float32)
    columns = {"x": arrays, "y": ["no", "yes"] * 10}
    assert fl.encode(columns, "y").train[0]["x"].shape == (3, 6, 6)
    flat = fl.encode(columns, "y", inputs={"x": {"type": "vector", "shape": [108]}})
    assert flat.schema["x"].shape == (108,)

    inputs = {"x": {"type": "vector", "standardize": False}}
    experiment = {"data": {"labels": "y", "inputs": inputs}}
    options = {"out": tmp_path / "run", "trials": 1, "epochs": 1, "quiet": True}
    run = fl.tune(experiment, data=columns, model=convolutional, **options)
    np.testing.assert_array_equal(run.encoders[0].transform(columns)["x"], arrays)
    with pytest.raises(DataError, match="holds 12 numbers, but its vectors have 108"):
        fl.encode(columns, "y", inputs={"x": {"type": "vector", "shape": [3, 4]}})
