import json
from pathlib import Path

import pytest

from feedline.common.usercode import Code
from feedline.errors import DataError
from feedline.tabular.encoding.encoders import Encoders

SAMPLE = Path(__file__).parents[1] / "samples" / "encoders-1"


def test_the_sample_of_format_1_still_encodes_as_it_did():
    row = {
        "dose": ["1,500"],
        "size": [15],
        "site": ["b"],
        "dna": ["GA"],
        "pair": ["[3, 10]"],
        "day": ["02/01/2024"],
        "word": ["four"],
        "healed": ["yes"],
        "days": [30],
    }
    encoded = Encoders.load(SAMPLE, Code(SAMPLE)).transform(row)[0]
    assert encoded.pop("day")[0] == 0
    assert {name: encoded[name].tolist() for name in row if name != "day"} == {
        "dose": 0.5,
        "size": 0.5,
        "site": 3,
        "dna": [3, 1],
        "pair": [2, -1],
        "word": 2,
        "healed": 1,
        "days": 2,
    }


def test_the_sample_of_format_2_bounds_what_that_of_format_1_lets_through():
    row = {"dose": [101], "size": [15], "site": ["b"], "dna": ["GA"], "pair": ["[3, -980]"]}
    row |= {"day": ["02/01/2024"], "word": ["four"]}
    old = Encoders.load(SAMPLE, Code(SAMPLE)).transform(row)[0]
    with pytest.warns(UserWarning, match="1 in 'dose', 1 in 'pair'"):
        new = Encoders.load(SAMPLE.with_name("encoders-2")).transform(row)[0]
    assert (old["dose"], *old["pair"]) == (100, 2, -100)
    assert (new["dose"], *new["pair"]) == (3, 2, -3)


@pytest.mark.parametrize("source", sorted(SAMPLE.parent.glob("encoders-*")))
def test_saving_what_was_loaded_gives_the_same_file(tmp_path, source):
    Encoders.load(source, Code(source)).save(tmp_path)
    written, sample = ((folder / "encoders.json").read_text() for folder in (tmp_path, source))
    assert json.loads(written) == json.loads(sample) | {"crc32": json.loads(written)["crc32"]}


def test_a_changed_digit_is_refused(tmp_path):
    Encoders.load(SAMPLE, Code(SAMPLE)).save(tmp_path)
    path = tmp_path / "encoders.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 3'))
    with pytest.raises(DataError, match=r"is damaged \(its checksum does not match\)\. Restore"):
        Encoders.load(tmp_path, Code(SAMPLE))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"format": 1', '"format": 99'), "has format 99.*Upgrade"),
        (lambda text: text.replace('"format": 1', '"format": 0'), "is damaged"),
        (lambda text: text[:100], "is damaged"),
        (lambda text: text.replace('"kind": "rank"', '"kind": "pickle"'), "is damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(write, change, message):
    path = write(change((SAMPLE / "encoders.json").read_text()), "encoders.json")
    with pytest.raises(DataError, match=message):
        Encoders.load(path.parent)


def test_a_folder_without_encoders_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"Cannot read .*encoders\.json"):
        Encoders.load(tmp_path)
