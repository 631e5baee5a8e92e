"""An image sweep whose trials share their rows, as whole processes, beside the peers in `peers/`.

    python benchmarks/images.py [--rounds 1] [--only NAME ...] [--rows 4096]

JPEGs of 500x375, a random resized crop to 64 and a flip, kept as uint8, and a two-layer CNN. 16
trials of 3 epochs over the learning rate and the batch size, two at a time, with no pruning and a
cold store. `alone` is one trial with and without the cache. In `heavy`, the model takes the time.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from stopwatch import in_turn

PEERS = Path(__file__).absolute().with_name("peers")
EPOCHS = 3
SWEEPS = {
    "optuna": "Optuna on two processes",
    "ray": "Ray Tune with reused actors",
    "feedline": "fl.sweep with fl.cached",
    "feedline-static": "The same, a static cache inside",
    "tensorsocket": "TensorSocket, 16 trials at once",
}


def write_image(folder, row):
    """Coarse shapes under fine grain, which gives files of a photograph's size."""
    random = np.random.default_rng(row)
    shapes = Image.fromarray(random.integers(0, 224, (24, 32, 3), np.uint8))
    pixels = np.asarray(shapes.resize((500, 375), Image.Resampling.BILINEAR))
    grain = random.integers(0, 32, (375, 500, 1), np.uint8)
    Image.fromarray(pixels + grain).save(folder / f"{row}.jpg", quality=80)


def commands(folder, rows):
    """Each name's commands, by their labels. A command's notes are in a file of its label."""

    def command(label, peer, **changes):
        settings = {"rows": rows, "trials": 16, "epochs": EPOCHS, "width": 16} | changes
        options = [f"--{name}={value}" for name, value in settings.items()]
        return {label: [PEERS / f"image_{peer}.py", folder, f"--notes={folder / label}", *options]}

    heavy = partial(command, rows=max(rows // 16, 1), trials=4, epochs=1, width=512)
    return {
        "optuna": command("optuna", "optuna"),
        "ray": command("ray", "ray_tune"),
        "tensorsocket": command("tensorsocket", "tensorsocket"),
        "feedline": command("feedline", "feedline"),
        "feedline-static": command("feedline-static", "feedline", cache="both"),
        "alone": command("alone", "feedline", trials=1, epochs=1),
        "heavy": heavy("heavy-optuna", "optuna") | heavy("heavy-feedline", "feedline"),
    }


def show(seconds, folder, options):
    def noted(label):
        return list(map(float, (folder / label).read_text().split()))

    for name in filter(seconds.__contains__, SWEEPS):
        line = f"{SWEEPS[name]:34}{seconds[name]:7.1f} s"
        if "optuna" in seconds:
            line += f"{seconds['optuna'] / seconds[name]:7.2f} times Optuna's speed"
        if name.startswith("feedline"):
            calls = (folder / name).stat().st_size / (options.rounds * options.rows * EPOCHS)
            line += f", {calls:.3f} calls of __getitem__ for each row and epoch"
        if name == "tensorsocket":
            line += f", and delivered {statistics.mean(noted(name)) / options.rows:.1%} of the rows"
        print(line)
    if "alone" in seconds:
        bare, cached = (statistics.mean(noted("alone")[way::2]) for way in (0, 1))
        print(
            f"One trial's loop: {bare:.2f} s without a cache, and {cached:.2f} s on a cold store "
            f"({cached / bare - 1:+.1%})"
        )
    if "heavy-optuna" in seconds:
        theirs, ours = seconds["heavy-optuna"], seconds["heavy-feedline"]
        print(
            f"A wide CNN: Optuna {theirs:.1f} s, and feedline {ours:.1f} s "
            f"({theirs / ours:.2f} times its speed)"
        )


def main():
    names = [*SWEEPS, "alone", "heavy"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rows", type=int, default=4096)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as pool:
        folder = Path(name)
        list(pool.map(partial(write_image, folder), range(options.rows)))
        every = commands(folder, options.rows)
        chosen = {label: line for name in options.only for label, line in every[name].items()}
        timings = in_turn(chosen, options.rounds)
        show({label: timing.seconds for label, timing in timings.items()}, folder, options)


if __name__ == "__main__":
    main()
