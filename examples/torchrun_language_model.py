"""Train a tiny causal language model on two mixed, packed corpora, and resume on other ranks.

    torchrun --nproc-per-node 2 examples/torchrun_language_model.py run --stop-at 7
    torchrun --nproc-per-node 3 examples/torchrun_language_model.py run

However the run is cut up, it ends at the same weights, within rounding error. The corpora are made
up, and written to the run's folder. A real one would be a URL such as "s3://bucket/web/*.parquet".
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.distributed.nn  # Left to DDP, this import keeps gloo alive, which can abort the exit.
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import feedline as fl

VOCABULARY, LENGTH, WIDTH, STEPS = 32, 24, 32, 30
END, IGNORED = 0, -100


def write_corpora(folder: Path) -> None:
    """Web documents count upwards, and lie in uneven shards. Code counts downwards."""
    random = np.random.default_rng(0)

    def documents(count: int, direction: int) -> list[np.ndarray]:
        spans = random.integers(2, 40, (count, 2))
        return [(first + direction * np.arange(n)) % (VOCABULARY - 1) + 1 for first, n in spans]

    (folder / "web").mkdir(parents=True, exist_ok=True)
    for number, count in enumerate([500, 20, 150]):
        table = pa.table({"tokens": documents(count, 1)})
        pq.write_table(table, folder / "web" / f"{number}.parquet", row_group_size=25)
    fl.Table({"tokens": documents(80, -1)}).save(folder / "code.table")


def with_labels(batch, rng):
    """A token's label is the next token, unless that begins another document."""
    continues = batch["tokens_positions"].roll(-1, 1) > 0
    return batch | {"labels": batch["tokens"].roll(-1, 1).where(continues, IGNORED)}


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 1, 64, 0.0, batch_first=True, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions):
        # A token attends to itself and to the earlier tokens of its own document.
        places = torch.arange(LENGTH, device=tokens.device)
        distances = places[:, None] - places
        hidden = (distances < 0) | (distances > positions[:, :, None])
        return self.head(self.block(self.tokens(tokens) + self.positions(positions), hidden))


def train(folder: Path, stop_at: int) -> None:
    first, checkpoint = dist.get_rank() == 0, folder / "last.pt"
    if first and not checkpoint.exists():
        write_corpora(folder)
    dist.barrier()

    corpora = {"web": fl.Shards(folder / "web"), "code": fl.Table.open(folder / "code.table")}
    packs = {name: fl.Pack(data, "tokens", LENGTH, separator=END) for name, data in corpora.items()}
    loader = fl.Loader(
        fl.Mix(packs, weights={"web": 7, "code": 3}),
        batch_size=4,
        global_batch_size=20,
        shuffle=True,
        seed=0,
        repeat=True,
        transform=with_labels,
        count=lambda batch: (batch["labels"] != IGNORED).sum(),
    )
    torch.manual_seed(0)
    model = DistributedDataParallel(LanguageModel().to(loader.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    stateful = {"model": model.module, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            stateful[name].load_state_dict(state)

    total = 0.0
    for batch in loader:
        now = loader.current
        if now.step >= stop_at:
            return
        with nullcontext() if now.sync else model.no_sync():
            logits = model(batch["tokens"], batch["tokens_positions"])
            # The weight turns this micro-batch's mean into its part of the mean over all tokens.
            loss = cross_entropy(logits.transpose(1, 2), batch["labels"]) * now.weight
            loss.backward()
        total += loss.item()
        if now.sync:
            optimizer.step()
            optimizer.zero_grad()
            mean, total = np.mean(fl.all_gather(total)), 0.0
            if first:
                print(f"step {now.step} loss {mean:.6f}")
                states = {name: part.state_dict() for name, part in stateful.items()}
                torch.save(states, folder / "unfinished.pt")
                (folder / "unfinished.pt").replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where the corpora and the checkpoint are kept")
    parser.add_argument("--stop-at", type=int, default=STEPS, help="stop after this many steps")
    arguments = parser.parse_args()
    # NCCL needs a GPU for each rank. With fewer, all train on the CPU.
    if gpus := torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(fl.topology().device)
    dist.init_process_group("nccl" if gpus else "gloo")
    train(arguments.folder, arguments.stop_at)
    dist.destroy_process_group()
