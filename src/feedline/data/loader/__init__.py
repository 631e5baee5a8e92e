"""Batches for each rank, on its device, from a position that can be saved."""

from feedline.data.loader.loader import Loader
from feedline.data.loader.position import Current
from feedline.data.loader.ranks import Topology, all_gather, topology
from feedline.data.loader.rng import Rng

__all__ = ["Current", "Loader", "Rng", "Topology", "all_gather", "topology"]
