"""A runner without a model, for the tests of backends. Workers import it by name."""

import os
import time

import torch

from feedline.errors import ModelError
from feedline.sweeps.events import Checkpointed, Completed, Failed, Reported


class ToyRunner:
    """A job's payload is its trial's number and what the trial does besides counting to three."""

    def __init__(self, context):
        self.context, self.dist = context, context.dist

    def run(self, job):
        number, deed = job.payload
        emit, is_last_rank = self.context.emit, self.dist.rank == self.dist.world_size - 1
        for step in range(int(job.checkpoints.get(number, b"0")) + 1, 4):
            if step == 2 and deed == "die" and is_last_rank:
                os._exit(3)
            if step == 2 and (deed == "all raise" or (deed == "one raises" and is_last_rank)):
                raise ValueError(deed)
            while step == 2 and deed == "wait":
                if self.dist.any(self.context.stopping()):
                    emit([Checkpointed(number, b"1")])
                    return
                time.sleep(0.01)
            ranks = float(self.dist.sum(torch.tensor(1)))
            metrics = {"ranks": ranks, "process": os.getpid()}
            if number in emit([Reported(number, step, metrics, last=step == 3)]):
                return
        emit([Completed(number, [bytes(1 << 20)])])

    def failure(self, error, job):
        return Failed(job.payload[0], str(error))

    def describe(self):
        loaded = self.context.code.load("code.py:value")
        return self.context.data, loaded, self.context.code.load("<python>.py:f")()

    def threads_and_ranks(self):
        import feedline as fl

        return torch.get_num_threads(), fl.topology().world_size

    def refuse(self):
        raise ModelError("no")

    def crash(self):
        raise KeyError("no")

    def die(self):
        os._exit(3)
