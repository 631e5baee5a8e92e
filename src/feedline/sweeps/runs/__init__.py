"""What a sweep stores and shows: the run folder, its journal, its checkpoints and its results."""
