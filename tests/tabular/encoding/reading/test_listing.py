"""A folder gives each of its rows once, and what is skipped is named."""

import json

import polars as pl
import pytest

import feedline as fl
from feedline.tabular.encoding.reading.listing import list_files
from feedline.tabular.encoding.rules import Rules

PART = pl.DataFrame({"x": [row / 4 for row in range(10)], "y": ["a", "b"] * 5})
ARROW = PART.write_ipc_stream(None).getvalue()
STATE = json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})

# The files, how many of them are parts, and the names in the notice.
FOLDERS = {
    "Spark": (
        {
            "part-00000-1a2b-c000.json": PART.write_ndjson(),
            "part-00001": PART.write_csv(),
            "part-00002-1a2b-c000.csv": "",
            ".part-00001.crc": "crc",
            "_SUCCESS": "",
            "_temporary/0/part-00003.csv": PART.write_csv(),
        },
        2,
        "'_temporary', 'part-00002-1a2b-c000.csv'",
    ),
    "Hive": ({"k=1/000000_0": PART.write_csv(), "k=2/000000_0_copy_1": PART.write_csv()}, 2, ""),
    "Hugging Face, saved twice": (
        {
            "data-00000-of-00001.arrow": ARROW,
            "data-00001-of-00002.arrow": ARROW,
            "cache-0123456789abcdef.arrow": ARROW,
            "state.json": STATE,
            "dataset_info.json": "{}",
        },
        1,
        "'cache-0123456789abcdef.arrow', 'data-00001-of-00002.arrow'",
    ),
    "Hugging Face's cache": (
        {"set-train.arrow": ARROW, "cache-0123456789abcdef_00000_of_00002.arrow": ARROW},
        1,
        "'cache-0123456789abcdef_00000_of_00002.arrow'",
    ),
    "strays": ({"1.csv": PART.write_csv(), "2.dat": "x", "_3.csv": "x"}, 1, "'2.dat', '_3.csv'"),
}


def read(prepared):
    skipped = [text.partition(": ")[2].rstrip(".") for text in prepared.omissions]
    return sum(prepared.summary["rows"].values()) / len(PART), "".join(skipped)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_writers_folder_gives_its_parts(prepare, write, tmp_path, name):
    files, parts, skipped = FOLDERS[name]
    for file, content in files.items():
        write(content, f"parts/{file}")
    assert read(prepare(tmp_path / "parts")) == (parts, skipped)


def test_links_are_followed_but_no_folder_is_read_twice(prepare, write):
    root = write(PART.write_csv(), "parts/real/1.csv").parents[1]
    (root / "linked").symlink_to(write(PART.write_csv(), "elsewhere/2.csv").parent)
    assert read(prepare(root)) == (2, "")
    (root / "latest").symlink_to("real")
    (root / "real" / "up").symlink_to("../..")
    (root / "gone.csv").symlink_to("nowhere")
    assert read(prepare(root)) == (2, "'gone.csv', 'latest', 'real/up'")


@pytest.mark.parametrize(
    "log", ["_delta_log/00000000000000000000.json", "metadata/v1.metadata.json"]
)
def test_a_table_with_a_log_is_refused_unless_a_run_began_with_it(prepare, write, log):
    table = write("{}", f"table/{log}").parents[1]
    (table / "data").mkdir()
    PART.write_parquet(part := table / "data" / "0.parquet")
    for source in (table, table / "data", table / "*" / "*.parquet"):
        with pytest.raises(fl.DataError, match=r"table is an? (Delta|Iceberg) table.*read_delta"):
            prepare(source)
    assert read(prepare(part)) == (1, "")
    assert [file.path for file in list_files(table, Rules(3)).files] == [part]
