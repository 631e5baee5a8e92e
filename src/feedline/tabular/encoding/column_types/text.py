"""The type `text` holds the ids that a pretrained tokenizer gives, or a model's embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.data.table.columns import Ragged, offsets_of
from feedline.errors import ExperimentError
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.column_types.base import Encoded, InputLayout
from feedline.tabular.encoding.column_types.embeddable import BATCH_ROWS, Embeddable
from feedline.tabular.encoding.pretrained import Pretrained
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn, absent, text_of

_DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class TextColumn(Embeddable):
    chunk_rows = 1024
    pretrained: Pretrained
    length: int
    vocab_size: int

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        pretrained = cls.locate(spec, code)
        assert pretrained
        tokenizer, key = pretrained.tokenizer(), f"data.inputs.{column.name}.length"
        least, most = tokenizer.num_special_tokens_to_add() + 1, tokenizer.model_max_length
        trained = pretrained.settings("sentence_bert_config.json").get("max_seq_length")
        length = spec.length or min(trained or _DEFAULT_LENGTH, most)
        if length < least:
            raise ExperimentError.at(
                key, f"{length} tokens leave no room for the text. Give at least {least}."
            )
        if spec.embed and length > most:
            raise ExperimentError.at(
                key, f"{pretrained.name} takes up to {most:,} tokens, not {length:,}. Give fewer."
            )
        encoder = cls(pretrained, None, length, len(tokenizer))
        return encoder.fit_vector(column, spec, training, code)

    @property
    def layout(self) -> InputLayout:
        if self.vector:
            return self.vector.layout
        shape = (self.length,)
        return InputLayout("vector", shape, integer=True, ragged=True, vocab_size=self.vocab_size)

    def transform(self, piece: pl.Series) -> Encoded:
        """A missing text is the empty one, whose special tokens keep a model's means finite."""
        ids, cut = self._tokenized(text_of(piece).fill_null("").to_list())
        return Encoded(ids, absent(piece), cut)

    def describe_unknown(self) -> str:
        return f"text(s) of more than {self.length:,} tokens, which are cut to that length"

    def embedder(self, column: StagedColumn) -> tuple[Callable[[pl.Series], np.ndarray], int]:
        import torch

        whole = self.pretrained.model()
        model = whole.get_encoder() if whole.config.is_encoder_decoder else whole
        model = getattr(model, "text_model", model)
        pooling = self.pretrained.settings("1_Pooling/config.json")
        modules = self.pretrained.settings("modules.json")
        normalize = any(module["type"].endswith("Normalize") for module in modules)

        def features(ids: Ragged, rows: np.ndarray) -> np.ndarray:
            padded, lengths = map(torch.from_numpy, ids.padded(rows, dtype=np.int64))
            mask = torch.arange(padded.shape[1]) < lengths[:, None]
            with self.pretrained.running(), torch.inference_mode():
                states = model(input_ids=padded, attention_mask=mask.long())["last_hidden_state"]
                pooled = _pooled(states, mask, pooling)
                if normalize:
                    pooled = torch.nn.functional.normalize(pooled)
                return np.asarray(pooled.numpy())

        def embed(cells: pl.Series) -> np.ndarray:
            ids, _ = self._tokenized(cells.drop_nulls().to_list())
            order = ids.lengths().argsort(kind="stable")  # Rows of like length need little padding.
            batches = np.split(order, range(BATCH_ROWS, len(order), BATCH_ROWS))
            return np.concatenate([features(ids, rows) for rows in batches])[order.argsort()]

        return embed, embed(pl.Series(["text"])).shape[1]

    def _tokenized(self, texts: list[str]) -> tuple[Ragged, int]:
        """Return the ids, and the number of texts that were cut."""
        tokenizer = self.pretrained.tokenizer()

        def ids_of(texts: Any, length: int) -> Any:
            with self.pretrained.running():
                return tokenizer(texts, truncation=True, max_length=length)["input_ids"]

        rows = ids_of(texts, self.length + 1)
        if long := [row for row, ids in enumerate(rows) if len(ids) > self.length]:
            for row, ids in zip(long, ids_of([texts[r] for r in long], self.length), strict=True):
                rows[row] = ids
        values = np.fromiter(chain.from_iterable(rows), np.int32)
        return Ragged(values, offsets_of(list(map(len, rows)))), len(long)


def _pooled(states: Any, mask: Any, pooling: dict[str, Any]) -> Any:
    """Pool the tokens as a model of sentence-transformers asks, and otherwise by their mean."""
    if pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls":
        return states[:, 0]
    if pooling.get("pooling_mode_lasttoken") or pooling.get("pooling_mode") == "lasttoken":
        return states[range(len(states)), mask.sum(1) - 1]
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
