"""The sweep that every peer runs: 16 trials of 3 epochs over an MLP's learning rate."""

import numpy as np
import polars as pl
import torch
from torch import nn

TRIALS, EPOCHS, BATCH = 16, 3, 128
LOWEST_RATE, HIGHEST_RATE = 1e-4, 1e-1


def load(path):
    """Standardised training and validation rows, as two pairs of arrays. 15% are held out."""
    frame = pl.read_csv(path)
    x, y = frame.drop("label").to_numpy().astype(np.float32), frame["label"].to_numpy()
    rows = np.random.default_rng(0).permutation(len(y))
    train, validation, _ = np.split(rows, [int(0.7 * len(y)), int(0.85 * len(y))])
    x = (x - x[train].mean(0)) / x[train].std(0)
    return (x[train], y[train]), (x[validation], y[validation])


def mlp():
    return nn.Sequential(
        nn.Linear(14, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )


def epochs_by_hand(data, lr, fused=False):
    """Train on tensors that are indexed by hand, and yield each epoch's validation loss."""
    torch.set_num_threads(1)
    (x, y), (held_x, held_y) = (map(torch.tensor, part) for part in data)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=fused or None)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(y)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = nn.functional.cross_entropy(model(held_x), held_y).item()
        yield loss
