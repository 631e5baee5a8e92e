"""Corpora whose rows differ from file to file, as published ones do."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl

pytestmark = pytest.mark.usefixtures("new_machine")


def shards(folder, rows):
    """Write a file for each row."""
    (folder := folder / "rows").mkdir()
    for number, row in enumerate(rows):
        (folder / f"{number:03}.jsonl").write_text(json.dumps(row))
    return fl.Shards(folder)


def whole(corpus):
    [batch] = fl.Loader(corpus, 100)
    return {name: v if isinstance(v, list) else v.tolist() for name, v in batch.items()}


@pytest.mark.parametrize("has_step", [False, True])
def test_the_types_hold_the_rows_of_later_files(tmp_path, has_step):
    first = {"score": 1, "id": 1, "ids": [], "note": None, "meta": {"year": "2020", "n": 1}}
    last = {"score": 0.5, "id": None, "ids": [7], "note": {"a": 1}, "meta": {"year": 1, "by": "x"}}
    corpus = shards(tmp_path, [first] * 9 + [last])
    batch = whole(corpus.map(dict) if has_step else corpus)
    assert {name: values[-2:] for name, values in batch.items()} == {
        "score": [1, 0.5],
        "id": [1, None],
        "ids": [[0], [7]],
        "ids_lengths": [0, 1],
        "note": [None, {"a": 1}],
        "meta.year": ["2020", 1],
        "meta.n": [1, None],
        "meta.by": [None, "x"],
    }


def test_rows_that_a_filter_drops_do_not_decide_the_types(tmp_path):
    corpus = shards(tmp_path, [{"id": 1}, {"id": None}]).filter(lambda row: row["id"])
    assert str(corpus.types["id"]) == "int64"


def test_a_key_that_the_sample_lacks_is_kept(tmp_path):
    rows = [{"text": str(number), "meta": {"url": "u"}} for number in range(30)]
    rows[1] = {"content": "1", "meta": {"title": "t"}}
    assert {name: values[:2] for name, values in whole(shards(tmp_path, rows)).items()} == {
        "text": ["0", None],
        "meta.url": ["u", None],
        "content": [None, "1"],
        "meta.title": [None, "t"],
    }


def test_a_pack_refuses_a_fraction_among_its_tokens(tmp_path):
    corpus = shards(tmp_path, [{"ids": [1]}, {"ids": [2]}, {"ids": [0.5]}])
    with pytest.raises(fl.DataError, match=r"has the value \[0.5\] in line 1 of .*002.jsonl"):
        whole(fl.Pack(corpus, "ids", 1))


def test_a_key_with_a_dot_does_not_hide_a_field(tmp_path):
    with pytest.raises(fl.DataError, match=r"Two columns .* 'a\.b'"):
        whole(shards(tmp_path, [{"a.b": 1, "a": {"b": 2}}]))


def test_computed_integers_may_outgrow_the_stored_type(tmp_path):
    table = pa.table({"x": pa.array([1, 2], pa.int8())})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=1)
    assert whole(fl.Shards(path).map(lambda row: {"x": row["x"] * 100})) == {"x": [100, 200]}


def test_a_step_may_read_the_parameters_of_its_trial(tmp_path, foreground):
    corpus = shards(tmp_path, [{"id": number} for number in range(6)])

    def train(trial):
        kept = corpus.filter(lambda row: row["id"] >= trial.params["least"])
        loader = fl.Loader(kept, 1)
        trial.track(loader=loader)
        assert whole(kept)["id"] == list(range(trial.params["least"], 6))
        for _ in loader:
            trial.report(loss=0.0)
        (tmp_path / f"{trial.params['least']}-{kept.refresh()[0]}.step").touch()

    space = {"least": {"choice": [2, 3]}, "lr": {"uniform": [0, 1]}}
    run = fl.sweep(train, space, metric="loss", mode="min", trials=4, out=tmp_path / "run")
    assert set(run.trials["state"]) == {"complete"}
    # Trials that differ only in other parameters share the step's cache.
    assert len(list(tmp_path.glob("*.step"))) == 2
