"""Loaders without a seed. Run under a release, this prints their states and what follows them."""

import json
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, RandomSampler

import feedline as fl


class Noisy:
    def __len__(self):
        return 9

    def __getitem__(self, row):
        return row * 100 + random.randrange(100)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(9).tolist())


class Drawing:
    """A sampler that draws as it goes."""

    def __iter__(self):
        for _ in range(9):
            yield (random.randrange(3) + np.random.randint(3) + torch.randint(3, ())).item()


def sampled():
    return RandomSampler(range(9), generator=torch.Generator().manual_seed(7))


LOADERS = {
    "shuffled": lambda: fl.Loader(Noisy(), 3, shuffle=True),
    "sampler with a generator": lambda: fl.Loader(Noisy(), 3, sampler=sampled()),
    "sampler that draws": lambda: fl.Loader(Noisy(), 3, sampler=Drawing()),
    "stream": lambda: fl.Loader(Stream(), 3),
}


def following(batches, loader):
    return [batch.tolist() for batch in [*batches, *loader]]


if __name__ == "__main__":
    stored = {}
    for name, make in LOADERS.items():
        next(batches := iter(loader := make()))
        stored[name] = {"state": loader.state_dict(), "batches": following(batches, loader)}
    print(json.dumps(stored))
