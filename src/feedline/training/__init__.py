"""One trial: model, loss, metrics, checkpoint and diagnosis.

The sweep's driver imports `recipe`, `events` and `metrics` only, so those import no torch.
"""
