"""Text and `embed`, with tiny random models. One test takes a real model from the hub."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from pages import blocks
from PIL import Image
from places import DOCS

import feedline as fl
from feedline.errors import DataError, ExperimentError, ModelError
from feedline.tabular.encoding.encoders import Encoders

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

PAGE = DOCS / "tables/images-and-text.md"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue", "very", "a"]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXTS = ["very very red", "blue", "", "a very very very blue", "red", "a blue"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    import transformers as hf

    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    hf.BertTokenizer(vocab=vocabulary, model_max_length=128).save_pretrained(folder / "bert")
    hf.BertModel(hf.BertConfig(vocab_size=len(WORDS), **SIZES)).save_pretrained(folder / "bert")
    # A classifier is saved without a pooler, which must not be made up.
    config = hf.ViTConfig(image_size=16, patch_size=8, **SIZES)
    hf.ViTForImageClassification(config).save_pretrained(folder / "vit")
    hf.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder / "vit")
    return folder


@pytest.fixture
def models(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "models")


def unscaled(prepared, rows):
    vector = prepared.encoders[0].saved.encoders["x"].vector
    return np.array(rows) * vector.scale + vector.mean


def test_text_becomes_token_ids(in_order, models):
    prepared, rows = in_order(TEXTS, {"type": "text", "tokenizer": "models/bert", "length": 5})
    assert rows[:4] == [[2, 7, 7, 5, 3], [2, 6, 3], [2, 3], [2, 8, 7, 7, 3]]
    assert prepared.folds[0].train["x_missing"].tolist() == [False, False, True, False]
    assert prepared.folds[0].schema["x"].vocab_size == len(WORDS)
    assert "'x' has 1 text(s) of more than 5 tokens" in prepared.notices[-1]


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_a_text_s_vector_is_the_model_s_for_that_text_alone(in_order, models, write, pooling):
    import transformers as hf

    if pooling == "cls":
        write(json.dumps({"pooling_mode_cls_token": True}), "models/bert/1_Pooling/config.json")
    prepared, rows = in_order(TEXTS, {"type": "text", "embed": "models/bert"})
    tokenizer = hf.AutoTokenizer.from_pretrained(models / "bert")
    model = hf.AutoModel.from_pretrained(models / "bert")
    assert rows[2] == [0] * 8
    for text, found in zip(TEXTS, unscaled(prepared, rows), strict=True):
        states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].detach()
        if text:
            expected = states[0] if pooling == "cls" else states.mean(0)
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_image_s_vector_is_the_model_s_class_token(in_order, models, photos):
    import transformers as hf

    paths = [f"photos/{label}/{number}.png" for number in range(3) for label in ("red", "blue")]
    prepared, rows = in_order(paths, {"type": "image", "embed": "models/vit"})
    processor = hf.ViTImageProcessorPil.from_pretrained(models / "vit")
    inputs = processor([Image.open(photos.parent / path) for path in paths], return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(models / "vit")(**inputs).last_hidden_state[:, 0]
    np.testing.assert_allclose(unscaled(prepared, rows), expected.detach(), atol=1e-5)


def test_the_model_runs_once_for_all_folds_and_again_when_it_changes(prepare, models, photos):
    steps, inputs = [], {"image": {"type": "image", "embed": "models/vit"}}
    settings = {"labels": "label", "inputs": inputs, "folds": 3}
    first = prepare(photos, progress=lambda *step: steps.append(step), **settings)
    assert [done for step, done, _ in steps if step.startswith("Embedding")] == [0, 20]
    assert prepare(photos, **settings).cached
    file = models / "vit" / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_normalize": False}))
    assert prepare(photos, **settings).fingerprint != first.fingerprint


def test_each_choice_of_a_model_encodes_as_it_would_alone(models, monkeypatch, foreground):
    monkeypatch.chdir(models)
    shutil.copytree("bert", "first")
    Path("first/1_Pooling").mkdir()
    Path("first/1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(1, 1)\n"
        "    def forward(self, x): return super().forward(x.float().sum(1, keepdim=True))\n"
    )
    rows = {"x": TEXTS * 10, "y": np.random.default_rng(0).normal(size=60)}
    options = [{"embed": "bert"}, {"embed": "first"}, {"tokenizer": "bert", "length": 3}]
    options = [{"type": "text", **each} for each in [*options, {"tokenizer": "bert"}]]

    def tuned(column, out, **search):
        data = {"labels": ["y"], "inputs": {"x": column}, "split": "random"}
        experiment = {"data": data, "model": {"class": "net.py:Net"}, "search": search}
        experiment["train"] = {"epochs": 1, "optimizer": "Adam"}
        return fl.tune(experiment, data=rows, out=out, quiet=True)

    run = tuned({"choice": options}, "run", sampler="grid", pruner="none")
    for number, option in enumerate(options):
        alone = tuned(option, f"alone{number}", trials=number + 1, pruner="none")
        found, expected = (r.trials.filter(number=number)["val_loss"].item() for r in (run, alone))
        assert found == expected
    expected = fl.Run(f"alone{run.best['number']}").encoders[0].transform(rows)
    for name in "bert", "first":
        shutil.rmtree(name)
    assert fl.Run("run").encoders[0].transform(rows).fingerprint == expected.fingerprint
    assert len(fl.Run("run").predict(rows)) == 60


def test_saved_encoders_hold_their_model_and_notice_damage(in_order, models, tmp_path):
    (models / "bert" / "training_args.bin").write_bytes(b"a pickle")
    prepared, rows = in_order(TEXTS, {"type": "text", "embed": "models/bert"})
    prepared.encoders[0].save(saved := tmp_path / "saved")
    shutil.rmtree(models)
    assert {path.suffix for path in saved.rglob("*.*")} == {".json", ".safetensors"}
    assert Encoders.load(saved).transform({"x": TEXTS})["x"].tolist() == rows
    next(saved.rglob("model.safetensors")).write_bytes(b"")
    with pytest.raises(DataError, match=r"copy of models/bert .* is missing or damaged"):
        Encoders.load(saved)


def test_a_model_that_cannot_serve_is_refused(in_order, models, write):
    def refused(error, message, **settings):
        with pytest.raises(error, match=message):
            in_order(TEXTS, {"type": "text", **settings})

    refused(ModelError, "There is no folder .*absent", embed="./models/is/absent")
    refused(ModelError, "models/vit", embed="models/vit")
    refused(ExperimentError, "x.length: .* up to 128 tokens", embed="models/bert", length=200)
    refused(ExperimentError, "no room for the text", tokenizer="models/bert", length=2)

    write("raise SystemExit('it ran')", "models/bert/own.py")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    write(json.dumps(own), "models/bert/config.json")
    refused(ModelError, "without code of its own", embed="models/bert")
    (models / "bert" / "model.safetensors").rename(models / "bert" / "pytorch_model.bin")
    refused(ModelError, "has no model.safetensors", embed="models/bert")


def test_the_built_in_model_refuses_token_ids(models, tmp_path, foreground, labelled):
    inputs = {"x": {"type": "text", "tokenizer": str(models / "bert")}}
    with pytest.raises(ExperimentError, match="Give 'embed' in place of 'tokenizer'"):
        fl.tune(
            {"data": {"labels": "y", "inputs": inputs}},
            data=labelled(x=TEXTS * 4),
            out=tmp_path / "run",
        )


def test_the_documented_experiment_outlives_its_models(models, photos, write, command, monkeypatch):
    experiment, model = (block.code for block in blocks(PAGE) if block.file)
    experiment = re.sub(r"(distilbert|sentence-transformers)/[\w-]+", "models/bert", experiment)
    experiment = experiment.replace("facebook/dinov2-small", "models/vit")
    write(experiment + "search: {folds: 2, fuse: true}\n", "shop.yaml")
    write(model, "model.py")
    paths = sorted(path.relative_to(photos.parent) for path in photos.glob("*/*"))
    kinds = [path.parent.name for path in paths]
    texts = ["very " * (row % 7) + kind for row, kind in enumerate(kinds)]
    columns = {"photo": paths, "scan": paths, "title": texts, "review": texts, "kind": kinds}
    write(columns, "products.csv")
    said = command("tune", "shop.yaml", "--out", "run", "--trials", 2, "--epochs", 2).output
    assert "other rows" not in said
    before = fl.Run("run").predict("products.csv")

    shutil.rmtree(models)
    monkeypatch.setenv("FEEDLINE_CACHE", "an empty cache")
    assert fl.Run("run").predict("products.csv").equals(before)
    command("tune", "run", "--trials", 3)
    command("report", "run")
    assert fl.Run("run").trials["state"].is_in(["complete", "pruned"]).to_list() == [True] * 3
    assert len(list(Path("run").rglob("model.safetensors"))) == 2


def test_a_folder_is_tuned_as_it_is_and_predicts_without_the_hub(photos, command, project):
    said = command("tune", "photos", "--out", "run", "--trials", 1).output
    assert "frozen model facebook/dinov2-small" in said
    assert "embed: facebook/dinov2-small" in command("init", "photos").output
    empty = {"HF_HOME": "empty", "HF_HUB_CACHE": "empty/hub", "FEEDLINE_CACHE": "empty"}
    project.run("predict", "run", "photos", "--out", "answers.csv", HF_HUB_OFFLINE="1", **empty)
    answers = pl.read_csv("answers.csv")
    assert answers["label"].to_list() == [path.partition("/")[0] for path in answers["image"]]
