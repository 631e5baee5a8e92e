"""A script for torchrun: ordinary loops, right and wrong, whose outcomes rank 0 saves as JSON."""

import json
import os
import random
import sys
import time
from contextlib import redirect_stderr
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # Left to DDP, this import keeps gloo alive, which can abort the exit.
import webdataset
from datasets.distributed import split_dataset_by_node
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, random_split

import feedline as fl

ROWS = range(60)
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
RIGHT, WRONG = {}, {}


def right(case):
    """Register a case whose ranks get each of `ROWS` once between them."""
    RIGHT[case.__name__] = case
    return case


def wrong(remedy, raising=None):
    """Register a case in which the `raising` ranks, or else all, get an error with the `remedy`."""
    return lambda case: WRONG.setdefault(case.__name__, (case, remedy, raising))


def ids(batches):
    columns = (batch["id"] if isinstance(batch, dict) else batch for batch in batches)
    return [int(value) for column in columns for value in column]


def waiting(seconds):
    return patch.dict(os.environ, FEEDLINE_RANK_WAIT_SECONDS=str(seconds))


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def hub_stream():
    return datasets.Dataset.from_dict({"id": list(ROWS)}).to_iterable_dataset(6)


@right
def validation_on_rank_0_with_a_world_size_of_1():
    return ids(fl.Loader(ROWS, 5, world_size=1)) if RANK == 0 else []


@right
def a_group_of_some_ranks():
    group = dist.new_group([0, SIZE - 1])
    return ids(fl.Loader(ROWS, 5, True, seed=1, group=group)) if RANK in (0, SIZE - 1) else []


@right
def all_ranks_played_by_one():
    if RANK:
        return []
    return [row for r in range(SIZE) for row in ids(fl.Loader(ROWS, 5, rank=r, world_size=SIZE))]


@right
def split_dataset_by_node_is_not_split_again():
    stream = split_dataset_by_node(hub_stream().shuffle(seed=1, buffer_size=9), RANK, SIZE)
    return ids(fl.Loader(stream.map(lambda row: row), 5))


@right
def split_by_node_is_not_split_again():
    shards = "shard-{0..5}.tar"
    stream = webdataset.WebDataset(shards, nodesplitter=webdataset.split_by_node, shardshuffle=0)
    return ids(fl.Loader(stream.map(lambda row: int(row["__key__"])), 5))


@right
def a_stream_split_by_hand_and_said_to_be():
    return ids(fl.Loader(Stream(lambda: ROWS[RANK::SIZE]), 5, sharded=True))


@right
def a_stream_that_shuffles_and_augments_with_the_global_generators():
    def rows():
        return ({"x": torch.randn(3), "id": float(row)} for row in random.sample(ROWS, len(ROWS)))

    return ids(fl.Loader(Stream(rows), 5))


@right
def a_stream_that_augments_with_its_own_generator_and_has_other_paths():
    own = np.random.default_rng()
    rows = [{"x": own.random(3), "id": row, "path": f"/disk{RANK}/{row}.png"} for row in ROWS]
    return ids(fl.Loader(Stream(lambda: rows), 5))


class Drawing:
    """Each row is a draw from a generator of the dataset's own, which has no seed."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, row):
        return self.generator.integers(2**62)


def places_in_one_process(dataset, **options):
    """Return where this rank's draws are among those of a single process."""
    alone = ids(fl.Loader(Drawing(), 4, True, seed=8, world_size=1))
    return [alone.index(draw) for draw in ids(fl.Loader(dataset, 5, True, seed=8, **options))]


@right
def own_generators_draw_as_in_one_process():
    return places_in_one_process(Drawing(), num_workers=2, multiprocessing_context="fork")


@right
def own_generators_behind_a_store_that_the_ranks_share():
    with fl.cached(Drawing(), folder="store") as data:
        places = places_in_one_process(data)
        dist.barrier()
        assert ids(fl.Loader(data, 6, True, seed=8, world_size=1))
        assert data.stats()["misses"] == len(ROWS)
    return places


@right
def the_same_data_under_another_path():
    return ids(fl.Loader([{"id": row, "path": f"/disk{RANK}/{row}.png"} for row in ROWS], 5, True))


@right
def a_peek_on_rank_0():
    loader = fl.Loader(ROWS, 5, sampler=RandomSampler(ROWS), seed=2)
    batches = iter(loader)
    first = next(batches)
    if RANK == 0:
        loader.peek()
    return ids([first, *batches])


@right
def a_look_on_all_ranks():
    loader = fl.Loader(ROWS, 5, True)
    next(iter(loader))
    return ids(loader)


