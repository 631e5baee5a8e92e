"""From raw JSON Lines to shuffled batches of packed rows of 2,048, with GPT-2's tokenizer.

    python benchmarks/raw_text.py speed [--megabytes 60]
    python benchmarks/raw_text.py zephon [--megabytes 60] [--only NAME ...]
    python benchmarks/raw_text.py start [--megabytes 20] [--batch-size 8] [--window BLOCKS]

The text is the installed packages' Python source. Each reader is a process of its own with an empty
cache. Its clock starts after the imports, and covers opening the files and loading the tokenizer.
Only the tokenizer is downloaded, and the readers are then offline.
"""

import argparse
import json
import os
import random
import sysconfig
import tempfile
import time
from functools import partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path

from isolation import OFFLINE, alone

TOKENIZER, LENGTH = "openai-community/gpt2", 2048
FILES, LONGEST_DOCUMENT, TIMES = 12, 100_000, 20
CORES = len(os.sched_getaffinity(0))
# What each side would otherwise import once the clock has started. pyarrow imports pandas.
FEEDLINE = ["feedline.data.loader", "pandas", "tokenizers"]
FEEDLINE += [f"feedline.data.corpus.{part}" for part in ("shards.source", "steps.tokenize")]
PEERS = ["torch", "transformers.models.auto.tokenization_auto"]
PEERS += [f"transformers.models.gpt2.{part}_gpt2" for part in ("configuration", "tokenization")]


def write_corpus(folder, megabytes):
    sources = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(sources)
    texts = (path.read_text("utf-8", "replace")[:LONGEST_DOCUMENT] for path in sources)
    lines = (json.dumps({"text": text}) + "\n" for text in texts if text)
    folder.mkdir()
    for number in range(FILES):
        with (folder / f"{number:02}.jsonl").open("w") as file:
            while file.tell() < megabytes * 1e6 / FILES:
                file.write(next(lines))
    return folder


def linked(folder, files, times=1):
    folder.mkdir()
    for number, path in enumerate(sorted(files) * times):
        (folder / f"{number:04}.jsonl").hardlink_to(path)
    return folder


def tokenizer_alone(folder, options):
    """Return the tokens, and the seconds for encoding texts that are already in memory."""
    from tokenizers import Tokenizer

    lines = chain.from_iterable(path.read_text().splitlines() for path in folder.iterdir())
    texts = [json.loads(line)["text"] for line in lines]
    tokenizer = Tokenizer.from_file(f"{options.tokenizer}/tokenizer.json")
    began, tokens = time.perf_counter(), len(texts)  # Each gets an end-of-text token.
    for first in range(0, len(texts), 512):
        tokens += sum(map(len, tokenizer.encode_batch_fast(texts[first : first + 512])))
    return tokens, time.perf_counter() - began


def feedline(folder, options):
    import feedline as fl

    shards = fl.Shards(folder, lanes=options.window and 16, window=options.window)
    rows = fl.Pack(shards.tokenize(options.tokenizer), "input_ids", LENGTH)
    return fl.Loader(rows, options.batch_size, shuffle=True, seed=0)


def hugging_face(folder, options):
    """Its stream with a batched `map` that tokenises and packs, and whole batches from `iter`."""
    from datasets import config, load_dataset
    from transformers import AutoTokenizer

    config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer, model_max_length=10**9)

    def pack(rows):
        documents = tokenizer(rows["text"], return_attention_mask=False)["input_ids"]
        ids = list(chain.from_iterable([*own, tokenizer.eos_token_id] for own in documents))
        return {"input_ids": [ids[n - LENGTH : n] for n in range(LENGTH, len(ids) + 1, LENGTH)]}

    stream = load_dataset("json", data_files=f"{folder}/*.jsonl", split="train", streaming=True)
    stream = stream.shuffle(seed=0).map(pack, batched=True, remove_columns=["text"])
    return stream.with_format("numpy").iter(options.batch_size)


def zephon(folder, options, parallelism=None, **settings):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    datasets = [Dataset.from_path("code", str(folder))]
    one_pass = {"shuffle_within_shard": True, "exhausted_policy": "redistribute"}
    source = StaticMixtureWorkSource(datasets, {"code": 1.0}, **one_pass)
    tokens = {"field": "text", "special_tokens": "eos", "add_attention_mask": False}
    pipeline = (
        Pipeline(source)
        .fetch(parallelism=parallelism)
        .tokenize(tokenizer_id=options.tokenizer, parallelism=parallelism, **tokens)
        .pack_flat(LENGTH, algorithm="wrap")
        .batch(options.batch_size)
        .options(**settings)
    )
    return (batch.to_training() for batch in pipeline)


