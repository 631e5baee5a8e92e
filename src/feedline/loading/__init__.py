"""Batches for each rank, on its device, from a position that can be saved."""

from feedline.loading.loader import Loader
from feedline.loading.progress import Current
from feedline.loading.ranks import Topology, all_gather, topology
from feedline.loading.rng import Rng

__all__ = ["Current", "Loader", "Rng", "Topology", "all_gather", "topology"]
