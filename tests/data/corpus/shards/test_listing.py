"""Which files a folder or a pattern stands for."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl

LOGS = {
    "a Delta": "_delta_log/00000000000000000000.json",
    "an Iceberg": "metadata/00001-0c5e7a52-9f3b.metadata.json",
    "a Hudi": ".hoodie/hoodie.properties",
}


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, tmp_path, new_machine):
    """A function that stores files by their names, each with one id, and returns their folder."""
    bucket = request.getfixturevalue("bucket") if request.param == "s3" else None

    def write(ids):
        for name, number in ids.items():
            (path := tmp_path / "lake" / name).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table({"id": [number]}), path)
            if bucket:
                bucket.put(f"lake/{name}", path.read_bytes())
        return f"{bucket.url if bucket else tmp_path}/lake"

    return write


def ids(location):
    return fl.Shards(location, columns=["id"])[:]["id"].tolist()


def test_a_wildcard_passes_over_hidden_folders_unless_it_names_them(store):
    names = (
        "a/0.parquet",
        "_k=1/1.parquet",
        "_temporary/0/2.parquet",
        ".old/3.parquet",
        "a/_4.parquet",
    )
    lake = store({name: number for number, name in enumerate(names)})
    assert ids(f"{lake}/**/*.parquet") == ids(f"{lake}/*/*.parquet") == [1, 0]
    assert ids(f"{lake}/_temporary/*/*.parquet") == ids(f"{lake}/_t*/0/*.parquet") == [2]
    assert ids(f"{lake}/a/_*.parquet") == [4]


def test_brackets_in_existing_folders_are_no_pattern(tmp_path, monkeypatch, new_machine):
    (folder := tmp_path / "run[1]" / "web[a]").mkdir(parents=True)
    for number in range(3):
        pq.write_table(pa.table({"id": [number]}), folder / f"{number}.parquet")
    monkeypatch.chdir(folder.parent)
    assert ids("web[a]") == ids("web[a]/*.parquet") == ids("*/?.parquet") == [0, 1, 2]
    assert ids("web[a]/[02].parquet") == [0, 2]


@pytest.mark.parametrize("kind", LOGS)
def test_a_table_with_a_log_is_refused_but_its_live_files_are_read(store, kind):
    files = {"t/data/k=1/0.parquet": 0, "t/data/k=1/1.parquet": 1, "plain/2.parquet": 2}
    lake = store(files | {f"t/{LOGS[kind]}": 9, "plain/metadata/a.metadata.json": 9})
    for location in ("", "/t", "/t/data/k=1", "/t/data/*/*.parquet", "/**/*.parquet"):
        with pytest.raises(fl.DataError, match=f"/lake/t is {kind} table.* list of its live files"):
            fl.Shards(lake + location)
    assert ids([f"{lake}/t/data/k=1/1.parquet"]) == [1]
    assert ids(f"{lake}/plain") == ids(f"{lake}/plain/*.parquet") == [2]


def test_ranges_in_braces_and_iterators_name_files(tmp_path, new_machine):
    for number in range(12):
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"{number // 11}-{number:02}.parquet")
    assert ids(tmp_path / "{0..0}-{08..10}.parquet") == [8, 9, 10]
    assert ids(tmp_path.glob("*.parquet")) == list(range(12))
    with pytest.raises(fl.DataError, match=r"0-11\.parquet is missing"):
        ids(tmp_path / "0-{10..11}.parquet")


def test_the_splits_of_a_saved_dataset_dict_are_not_mixed(tmp_path, new_machine):
    datasets = pytest.importorskip("datasets")
    train, test = (datasets.Dataset.from_dict({"id": [number]}) for number in range(2))
    datasets.DatasetDict(train=train, test=test).save_to_disk(folder := tmp_path / "saved")
    with pytest.raises(fl.DataError, match=r"saved holds a DatasetDict.* one split"):
        fl.Shards(folder)
    assert [row["id"] for row in fl.Shards(folder / "test")] == [1]
