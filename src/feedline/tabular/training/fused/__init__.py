"""Training trials of one shape together, as one vectorised model.

A small model spends its time on the overhead of each operation. `torch.func.vmap` pays that once
for all members, whose weights are the rows of one matrix.
"""
