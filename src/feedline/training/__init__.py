"""One trial: model, loss, metrics, checkpoint and diagnosis.

A sweep's driver imports `config`, `findings`, `metrics` and `scores`, so those import no torch.
"""
