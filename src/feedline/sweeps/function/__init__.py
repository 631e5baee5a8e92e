"""The workload that sweeps the user's own training function.

The driver uses `settings`, `workload` and `results`, which import no torch. Workers use the rest.
"""