# Its guide advises an index, `mtp_mode`, trying the process runner, and setting the parallelism.
ZEPHON = {
    "defaults": zephon,
    "threads": partial(zephon, parallelism=CORES, mtp_mode=True),
    "processes": partial(zephon, parallelism=CORES, mtp_mode=True, runner="process"),
    "threads-without-mtp": partial(zephon, parallelism=CORES),
    "processes-without-mtp": partial(zephon, parallelism=CORES, runner="process"),
}


def passes(reader, modules, folder, options, count=1):
    """Return for each pass the seconds until each batch, with the tokens up to there."""
    for module in modules:
        import_module(module)
    began, results = time.perf_counter(), []
    batches = reader(folder, options)
    for _ in range(count):
        tokens, times = 0, []
        for batch in batches:
            rows, length = batch["input_ids"].shape
            times.append((time.perf_counter() - began, tokens := tokens + rows * length))
        results.append(times)
        began = time.perf_counter()
    return results


def heading():
    print("Thousand tokens a second, over a whole pass and after its first batch")
    print(f"{'':32}{'whole':>9}{'after':>9}{'first batch':>13}{'tokens':>13}")


def report(name, times):
    (first, early), (last, tokens) = times[0], times[-1]
    rates = f"{tokens / last / 1e3:9,.0f}{(tokens - early) / (last - first) / 1e3:9,.0f}"
    print(f"{name:32}{rates}{first:11.2f} s{tokens:13,}", flush=True)


def speed(root, corpus, options):
    heading()
    tokens, seconds = alone(tokenizer_alone, corpus, options)
    print(f"{'the tokenizer alone':32}{tokens / seconds / 1e3:9,.0f}{tokens:35,}", flush=True)
    run = partial(alone, passes, feedline, FEEDLINE, corpus, options, cache=root / "cache")
    names = "first pass", "later pass", "second trial"
    for name, times in zip(names, run(2) + run(1), strict=True):
        assert 0 <= tokens - times[-1][1] < 16 * LENGTH  # Each lane drops its last short row.
        report(f"feedline, {name}", times)
    third = linked(root / "third", sorted(corpus.iterdir())[::3])
    [times] = alone(passes, hugging_face, (*PEERS, "datasets"), third, options)
    report("Hugging Face, on a third", times)


def write_index(folder):
    from zephon.build_index import build_index

    build_index("jsonl", folder, progress=False)


def zephon_speed(root, corpus, options):
    alone(write_index, indexed := linked(root / "indexed", corpus.iterdir()))
    heading()
    for name in options.only:
        folder = corpus if name == "defaults" else indexed
        [times] = alone(passes, ZEPHON[name], (*PEERS, "zephon.pipeline"), folder, options)
        report(f"Zephon, {name}", times)


def first_batch(folder, options, state=None, steps=1):
    """Return the seconds to the first batch, and the state after so many steps."""
    for module in FEEDLINE:
        import_module(module)
    began = time.perf_counter()
    loader = feedline(folder, options)
    if state:
        loader.load_state_dict(state)
    times = [time.perf_counter() for _ in islice(loader, steps)]
    return times[0] - began, loader.state_dict()


def start(root, corpus, options):
    half = alone(tokenizer_alone, corpus, options)[0] // (2 * LENGTH * options.batch_size)
    print("Seconds to the first batch: at the start, and after a resume in the middle of the epoch")
    print(f"{'':10}{'start':>8}{'warm cache':>13}{'empty cache':>13}")
    for times in (1, TIMES):
        folder, cache = linked(root / f"times-{times}", corpus.iterdir(), times), root / str(times)
        first, state = alone(first_batch, folder, options, None, times * half, cache=cache)
        warm, empty = (alone(first_batch, folder, options, state, cache=c)[0] for c in (cache, ""))
        size = f"{times * options.megabytes:g} MB"
        print(f"{size:10}{first:8.2f}{warm:13.2f}{empty:13.2f}", flush=True)


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    cases = {"speed": speed, "zephon": zephon_speed, "start": start}
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=cases)
    parser.add_argument("--megabytes", type=float)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--window", type=int, help="the blocks that each of 16 lanes mixes")
    parser.add_argument("--only", nargs="+", choices=ZEPHON, default=list(ZEPHON))
    arguments = parser.parse_args()
    arguments.megabytes = arguments.megabytes or (20 if arguments.case == "start" else 60)
    files = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    arguments.tokenizer = snapshot_download(TOKENIZER, allow_patterns=files)
    os.environ.update(OFFLINE, TRANSFORMERS_VERBOSITY="error")
    with tempfile.TemporaryDirectory() as temporary:
        text = write_corpus(Path(temporary, "corpus"), arguments.megabytes)
        cases[arguments.case](Path(temporary), text, arguments)
