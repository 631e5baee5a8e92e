"""A runner that tells what its workers' environment is, on GPUs that are make-believe."""

import os

import torch

selected = []
torch.cuda.set_device = lambda index: selected.append((os.environ["CUDA_VISIBLE_DEVICES"], index))
torch.cuda.synchronize = lambda device: None


class EnvironmentRunner:
    def __init__(self, context):
        own = {"device": str(context.dist.device), "selected": selected, **os.environ}
        self.ranks = [own] * context.dist.world_size
        if context.dist.world_size > 1:
            torch.distributed.all_gather_object(self.ranks, own)

    def describe(self):
        return self.ranks
