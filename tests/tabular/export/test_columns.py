import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import polars as pl
import pytest
from places import TESTS

import feedline as fl
from feedline.common.usercode import Code
from feedline.errors import DataError
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.experiment.ensembling import EnsembleRecord
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.export.columns import FoldColumns
from feedline.tabular.export.graph import Graph, Port

pytestmark = [pytest.mark.slow, pytest.mark.oldest]  # Each trace takes seconds.

ROWS = 120
INPUTS = {
    "dose": "number",
    "raw": {"type": "number", "standardize": False},
    "size": "rank",
    "site": "category",
    "store": "category",
    "day": "date",
    "stamp": "date",
    "pair": "vector",
    "dna": {"type": "sequence", "alphabet": "ACGT"},
    "flat": "number",
    "smoker": "number",
    "insured": "number",
}
ODD = {
    "dose": [None, 1e30, -1e30, -999.0],
    "raw": [None, 50.0, float("nan")],
    "size": [None, -5.0, 1e9, 3.0, 3.25],
    "site": [None, "", "unseen", " north ", "NA", "rare"],
    "store": [None, 99],
    "postcode": [None, "unseen"],
    "day": [None, "01/02/2020", "2020-05-06", "3 May 2021 4:05 pm"],
    "stamp": [None, datetime.datetime(2019, 1, 1, 6)],
    "pair": [None, [None, 1.0], [1e9, -1e9]],
    "dna": [None, "", "acgt", "ANé", "A"],
    "flat": [7.0, None],
    "smoker": [None, "", "TRUE", " n ", "1", "0.0", "None"],
    "insured": [None],
}
MODELS = """
import torch
from torch import nn


class Named(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.site, self.head = nn.Embedding(schema["site"].size, 2), nn.Linear(17, 1)

    def forward(self, dose, dose_missing, site, day, pair, dna, dna_lengths):
        letters = (dna * torch.arange(dna.shape[1])[:, None]).mean(1)
        scalars = torch.stack([dose, dose_missing.float(), dna_lengths.float()], 1)
        return self.head(torch.cat([scalars, self.site(site), day, pair[:, 0, :1], letters], 1))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(128, 4), nn.Linear(6, 1)

    def forward(self, site, site_lengths, site_missing):
        mask = torch.arange(site.shape[1]) < site_lengths[:, None]
        sums = (self.words(site) * mask[..., None]).sum(1)
        return self.head(torch.cat([sums, site_lengths[:, None], site_missing[:, None]], 1))


class Convolution(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(12, 1))


class Bytes:
    ragged = keep_dtype = True

    def transform(self, values):
        return [list(value.encode()) for value in values]


class Frequency:
    def fit(self, values):
        self.shares = {value: values.count(value) / len(values) for value in values}

    def transform(self, values):
        return [self.shares.get(value, 0) for value in values]
"""


@pytest.fixture
def table(project):
    Path("own.py").write_text(MODELS)
    random, start = np.random.default_rng(0), datetime.datetime(2020, 1, 1)
    times = [start + datetime.timedelta(hours=int(h)) for h in random.integers(9000, size=ROWS)]
    dose = random.normal(5, 2, ROWS)
    return pl.DataFrame(
        {
            "dose": pl.Series(dose).scatter([3, 4, 5], None),
            "raw": random.normal(size=ROWS),
            "size": random.integers(40, size=ROWS) / 2,
            "site": ["rare", None, *random.choice(["north", "south"], ROWS - 2).tolist()],
            "store": random.integers(3, size=ROWS),
            "postcode": [f"N{row % 80}" for row in range(ROWS)],
            "day": [None, *(time.strftime("%d/%m/%Y") for time in times[1:])],
            "stamp": times,
            "pair": random.normal(size=(ROWS, 2)).tolist(),
            "dna": ["".join(random.choice(list("ACGT"), 2 + row % 7)) for row in range(ROWS)],
            "flat": np.ones(ROWS),
            "smoker": np.where(dose > 6, "Yes", "no"),
            "insured": dose < 4,
            "kind": np.array(["low", "Mid dle", "hoch ü"])[np.digitize(dose, [4, 6])],
            "grade": random.choice([-1, 10], ROWS),
            "healed": dose > 5,
            "price": 1000 + 100 * dose,
        }
    )


def with_odd_rows(table):
    rows = [table.row(9, named=True) | {name: cell} for name in ODD for cell in ODD[name]]
    rows.append(dict.fromkeys(ODD) | {"price": 0.0})
    return pl.concat([table, pl.DataFrame(rows, schema=table.schema)])


