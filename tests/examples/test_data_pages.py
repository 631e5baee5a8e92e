"""The examples of docs/tables/files.md and docs/tables/data.md, run as they stand there."""

import collections
import re

import numpy as np
import polars as pl
import pytest
import yaml
from places import DOCS

import feedline as fl


def examples(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())


def encoded_by(page):
    section = yaml.safe_load(examples(page, "yaml")[0])["data"]
    return fl.encode(section.pop("path"), **section)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, rows = np.random.default_rng(0), 60
    patients = pl.DataFrame(
        {
            "name": [f"patient {row}" for row in range(rows)],
            "family": np.arange(rows) // 3,
            "age": random.integers(20, 90, rows),
            "site": random.choice(["north", "south"], rows),
            "promoter": ["".join(random.choice(list("ACGT"), 12)) for _ in range(rows)],
            "weight": random.uniform(50, 100, rows),
            "relapse": ["yes", "no"] * 30,
        }
    )
    patients.write_csv("patients.csv")
    patients.head(5).drop("relapse").write_csv("new_patients.csv")
    orders = {
        "day": [f"01/{row % 12 + 1:02}/2024" for row in range(rows)],
        "price": ["unknown", "-999", *map(str, random.uniform(1, 9, rows - 2))],
        "returned": random.choice(["yes", "no"], rows),
    }
    pl.DataFrame(orders).write_csv("orders.csv")


def test_the_read_settings_decide_the_dates_and_the_missing_values():
    data = encoded_by("tables/files.md")
    assert [column.type for column in data.schema.inputs.values()] == ["date", "number"]
    assert sum(t["price_missing"].sum() for t in (data.train, data.validation, data.test)) == 2


def test_the_data_section_gives_each_input_its_type():
    types = [column.type for column in encoded_by("tables/data.md").schema.inputs.values()]
    assert types == ["number", "category", "sequence", "number"]


def test_the_loop_and_the_encoder_run():
    variables = {"collections": collections}
    exec("".join(examples("tables/data.md", "python")), variables)
    assert len(variables["new"]) == 5
    inputs = {"site": {"type": variables["Frequency"], "params": {"power": 0.5}}, "weight": None}
    counts = fl.encode("patients.csv", "relapse", inputs=inputs).train["site"] ** 2
    assert np.unique(counts).sum() == pytest.approx(len(counts))
