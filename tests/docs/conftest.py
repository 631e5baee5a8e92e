"""The files that the docs' examples take for granted."""

import io
import shutil
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from corpus_fixtures import as_table, write_shards

from feedline.data.corpus.shards.formats import FORMATS
from feedline.data.loader.sources import SOURCES

ROWS = 60


def write_tables(folder):
    random = np.random.default_rng(0)
    age = random.integers(20, 90, ROWS)
    cohort = pl.DataFrame(
        {
            "name": [f"patient {row}" for row in range(ROWS)],
            "family": np.arange(ROWS) // 3,
            "age": age,
            "weight": random.uniform(50, 100, ROWS).round(1),
            "site": random.choice(["north", "south"], ROWS),
            "promoter": ["".join(random.choice(list("ACGT"), 60)) for _ in range(ROWS)],
            "relapse": np.where(age + random.normal(0, 4, ROWS) > 58, "yes", "no"),
        }
    )
    cohort.write_csv(folder / "cohort.csv")
    patients = cohort.drop("family", "promoter")
    patients.write_csv(folder / "patients.csv")
    patients.head(5).drop("relapse").write_csv(folder / "new_patients.csv")
    orders = {
        "day": [f"01/{row % 12 + 1:02}/2024" for row in range(ROWS)],
        "price": ["unknown", "-999", *map(str, random.uniform(1, 9, ROWS - 2))],
        "returned": random.choice(["yes", "no"], ROWS),
    }
    pl.DataFrame(orders).write_csv(folder / "orders.csv")


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    write_tables(folder := tmp_path_factory.mktemp("tables"))
    return folder


@pytest.fixture(scope="session")
def finished_runs():
    return []


@pytest.fixture
def workplace(command, tables, tmp_path):
    """The working directory, with the tables."""
    return shutil.copytree(tables, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def default_run(command, workplace, finished_runs, tmp_path_factory):
    """`runs/patients-relapse`, which the first page that needs it tunes for all."""
    if not finished_runs:
        command("tune", "patients.csv", "--label", "relapse")
        finished_runs.append(shutil.copytree("runs", tmp_path_factory.mktemp("tuned") / "runs"))
    shutil.copytree(finished_runs[0], "runs", dirs_exist_ok=True)


@pytest.fixture
def registries():
    """The sources and shard formats that an example adds are removed again."""
    sources, formats = list(SOURCES), list(FORMATS)
    yield
    SOURCES[:], FORMATS[:] = sources, formats


@pytest.fixture
def corpus(bucket, workplace):
    """`s3://bucket/web` on the tests' own server, and `code.table`."""
    bucket.client.create_bucket(Bucket="bucket")
    for path in write_shards(workplace / "web", [300, 100], 100, longest=400).iterdir():
        bucket.client.put_object(Bucket="bucket", Key=f"web/{path.name}", Body=path.read_bytes())
    as_table(100, 400).save("code.table")


@pytest.fixture
def raw_text(corpus, bucket):
    """Text in the bucket's `web` and `code`, and a tiny tokenizer that is named as on the hub."""
    import tokenizers

    scores = np.arange(200) % 6
    texts = [("prose " if score > 3 else "spam ") * 300 for score in scores]
    lines = pl.DataFrame({"text": texts, "score": scores}).write_ndjson().encode()
    pl.DataFrame({"text": ["code " * 300] * 50}).write_parquet(code := io.BytesIO())
    web = pa.compress(lines, "zstd", asbytes=True)
    for key, content in ("web/0.jsonl.zst", web), ("code/0.parquet", code.getvalue()):
        bucket.client.put_object(Bucket="bucket", Key=key, Body=content)

    words = {word: n for n, word in enumerate(["<|endoftext|>", "prose", "spam", "code", "?"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    Path("openai-community/gpt2").mkdir(parents=True)
    tokenizer.save("openai-community/gpt2/tokenizer.json")
    Path("openai-community/gpt2/config.json").write_text('{"eos_token_id": 0}')


@pytest.fixture
def shop(workplace):
    """Photos, `products.csv`, and tiny random models in folders that are named as on the hub."""
    import transformers as hf
    from PIL import Image

    random, rows = np.random.default_rng(0), []
    for row in range(40):
        kind = ("red", "blue")[row % 2]
        for folder in (f"photos/{kind}", "new_photos"):
            (workplace / folder).mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 128 * (1 + row % 2), (20, 20, 3), np.uint8)
            Image.fromarray(pixels).save(f"{folder}/{row}.png")
        photo, text = f"photos/{kind}/{row}.png", "very " * (row % 7) + kind
        rows.append({"photo": photo, "scan": photo, "title": text, "review": text, "kind": kind})
    pl.DataFrame(rows).write_csv("products.csv")

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue", "very"]
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    for name in ("distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"):
        tokenizer.save_pretrained(name)
        hf.BertModel(hf.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(name)
    name = "facebook/dinov2-small"
    hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=8, **sizes)).save_pretrained(name)
    hf.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(name)


@pytest.fixture
def cells(workplace):
    """`cells.h5ad`, and `new_cells.h5ad` with its genes in another order."""
    import anndata
    import pandas as pd
    import scipy.sparse

    counts = scipy.sparse.random_array((ROWS, 50), density=0.2, rng=0, format="csr")
    obs = {"cell_type": ["B", "T"] * (ROWS // 2), "donor": np.arange(ROWS) // 4}
    # This release of anndata cannot write the text of pandas 3.
    with warnings.catch_warnings(action="ignore"), pd.option_context("future.infer_string", False):
        data = anndata.AnnData(counts, obs)
        data.write_h5ad("cells.h5ad")
        data[:5, ::-1].copy().write_h5ad("new_cells.h5ad")


@pytest.fixture
def genome(workplace):
    """A small `hg38.fa`, with `peaks.bed` and `new_peaks.bed` on it."""
    random = np.random.default_rng(0)
    letters = ("".join(random.choice(list("ACGT"), 3000)) for _ in range(8))
    Path("hg38.fa").write_text("".join(f">chr{n}\n{each}\n" for n, each in enumerate(letters, 1)))
    rows = [
        f"chr{row % 8 + 1}\t{row * 30}\t{row * 30 + 90}\t.\t{score}\t{'++-'[row % 3]}\n"
        for row, score in enumerate(random.integers(1000, size=80))
    ]
    Path("peaks.bed").write_text("".join(rows))
    Path("new_peaks.bed").write_text("".join(rows[:5]))
