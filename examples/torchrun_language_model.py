"""Pre-train a language model on a mix of raw text, and resume on another number of ranks.

    data="--web web/ --code code/ --model HuggingFaceTB/SmolLM2-135M-Instruct"
    torchrun --nproc-per-node 2 examples/torchrun_language_model.py run $data --stop-at 7
    torchrun --nproc-per-node 3 examples/torchrun_language_model.py run $data

The files need a `text` column, and may be JSON Lines or Parquet, on a disk or at a URL such as
"s3://bucket/web/*.jsonl.zst". The model gives its tokenizer and its architecture, not its weights.
Without dropout, the run ends at the same weights however it is cut up, within rounding error.
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # Left to DDP, this import keeps gloo alive, which can abort the exit.
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

import feedline as fl


def corpora(args):
    """Return the rows to train on, and the held-out ones. No file is converted or indexed."""
    web = fl.Shards(args.web, columns=["text"]).filter(lambda row: len(row["text"]) >= 50)
    web, held_out = web.split([1 - args.held_out, args.held_out])
    code = fl.Shards(args.code, columns=["text"])

    def packed(documents):
        return fl.Pack(documents.tokenize(args.model), "input_ids", args.length)

    mix = fl.Mix({"web": packed(web), "code": packed(code)}, weights={"web": 7, "code": 3})
    return mix, packed(held_out)


def targets(batch):
    """Count the tokens to predict, which are all but the first of each document."""
    return (batch["input_ids_positions"] > 0).sum()


def mean_loss(model, batch):
    ids, positions = batch["input_ids"].long(), batch["input_ids_positions"]
    labels = ids.masked_fill(positions == 0, -100)
    # Given positions, and neither a mask nor a cache, the model attends within each document.
    return model(input_ids=ids, position_ids=positions, labels=labels, use_cache=False).loss


@torch.no_grad()
def evaluate(model, loader):
    totals = np.zeros(2)
    for batch in loader:
        if loader.current.weight:  # Otherwise this rank has only a filler row.
            totals += int(targets(batch)) * np.array([mean_loss(model, batch).item(), 1])
    loss, tokens = np.sum(fl.all_gather(totals.tolist()), 0)
    return loss / tokens


def train(args):
    data, held_out = corpora(args)
    loader = fl.Loader(
        data,
        batch_size=args.micro_batch_size,
        global_batch_size=args.batch_size,
        shuffle=True,
        seed=0,
        repeat=True,
        count=targets,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
    wrapped = DistributedDataParallel(model.to(loader.device, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)

    stateful = {"model": model, "optimizer": optimizer, "loader": loader}
    if (checkpoint := args.folder / "last.pt").exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            stateful[name].load_state_dict(state)

    is_first, total = dist.get_rank() == 0, 0.0
    for batch in loader:
        if (now := loader.current).step >= args.stop_at:
            break
        with nullcontext() if now.sync else wrapped.no_sync():
            # The weight turns this micro-batch's mean into its part of the mean over all tokens.
            loss = mean_loss(wrapped, batch) * now.weight
            loss.backward()
        total += loss.item()
        if not now.sync:
            continue
        optimizer.step()
        optimizer.zero_grad()
        mean, total = np.mean(fl.all_gather(total)), 0.0
        if is_first:
            print(f"step {now.step} loss {mean:.6f}")
        if is_first and (now.step % 100 == 99 or now.step + 1 == args.stop_at):
            args.folder.mkdir(parents=True, exist_ok=True)
            unfinished = checkpoint.with_suffix(".unfinished")
            torch.save({name: part.state_dict() for name, part in stateful.items()}, unfinished)
            unfinished.replace(checkpoint)

    loss = evaluate(model.eval(), fl.Loader(held_out, args.micro_batch_size))
    if is_first:
        print(f"held-out loss {loss:.6f}")


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
parser.add_argument("--web", required=True, help="a file, a folder, a pattern or a URL")
parser.add_argument("--code", required=True, help="likewise")
parser.add_argument("--model", required=True, help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--length", type=int, default=1024, help="tokens in a row")
parser.add_argument("--batch-size", type=int, default=64, help="rows in a step, over all ranks")
parser.add_argument("--micro-batch-size", type=int, default=4)
parser.add_argument("--lr", type=float, default=6e-4)
parser.add_argument("--held-out", type=float, default=0.01, help="a share of the web documents")
parser.add_argument("--stop-at", type=int, default=1000, help="stop after this many steps in all")

if __name__ == "__main__":
    arguments = parser.parse_args()
    # NCCL needs a GPU for each rank. With fewer, all train on the CPU.
    if gpus := torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(fl.topology().device)
    dist.init_process_group("nccl" if gpus else "gloo")
    train(arguments)
    dist.destroy_process_group()