@pytest.mark.parametrize("final_fit", ["complete", None])
def test_the_default_model_agrees_with_predict_on_odd_cells_of_every_type(
    table, tuned, exported, monkeypatch, final_fit
):
    monkeypatch.setattr(TableResults, "ensemble", EnsembleRecord({0: 0.75, 1: 0.25}, {}, {}))
    labels = {"kind": None, "price": None, "grade": "category", "healed": "category"}
    run = tuned(
        table,
        labels,
        inputs=INPUTS | {"postcode": "category"},
        read={"missing": ["-999"]},
        model={"class": "tabular", "params": {"width": 8, "dropout": {"uniform": [0, 0.3]}}},
        search={"trials": 2, "folds": 3},
    )
    assert run.to_dict()["final_fit"] == "complete"
    monkeypatch.setattr(TableResults, "final_fit", final_fit)
    assert len({encoders.schema.in_features for encoders in run.encoders}) > 1
    model, rows = exported(run), with_odd_rows(table)
    assert len(onnx.load(model.path).functions) == 1
    for part in (
        rows,
        rows.head(1),
        rows.tail(1),
        rows.sample(3000, with_replacement=True, seed=0),
    ):
        model.assert_agrees(part)
    assert not any(model.predict(rows.clear()).values())

    for name, cell, message in [
        ("dose", float("inf"), "number column has a value that is infinite"),
        ("size", 1e300, "'size' has a value that is infinite, or too large"),
        ("pair", [0.0, float("-inf")], "'pair' has a value that is infinite"),
        ("smoker", "maybe", "'smoker' has a value that is neither yes nor no"),
        ("day", "soon", "'day' has a value that is not a date such as 31/03/2024"),
        ("dna", "A" * 9, "'dna' has a sequence of more than 8 letters"),
    ]:
        row = table.head(1).with_columns(pl.Series(name, [cell]))
        with pytest.raises(DataError):
            run.predict(row)
        with pytest.raises(Exception, match=message):
            model.predict(row)


def test_a_model_gets_its_columns_by_name_under_their_settings(table, tuned, exported):
    inputs = INPUTS | {
        "pair": {"type": "vector", "shape": [1, 2]},
        "dna": {"type": "sequence", "length": 7, "truncate": True},
    }
    augment = {"dna": [{"name": "crop", "length": 4}], "dose": [{"name": "noise", "std": 1}]}
    run = tuned(
        table,
        "price",
        inputs=inputs,
        read={"infinity": "missing"},
        model={"class": "own.py:Named"},
        train={"augment": augment},
    )
    rows = with_odd_rows(table)
    exported(run).assert_agrees(rows.with_columns(rows["dose"].scatter(0, float("inf"))))


def test_a_date_with_a_format_is_fed_with_its_year_first(table, tuned, exported):
    spelled = table.with_columns(pl.col("stamp").dt.strftime("%H h on %j of %Y, %M"))
    inputs = {"stamp": {"type": "date", "format": "%H h on %j of %Y, %M"}}
    model = exported(tuned(spelled, "price", inputs=inputs))
    expected = model.run.predict(spelled)["price"].to_list()
    assert model.predict(table)["price"] == pytest.approx(expected, rel=1e-5)


def test_a_date_of_eight_digits_is_fed_as_the_table_has_it(table, tuned, exported):
    spelled = table.select("price", date=pl.col("stamp").dt.strftime("%Y%m%d"))
    model = exported(tuned(spelled, "price"))
    assert model.run.encoders[0].schema["date"].type == "date"
    model.assert_agrees(spelled)


@pytest.mark.parametrize("model", [None, {"class": "own.py:Pooled"}])
def test_ragged_rows_are_fed_padded(table, tuned, exported, model):
    run = tuned(table, "price", inputs={"site": "own.py:Bytes"}, model=model)
    file = exported(run)
    for cells in (["a", None, "abc"], ["longer than any"]):
        rows = [list((cell or "").encode()) for cell in cells]
        lengths = np.array(list(map(len, rows)))
        padded = np.array([row + [0] * (lengths.max() - len(row)) for row in rows])
        prepared = {"site": padded, "site_lengths": lengths, "site_missing": lengths == 0}
        needed = {port.name: prepared[port.name] for port in file.session.get_inputs()}
        file.assert_agrees(pl.DataFrame({"site": cells}), **needed)


def test_an_encoder_whose_folds_differ_is_named_with_an_input_for_each(
    table, tuned, exported, capsys
):
    inputs = {"store": "own.py:Frequency", "dose": "number"}
    run = tuned(table, "price", inputs=inputs, search={"folds": 2})
    model = exported(run)
    assert (
        "The encoder of 'store' cannot go into the graph. Feed 'store_fold1' as float32 [rows]. "
        "What the encoder own.py:Frequency gives"
    ) in capsys.readouterr().err
    shares = [np.asarray(fold.transform(table)["store"]) for fold in run.encoders]
    model.assert_agrees(table, store_fold0=shares[0], store_fold1=shares[1])


def test_images_are_fed_as_pixels(table, tuned, exported, capsys):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(30, 7, 8, 3), dtype=np.uint8)
    for row, image in enumerate(pixels):
        Image.fromarray(image).save(f"{row}.png")
    frame = table.head(30).select("price", photo=pl.format("{}.png", pl.int_range(30)))
    run = tuned(
        frame,
        "price",
        inputs={"photo": {"type": "image", "size": [7, 8]}},
        model={"class": "own.py:Convolution"},
        train={"augment": {"photo": [{"name": "crop", "size": [4, 5]}]}},
    )
    exported(run).assert_agrees(frame, photo=pixels.transpose(0, 3, 1, 2))
    assert "Feed 'photo' as uint8 [rows, 3, 7, 8]. The RGB pixels" in capsys.readouterr().err


