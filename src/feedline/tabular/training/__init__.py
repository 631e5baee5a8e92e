"""One trial: its model, loss and metrics, and the probe that comes before it.

A sweep's driver imports `config`, `findings`, `metrics` and `scores`, so those import no torch.
"""
