"""The type `image` holds the pixels of the files that a column names, or their embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.data.table.columns import Dense
from feedline.tabular.encoding.cells.paths import existing_files
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.column_types.base import Encoded, InputLayout
from feedline.tabular.encoding.column_types.embeddable import BATCH_ROWS, Embeddable
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn, absent, text_of
from feedline.tabular.encoding.staging.parsing import ParseHints

_DEFAULT_SIZE = 64
_WIDEST_RATIO = 16
"""A processor scales the shorter side up, which would make a thin strip fill the memory."""


@dataclass(frozen=True)
class ImageColumn(Embeddable):
    chunk_rows = 256
    height: int
    width: int

    @classmethod
    def reads_files(cls, spec: InputSpec, code: Code) -> bool:
        return True

    @classmethod
    def parse(
        cls, column: StagedColumn, spec: InputSpec, known: ParseHints, found: ParseHints
    ) -> None:
        """A missing file is reported before any time goes into the others."""
        for start, piece in column.placed():
            with column.blamed(start):
                existing_files(text_of(piece), column.folder)

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        size = spec.size or _DEFAULT_SIZE
        height, width = (size, size) if isinstance(size, int) else size
        encoder = cls(cls.locate(spec, code), None, height, width)
        return encoder.fit_vector(column, spec, training, code)

    @property
    def layout(self) -> InputLayout:
        if self.vector:
            return self.vector.layout
        return InputLayout("vector", (3, self.height, self.width))

    def transform(self, piece: pl.Series, folder: Path = Path()) -> Encoded:
        from feedline.tabular.encoding.images import fitted, map_images

        paths = existing_files(text_of(piece), folder)
        fit = partial(fitted, height=self.height, width=self.width)
        # From twice the size, scaling down gives nearly what it would from the whole image.
        images = map_images(fit, paths, least=2 * max(self.height, self.width))
        pixels = np.zeros((len(piece), *self.layout.shape), np.uint8)
        for row, image in zip(paths, images, strict=True):
            pixels[row] = image
        return Encoded(Dense(pixels), absent(piece))

    def transform_for(self, column: StagedColumn) -> Callable[[Any], Encoded]:
        if self.vector:
            return super().transform_for(column)
        return partial(self.transform, folder=column.folder)

    def embedder(self, column: StagedColumn) -> tuple[Callable[[pl.Series], np.ndarray], int]:
        import torch

        from feedline.tabular.encoding.images import blank, map_images, squarer

        assert self.pretrained
        running = self.pretrained.running
        processor, whole = self.pretrained.image_processor(), self.pretrained.model()
        model = getattr(whole, "vision_model", whole)

        def processed(image: Any) -> torch.Tensor:
            with running():
                inputs = processor(squarer(image, _WIDEST_RATIO), return_tensors="pt")
                return torch.as_tensor(inputs["pixel_values"])

        def features(images: list[torch.Tensor]) -> np.ndarray:
            with running(), torch.inference_mode():
                output = model(pixel_values=torch.cat(images))
                if (pooled := output.get("pooler_output")) is None:
                    states = output["last_hidden_state"]
                    # A transformer's class token, or else the mean of a map of features.
                    pooled = states[:, 0] if states.ndim == 3 else states.mean((2, 3))
                return np.asarray(pooled.flatten(1).numpy())

        def embed(cells: pl.Series) -> np.ndarray:
            paths = list(existing_files(cells, column.folder).items())
            batches = (dict(paths[at : at + BATCH_ROWS]) for at in range(0, len(paths), BATCH_ROWS))
            return np.concatenate([features(map_images(processed, batch)) for batch in batches])

        return embed, features([processed(blank())]).shape[1]
