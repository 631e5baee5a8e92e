import enum
import threading
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import feedline as fl
from feedline.data.cache.records import UnknownClass, decode, encode
from feedline.errors import DataError

Pair = namedtuple("Pair", "left reader")


@dataclass(frozen=True, slots=True)
class Meta:
    reader: object


class Encoding(UserDict):
    pass


def again(row):
    classes = {}
    return decode(encode(row, 0, classes), classes)


@pytest.mark.parametrize(
    "row",
    [
        [None, True, 2**80, -0.0, float("nan"), "é\ud800\0", ["list"], [], (), {}],
        {1: b"\0a", (2, b"k"): bytearray(b"b"), "c": 1 + 2j, "d": [b"", (1, [2.5])]},
        [np.float32(0.1), np.bool_(True), np.float64(2), np.datetime64("2020-01-02")],
        [np.str_("a\0"), np.bytes_(b""), np.array(["ab", "c"]), np.array([1, 2], ">i2")],
        [Pair(1, Meta(b"x")), SimpleNamespace(a=(1,)), OrderedDict(b=1, a=2), Encoding(ids=[1])],
    ],
)
def test_values_keep_their_types(row):
    assert repr(again(row)) == repr(row)
    assert list(map(type, again(row))) == list(map(type, row))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.complex64])
def test_tensors_keep_their_values_and_the_order_of_their_axes(dtype):
    whole = torch.arange(24).reshape(2, 3, 4).to(dtype)
    views = [whole, whole.permute(2, 0, 1), whole[:, ::2], whole[0, 0, 1], whole[:0], whole.conj()]
    views += [whole[0, 0].expand(3, 4), whole[:, 0, 0]]
    for view, copy in zip(views, again(views), strict=True):
        assert (copy.dtype, copy.shape) == (dtype, view.shape)
        assert torch.equal(copy, view)
    assert again(views[1]).stride() == views[1].stride()


class Format(enum.Enum):
    XYXY = "XYXY"


class Boxes(torch.Tensor):
    """As in torchvision, its constructor needs more than the values."""

    def __new__(cls, values, *, format, canvas_size):
        boxes = torch.as_tensor(values).as_subclass(cls)
        boxes.format, boxes.canvas_size = format, canvas_size
        return boxes


def test_a_tensor_subclass_keeps_its_class_and_attributes():
    boxes = Boxes([[0, 1, 2, 3]], format=Format.XYXY, canvas_size=torch.Size([8, 6]))
    boxes.meta = {"affine": torch.eye(1), "dtype": torch.int8, "was": np.dtype("u2")}
    copy = again({"boxes": boxes})["boxes"]
    assert (type(copy), copy.tolist(), repr(vars(copy))) == (
        Boxes,
        [[0, 1, 2, 3]],
        repr(vars(boxes)),
    )
    with pytest.raises(UnknownClass):
        decode(encode(boxes, 0, {}), {})
    boxes.reader = threading.Lock()
    with pytest.raises(DataError, match=r"row 0\.reader is a lock"):
        again(boxes)


def test_arrays_may_be_any_view():
    whole = np.arange(24.0).reshape(2, 3, 4)
    views = [
        whole.T,
        whole[::-1, :, ::-2],
        whole[:, None, :1],
        np.broadcast_to(whole[0, 0], (2, 4)),
    ]
    for view, copy in zip(views, again(views), strict=True):
        assert np.array_equal(copy, view)
        assert copy.flags.writeable


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_images_keep_their_pixels_palette_and_notes(mode):
    image = Image.fromarray(np.arange(45, dtype=np.uint8).reshape(3, 5, 3) * 5)
    image = image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)
    image.info = {"exif": b"\1", "reader": threading.Lock()}
    copy = again(image)
    assert (copy.mode, copy.size, copy.info) == (mode, (5, 3), {"exif": b"\1"})
    assert (copy.tobytes(), copy.getpalette()) == (image.tobytes(), image.getpalette())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"meta": Meta(threading.Lock())}, "row 7['meta'].reader is a lock"),
        ([0, Pair(0, {1})], "row 7[1].reader is a set"),
        ((torch.ones(1, requires_grad=True),), "row 7[0] is a tensor that requires a gradient"),
        (torch.ones(1, device="meta"), "row 7 is a tensor on meta"),
        (torch.ones(1).to_sparse(), "row 7 is a tensor that is not dense"),
        (np.array([None]), "row 7 is an array of dtype object"),
    ],
)
def test_a_row_that_cannot_be_stored_is_named_by_its_place(row, message):
    with pytest.raises(DataError) as caught:
        encode(row, 7, {})
    assert str(caught.value).startswith(message)


def test_a_copy_learns_the_classes_of_rows_by_computing_one(shared_files):
    class Pairs:
        def __getitem__(self, index):
            return Pair(index, "a")

    data = fl.cached(Pairs(), static=True)
    other = data.__copy__()
    assert [data[row] for row in range(9)] == [other[row] for row in range(9)]
    assert (type(other[8]), data.stats()["misses"]) == (Pair, 10)
