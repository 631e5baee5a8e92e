"""The workload that takes a table to a tuned model."""
