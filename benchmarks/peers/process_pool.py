"""A bare pool, with no search, metrics or checkpoints: python process_pool.py DATA plain|fused"""

import multiprocessing
import os
import sys
from functools import partial

import numpy as np
import workload


def trial(data, fused, lr):
    return min(workload.epochs_by_hand(data, lr, fused))


def main(path, adam):
    rates = np.geomspace(workload.LOWEST_RATE, workload.HIGHEST_RATE, workload.TRIALS).tolist()
    work = partial(trial, workload.load(path), adam == "fused")
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        print(min(pool.map(work, rates, chunksize=1)))


if __name__ == "__main__":
    main(*sys.argv[1:])