@right
def a_look_on_rank_0_and_other_seeds_where_neither_decides_the_order():
    loader = fl.Loader(ROWS, 5, seed=RANK)
    if RANK == 0:
        next(iter(loader))
    return ids(loader)


@right
def a_look_on_rank_0_before_set_epoch():
    loader = fl.Loader(ROWS, 5, True, seed=3)
    if RANK == 0:
        next(iter(loader))
    loader.set_epoch(0)
    return ids(loader)


@right
def loaders_in_another_order_on_each_rank():
    loaders = [fl.Loader(ROWS[start::3], 4, True, seed=start) for start in range(3)]
    return [row for loader in loaders[RANK:] + loaders[:RANK] for row in ids(loader)]


@right
def all_ranks_break_and_resume():
    loader = fl.Loader(ROWS, 2, True, repeat=True)
    first = ids(islice(loader, 4))
    resumed = fl.Loader(ROWS, 2, True, repeat=True)
    resumed.load_state_dict(fl.all_gather(loader.state_dict())[0])
    return first + ids(islice(resumed, len(ROWS) // (2 * SIZE) - 4))


@right
def own_rows_in_unequally_many_passes():
    loader = fl.Loader(ROWS[RANK::SIZE], 5, True, sharded=True)
    return [ids(loader) for _ in range(RANK + 1)][-1]


@right
def the_epoch_that_a_sampler_was_told():
    sampler = DistributedSampler(ROWS)
    loader = fl.Loader(ROWS, 5, sampler=sampler)
    sampler.set_epoch(5)
    expected, rows = list(sampler), ids(loader)
    return rows if rows == expected else []


@right
def an_assigned_generator_decides_the_order():
    def order(seed):
        loader = fl.Loader(ROWS, 5, True)
        loader.generator = torch.Generator().manual_seed(seed)
        return ids(loader)

    first, again, other = order(1), order(1), order(2)
    return first if first == again != other else []


@right
def padded_labels_are_no_targets():
    table = fl.Table({"labels": [[row] + [-100] * (row % 4) for row in ROWS]})
    labels = [batch["labels"] for batch in fl.Loader(table, 5, True)]
    return ids(batch[batch != -100] for batch in labels)


class Tagged(torch.Tensor):
    pass


class Labelled:
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return torch.tensor(self.labels[row]).as_subclass(Tagged)


@right
def corrected_labels_in_a_lasting_store_of_tensor_subclasses():
    for labels in ([-1] * 5 + list(ROWS[5:]), list(ROWS)):
        with fl.cached(Labelled(labels), static=True, folder="labels") as data:
            rows = ids(fl.Loader(data, 5, True, seed=9))
        dist.barrier()
    return rows


@right
def lightning_resumes_an_endless_loader_with_the_next_batch():
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, _):
            rows.extend(batch.tolist())
            return self.layer(batch[:, None].float()).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    rows, off = [], {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    for steps, checkpoint in ((2, None), (6, "saved/step=2.ckpt")):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            "saved", "{step}", every_n_train_steps=2, save_top_k=-1
        )
        trainer = lightning.Trainer(
            accelerator="cpu", devices=SIZE, max_steps=steps, callbacks=[saving], **off
        )
        loader = fl.Loader(ROWS, global_batch_size=10, shuffle=True, repeat=True)
        trainer.fit(Net(), loader, ckpt_path=checkpoint)
    return rows


@right
def a_rank_that_is_later_than_the_limit():
    with waiting(2):
        loader = fl.Loader(ROWS, 5, True, seed=4)
        ids(loader)
        time.sleep(2.5 if RANK == 0 else 0)
        return ids(loader)


@wrong("waits in a collective call.*world_size=1", raising=[0])
def validation_on_rank_0():
    loader = fl.Loader(ROWS, 5)
    return ids(loader) if RANK == 0 else []


@wrong("waits in a collective call.*world_size=1", raising=[0])
def validation_on_rank_0_while_the_others_train_on():
    model, loader = DistributedDataParallel(torch.nn.Linear(1, 1)), fl.Loader(ROWS, 6)
    try:
        return ids(loader) if RANK == 0 else []
    finally:
        model(torch.ones(1)).backward()


@wrong("world_size=1", raising=[0])
def a_few_batches_on_rank_0():
    validation, training = fl.Loader(ROWS, 3), fl.Loader(ROWS, 5, True, seed=5)
    if RANK == 0:
        ids(islice(validation, 3))
    return ids(training)


@wrong("not begun it within 0.3 s.*world_size=1", raising=[0])
def an_endless_loader_on_rank_0():
    loader = fl.Loader(ROWS, 5, repeat=True)
    with waiting(0.3):
        for _ in loader if RANK == 0 else ():
            time.sleep(0.01)


@wrong("the first rows.*sharded=True.*same seed")
def a_stream_split_by_hand():
    return ids(fl.Loader(Stream(lambda: ROWS[RANK::SIZE]), 5, seed=0))


@wrong("the first rows.*sharded=True.*same seed")
def a_stream_split_by_hand_with_workers_and_labels_in_a_cycle():
    rows = [{"id": float(row), "label": row % 2} for row in ROWS[20 * RANK :]]
    return ids(fl.Loader(Stream(lambda: rows), 5, num_workers=1, multiprocessing_context="fork"))


@wrong("the first rows.*sharded=True")
def a_sampler_split_by_hand():
    return ids(fl.Loader(ROWS, 5, sampler=Stream(lambda: ROWS[RANK::SIZE]), seed=0))


@wrong("the first rows.*sharded=True.*same seed")
def a_stream_shuffled_without_a_seed():
    return ids(fl.Loader(hub_stream().shuffle(buffer_size=30), 5))


@wrong(r"shuffle\(seed=")
def a_split_stream_shuffled_without_a_seed():
    return ids(fl.Loader(split_dataset_by_node(hub_stream().shuffle(), RANK, SIZE), 5))


@wrong("the epoch, which is 1 on one and 0 on the other.*peek")
def a_look_on_rank_0():
    loader = fl.Loader(ROWS, 5, True, seed=6)
    if RANK == 0:
        next(iter(loader))
    return ids(loader)


@wrong("left after one batch.*peek")
def a_look_on_rank_0_with_a_distributed_sampler():
    loader = fl.Loader(ROWS, 5, sampler=DistributedSampler(ROWS))
    if RANK == 0:
        next(iter(loader))
    while True:  # Only the rank that looked waits for the others.
        ids(loader)
        time.sleep(0.1)


@wrong("the place in the epoch.*peek")
def a_look_on_rank_0_of_an_endless_loader():
    loader = fl.Loader(ROWS, 5, True, seed=7, repeat=True)
    if RANK == 0:
        next(iter(loader))
    for _ in loader:
        time.sleep(0.01)


@wrong("the number of rows.*sharded=True")
def other_lengths():
    return ids(fl.Loader(range(60 + RANK), 5, seed=0))


@wrong("the content.*sharded=True")
def other_values():
    return ids(fl.Loader(fl.Table({"id": np.arange(60) + RANK}), 5, seed=0))


@wrong("the content.*seed for any random split")
def other_random_splits():
    train, _ = random_split(ROWS, [50, 10], torch.Generator().manual_seed(RANK))
    return ids(fl.Loader(train, 5, seed=0))


@wrong("the content.*sharded=True")
def a_dataset_that_takes_its_share_by_hand():
    class Share:
        def __init__(self):
            self.rows = ROWS[RANK::SIZE]

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index]

    return ids(fl.Loader(Share(), 5, seed=0))