def test_texts_are_fed_as_a_pretrained_models_vectors_or_tokens(table, tuned, exported, capsys):
    import torch
    import transformers as hf

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "north", "south"]
    tokenizer = hf.BertTokenizer(
        vocab={word: n for n, word in enumerate(words)}, model_max_length=8
    )
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    bert = hf.BertModel(hf.BertConfig(vocab_size=len(words), hidden_size=4, **sizes)).eval()
    tokenizer.save_pretrained("bert")
    bert.save_pretrained("bert")
    frame = pl.DataFrame({"site": ["north south", None, "south west"]})
    tokens = tokenizer(frame["site"].fill_null("").to_list(), padding=True, return_tensors="pt")
    missing = frame["site"].is_null().to_numpy()

    model = exported(tuned(table, "price", inputs={"site": {"type": "text", "embed": "./bert"}}))
    with torch.no_grad():
        vectors = bert(**tokens).last_hidden_state.mean(1).double().numpy()
    model.assert_agrees(frame, site=np.where(missing[:, None], np.nan, vectors))
    assert "Feed 'site' as float64 [rows, 4]. The vector that" in capsys.readouterr().err

    shutil.rmtree("run")
    inputs = {"site": {"type": "text", "tokenizer": "./bert"}}
    model = exported(tuned(table, "price", inputs=inputs, model={"class": "own.py:Pooled"}))
    ids, lengths = tokens["input_ids"].numpy(), tokens["attention_mask"].sum(1).numpy()
    model.assert_agrees(frame, site=ids, site_lengths=lengths, site_missing=missing)
    assert "Feed 'site' as int64 [rows, site_length]. The token ids" in capsys.readouterr().err


@pytest.mark.parametrize("sample", sorted(TESTS.glob("tabular/encoding/samples/encoders-*")))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_encoders_of_each_released_format_go_into_the_graph(sample):
    from onnxruntime import InferenceSession

    rows = {
        "dose": [101.0, np.nan],
        "size": [15.0, 99.0],
        "site": ["b", "c"],
        "pair": [[3.0, -980.0], [np.nan, 1.0]],
        "day": ["02/01/2024", ""],
    }
    encoders = Encoders.load(sample, Code(sample))
    expected = encoders.transform(rows | {"dna": ["GA", "T"], "word": ["a", "b"]})
    fold, inputs = FoldColumns([encoders.saved], 0), encoders.schema.inputs
    outputs = {
        Port(f"encoded {name}", name, inputs[name].dtype, inputs[name].shape, ""): fold[name].values
        for name in rows
    }
    session = InferenceSession(Graph(outputs).model().SerializeToString())
    for name, found in zip(rows, session.run(None, rows), strict=True):
        np.testing.assert_allclose(found, expected[name], atol=1e-7)


@pytest.mark.parametrize(
    "name", json.loads((TESTS / "tabular/experiment/samples/expected.json").read_text())
)
def test_a_run_of_a_released_version_is_exported(project, exported, name):
    shutil.copytree(TESTS / "tabular/experiment/samples", project.folder, dirs_exist_ok=True)
    rows = pl.read_csv("data.csv")
    odd = rows.head(2).with_columns(a=pl.Series([None, 40.0]))
    exported(fl.Run(name)).assert_agrees(pl.concat([rows, odd]))


@pytest.mark.slow
def test_tags_and_a_multilabel(tuned, exported):
    cells = ["red;big", "big", "dark, grey; red", "é;big", None, "red", "é", "dark, grey"]
    random = np.random.default_rng(0)
    frame = pl.DataFrame({"t": cells * 20, "y": random.integers(2, size=(160, 3))})
    file = exported(tuned(frame, "y"))
    new = [*cells, "new", " big ;; new;big", "NA", "e\u0301", "[]", "{red,big}", ";"]
    new += [str(["dark, grey", "é", "new"]), '["\\u00e9", null]', "['red' 'big']"]
    new += ["-", 'c("red", "big")', "character(0)"]
    file.assert_agrees(pl.DataFrame({"t": new}))
    file.assert_agrees(pl.DataFrame({"t": ["red"]}))


@pytest.mark.slow
def test_a_model_with_one_logit(tuned, exported, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(in_features):\n"
        "    return nn.Sequential(nn.Linear(in_features, 1), nn.Flatten(0))\n"
    )
    frame = pl.DataFrame({"x": np.arange(60) / 7 % 1, "y": ["no", "yes", "no"] * 20})
    file = exported(tuned(frame, "y", model={"class": "net.py:net"}))
    file.assert_agrees(frame)
    file.assert_agrees(frame[:1])
