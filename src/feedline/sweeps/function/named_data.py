"""The files that a dataset names, if the trial builds it itself and so the driver never sees it.

Compiled code, such as h5py or OpenCV, may read them. The worker looks at each dataset that the
trial gives to a loader.
"""

import functools
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feedline.common.audit import listening
from feedline.common.identity import texts_of_data
from feedline.common.named_files import MANY_FILES, OF_OUTPUTS, suffix_of
from feedline.common.reads import named
from feedline.data.loader.loader import LOADS_DATASET

# A dataset that holds the script's settings names its outputs too. Python reads such files anyway.
_OF_TEXT = OF_OUTPUTS | {".csv", ".html", ".jsonl", ".md", ".py", ".tsv", ".txt", ".yml"}
_MOST_DATASETS_OF_A_CALL, _SECONDS_OF_A_QUICK_LOOK = 32, 0.02


class NamedData:
    """One worker's. Of the large datasets of one class and length, it looks only at the first."""

    def __init__(self) -> None:
        _announce_torchs_loaders()
        self._large: set[tuple[str, int | None]] = set()

    @contextmanager
    def noted(self, function: Any) -> Iterator[None]:
        met: set[tuple[int, type]] = set()

        def on_load(event: str, arguments: tuple[Any, ...]) -> None:
            [dataset] = arguments
            if (key := (id(dataset), type(dataset))) in met or len(met) == _MOST_DATASETS_OF_A_CALL:
                return
            met.add(key)
            with suppress(Exception):  # It may hold anything.
                self._look_at(dataset, function)

        with listening([LOADS_DATASET], on_load):
            yield

    def _look_at(self, dataset: Any, function: Any) -> None:
        kind = type(dataset)
        # A stream may read all of its data to count the rows.
        is_counted = hasattr(kind, "__len__") and not isinstance(dataset, IterableDataset)
        key = kind.__qualname__, len(dataset) if is_counted else None
        if key in self._large or kind.__module__.startswith("feedline.data.loader."):
            return
        began = time.thread_time()
        texts = texts_of_data(dataset)
        if len(texts) > MANY_FILES:  # The driver has found those that came with the function.
            known = set(texts_of_data(function))
            texts = [text for text in texts if text not in known]
        named([text for text in texts if suffix_of(text) not in _OF_TEXT])
        if time.thread_time() - began > _SECONDS_OF_A_QUICK_LOOK:
            self._large.add(key)


@functools.cache
def _announce_torchs_loaders() -> None:
    original = DataLoader.__iter__

    @functools.wraps(original)
    def announcing(self: DataLoader[Any]) -> Any:
        sys.audit(LOADS_DATASET, self.dataset)
        return original(self)

    DataLoader.__iter__ = announcing  # type: ignore[method-assign]