@wrong("the loader's seed.*same seed=")
def other_seeds():
    return ids(fl.Loader(ROWS, 5, True, seed=RANK))


@wrong("the global batch size.*same batch size")
def other_batch_sizes():
    return ids(fl.Loader(ROWS, 5 + RANK, seed=0))


def outcome(case):
    try:
        return case()
    except fl.FeedlineError as error:
        return str(error)


def keys_after_many_passes():
    loader, counts = fl.Loader(ROWS, 10, True), []
    for passes in (1, 20):
        for _ in range(passes):
            ids(loader)
        dist.barrier()
        counts.append(dist.group.WORLD.get_group_store().num_keys())
        dist.barrier()
    return counts


def printed_while_blocked():
    """Rank 0 waits in a barrier, to which the others come only once it has printed an error."""
    loader, printed = fl.Loader(ROWS, 5, True, seed=RANK), Path("printed.txt")
    if RANK == 0:
        with printed.open("w") as file, redirect_stderr(file):
            batches = iter(loader)
            ids(islice(batches, 2))
            Path("begun").touch()
            dist.barrier()
        outcome(lambda: ids(batches))
        return printed.read_text()
    while not Path("begun").exists():
        time.sleep(0.05)
    outcome(lambda: ids(loader))
    while not printed.read_text():
        time.sleep(0.05)
    dist.barrier()
    return None


def main():
    dist.init_process_group("gloo")
    # The wrong ones go first, to show that a handled error leaves the check in order.
    cases = {name: case for name, (case, *_) in WRONG.items()} | RIGHT
    cases |= {"printed": printed_while_blocked, "keys": keys_after_many_passes}
    found = {name: fl.all_gather(outcome(case)) for name, case in cases.items()}
    loader = fl.Loader(ROWS, 5)
    if RANK == 0:
        found["after the others ended"] = outcome(lambda: ids(loader))
        Path(sys.argv[1]).write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
