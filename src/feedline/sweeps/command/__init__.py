"""The workload that runs an unchanged program, and reads its metrics from its output."""
