"""`fl.cached`: rows that are computed once for all the processes of a machine."""
