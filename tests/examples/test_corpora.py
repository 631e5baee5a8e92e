"""The examples that start from raw files. Each learns, and resumes to the undisturbed result."""

import gzip
import io
import json
import re
import runpy
import shutil
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from launching import run, torchrun
from PIL import Image
from places import EXAMPLES

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

WORDS = [f"word{number}" for number in range(16)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def language_model(workplace):
    """A tiny random model with its tokenizer, in the folder `model`."""
    import tokenizers
    import transformers as hf

    vocabulary = {word: n for n, word in enumerate(["<end>", "user", "assistant", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "chat_template": TEMPLATE}
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": len(vocabulary)}
    config = hf.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).save_pretrained("model")
    return config


def counting(count, direction=1, longest=30):
    """Texts that count upwards or downwards, each from a random word."""
    spans = np.random.default_rng(count).integers(2, longest, (count, 2))
    return [" ".join(np.take(WORDS, a + direction * np.arange(n), mode="wrap")) for a, n in spans]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def figures(pattern, output):
    return list(map(float, re.findall(rf"^{pattern} (\S+)$", output, re.MULTILINE)))


def test_the_language_model_resumes_on_other_ranks_to_the_weights_of_a_plain_loop(
    language_model, tmp_path, frameworks_python
):
    import transformers as hf

    (web := tmp_path / "web").mkdir()
    for number, count in enumerate([300, 20, 100]):
        lines = json_lines({"text": text, "site": number} for text in counting(count))
        (web / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines))
    pq.write_table(pa.table({"text": counting(60, -1)}), "code.parquet", row_group_size=25)
    script = "torchrun_language_model.py"
    options = ["run", "--web=web", "--code=code.parquet", "--model=model", "--length=24"]
    options += ["--batch-size=20", "--lr=0.03", "--held-out=0.05"]
    output = run(frameworks_python, [*torchrun(script, 2), *options, "--stop-at=7"], tmp_path)
    output += run(frameworks_python, [*torchrun(script, 3), *options, "--stop-at=24"], tmp_path)

    # One process, which takes each global batch whole.
    example = runpy.run_path(str(EXAMPLES / script))
    data, held_out = example["corpora"](example["parser"].parse_args(options))
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(language_model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.03), []
    for batch in islice(fl.Loader(data, 20, shuffle=True, seed=0, repeat=True, device="cpu"), 24):
        optimizer.zero_grad()
        (loss := example["mean_loss"](model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    [whole] = fl.Loader(held_out, 1000, device="cpu")

    assert figures(r"step \d+ loss", output) == pytest.approx(losses, abs=1e-3)
    assert losses[-1] < losses[0] / 2
    before, after = figures("held-out loss", output)
    assert before > after == pytest.approx(example["mean_loss"](model, whole).item(), abs=1e-3)
    saved = torch.load("run/last.pt")["model"]
    torch.testing.assert_close(saved, model.state_dict(), atol=1e-2, rtol=0)


def test_the_chat_model_learns_the_answers_and_resumes_on_two_ranks(
    language_model, tmp_path, frameworks_python
):
    from safetensors.torch import load_file

    # The questions are random words, so a loss that covered them could not fall as far.
    random = np.random.default_rng(0)
    pairs = [(" ".join(random.choice(WORDS, 6)), answer) for answer in counting(100, longest=12)]
    turns = [zip(("user", "assistant"), pair, strict=True) for pair in pairs]
    chats = ({"messages": [{"role": r, "content": c} for r, c in own]} for own in turns)
    (tmp_path / "chats.jsonl").write_bytes(json_lines(chats))
    options = ["--chats=chats.jsonl", "--model=model", "--length=48", "--lr=0.03", "--steps=30"]
    run(frameworks_python, [EXAMPLES / "trainer_chat.py", "whole", *options], tmp_path)
    shutil.copytree("whole/checkpoint-16", "resumed/checkpoint-16")
    run(frameworks_python, [*torchrun("trainer_chat.py", 2), "resumed", *options], tmp_path)

    def results(folder):
        state = json.loads((tmp_path / folder / "checkpoint-30/trainer_state.json").read_text())
        held_out = json.loads((tmp_path / folder / "eval_results.json").read_text())
        return [*(row["loss"] for row in state["log_history"]), held_out["eval_loss"]]

    whole, resumed = results("whole"), results("resumed")
    assert whole[-1] < whole[0] / 2
    # The Trainer's first log after a resume averages only the steps since then.
    assert resumed[6:] == pytest.approx(whole[6:], abs=1e-3)
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("whole", "resumed"))
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_the_classifier_learns_and_resumes_with_other_workers(tmp_path, frameworks_python):
    import transformers as hf

    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    torch.manual_seed(0)
    config = hf.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    hf.ViTModel(config).save_pretrained("model")
    hf.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("model")
    random = np.random.default_rng(0)
    for label in range(3):  # Each tar has one class, which is its images' strongest colour.
        with tarfile.open(f"{label}.tar", "w") as tar:
            for row in range(30):
                pixels = random.integers(0, 128, (20, 24, 3)) + 127 * (np.arange(3) == label)
                Image.fromarray(pixels.astype(np.uint8)).save(image := io.BytesIO(), "JPEG")
                for extension, content in ("jpg", image.getvalue()), ("cls", b"%d" % label):
                    member = tarfile.TarInfo(f"{label}-{row}.{extension}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))

    def train(*arguments):
        options = ["--tars=*.tar", "--classes=3", "--model=model", "--batch-size=8", "--lr=0.03"]
        return run(frameworks_python, [EXAMPLES / "image_tars.py", *options, *arguments], tmp_path)

    whole = train("whole", "--stop-at=24", "--workers=0")
    resumed = train("resumed", "--stop-at=13", "--workers=2")
    resumed += train("resumed", "--stop-at=24", "--workers=0")

    losses = figures(r"step \d+ loss", whole)
    assert figures(r"step \d+ loss", resumed) == losses
    assert (len(losses), losses[-1] < losses[0] / 2) == (24, True)
    assert figures("held-out accuracy", whole) == [1]
