"""The image sweep that every peer runs: a grid over a small CNN's learning rate and batch size."""

import argparse
import itertools
import math
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

SIZE, CLASSES, BATCH_SIZES = 64, 10, (32, 64)


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for name in ("rows", "trials", "epochs", "width"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--cache", choices=["none", "epoch", "both"], default="epoch")
    parser.add_argument("--notes", help="a file for what the run measures itself")
    return parser.parse_args()


def grid(options):
    rates = np.geomspace(1e-4, 1e-1, options.trials // len(BATCH_SIZES)).tolist()
    return {"lr": rates, "batch_size": list(BATCH_SIZES)}


def points(options):
    space = grid(options)
    return [dict(zip(space, point, strict=True)) for point in itertools.product(*space.values())]


class Decode:
    def __init__(self, options):
        self.paths = [f"{options.folder}/{row}.jpg" for row in range(options.rows)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        image = Image.open(self.paths[row])
        image.load()
        return image, row % CLASSES


class Augment:
    """A random resized crop and a flip, as uint8. Each call adds a byte to the file `tally`."""

    def __init__(self, images, tally=None):
        self.images, self.tally = images, tally

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        if self.tally:
            with Path(self.tally).open("ab", buffering=0) as file:
                file.write(b".")
        image, label = self.images[row]
        image = image.crop(random_box(*image.size)).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image)), label


def random_box(width, height):
    while True:
        area, ratio = random.uniform(0.08, 1) * width * height, (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down


def learner(lr, width):
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv2d(3, width, 5, stride=4, padding=2),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * width, CLASSES),
    )
    return model, torch.optim.Adam(model.parameters(), lr)


def epoch(model, optimizer, batches):
    """Train on the batches, and return their mean loss."""
    losses = []
    for images, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(losses) / len(losses)


def epochs_with_dataloader(options, lr, batch_size):
    """Yield each epoch's loss. The trials fill the cores, so workers would only add copying."""
    model, optimizer = learner(lr, options.width)
    loader = torch.utils.data.DataLoader(Augment(Decode(options)), batch_size, shuffle=True)
    for _ in range(options.epochs):
        yield epoch(model, optimizer, loader)
