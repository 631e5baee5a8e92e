"""Which rows train, validate and test: a plan that follows the table, and a draw by that plan."""

from feedline.tabular.encoding.splits.drawing import SPLITS, Folds, Split, split_rows

__all__ = ["SPLITS", "Folds", "Split", "split_rows"]
