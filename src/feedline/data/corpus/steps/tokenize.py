"""The step that turns text, or the messages of a chat, into token ids."""

import os
import re
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.common.identity import digest_of
from feedline.data.corpus.packing import IGNORED, LABELS
from feedline.data.corpus.steps import tokenizer_files
from feedline.data.corpus.steps.base import ORIGIN, BlockContext, BlockStep
from feedline.data.corpus.steps.chat import ChatTemplate
from feedline.data.corpus.steps.purity import is_transient
from feedline.data.table.columns import offsets_of
from feedline.errors import ArgumentError, DataError, suggest

INPUT_IDS = "input_ids"
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Tokenize(BlockStep):
    """Replaces `column` by `input_ids`, and for chats also by `labels`.

    The tokenizer is loaded, or copied from the user's object, when the step is first asked.
    """

    def __init__(self, tokenizer: Any, column: str = "text") -> None:
        if not isinstance(column, str):
            raise ArgumentError(f"column must be the name of a column, not {column!r:.80}.")
        if not all(map(find_spec, ("tokenizers", "huggingface_hub"))):
            raise DataError("tokenize needs an extra: pip install 'feedline[text]'.")
        if isinstance(tokenizer, str | os.PathLike):
            path = Path(tokenizer).expanduser().absolute()  # A worker may run in another directory.
            tokenizer = tokenizer if isinstance(tokenizer, str) and not path.exists() else path
        elif not hasattr(getattr(tokenizer, "backend_tokenizer", tokenizer), "to_str"):
            raise ArgumentError(
                "tokenize takes a name on the Hugging Face hub, a folder, a tokenizer.json, a "
                "tokenizers.Tokenizer or a fast tokenizer of transformers, not a "
                f"{type(tokenizer).__name__}. Call any other in a function that you pass to map."
            )
        self._source, self.column = tokenizer, column

    @cached_property
    def _files(self) -> tokenizer_files.TokenizerFiles:
        files = tokenizer_files.load(self._source)
        model = files.encoder.tokenizer.model
        if getattr(model, "dropout", None) or getattr(model, "alpha", None):
            raise ArgumentError(
                "The tokenizer samples its tokens at random, so they cannot be cached. Turn its "
                "dropout off, or call it in map(..., cache=False)."
            )
        self._source = None
        return files

    @cached_property
    def _digest(self) -> str:
        return digest_of([self.column, version("tokenizers"), *vars(self._files).values()])

    def identity(self) -> str:
        return self._digest

    def describe(self) -> str:
        return f"tokenize({self.column!r}, vocabulary={self._files.encoder.vocabulary})"

    def apply(self, rows: pa.Table, block: BlockContext) -> pa.Table:
        names = [name for name in rows.column_names if name != ORIGIN]
        if self.column not in names:
            raise ArgumentError(
                f"There is no column {self.column!r} to tokenize in "
                f"{block.where(rows[ORIGIN][0].as_py())}. {suggest(self.column, names)}"
            )

        def refuse(row: int, problem: str) -> DataError:
            place = block.where(rows[ORIGIN][row].as_py())
            return DataError(f"Cannot tokenize {self.column!r} in {place}: {problem}.")

        values = rows[self.column].to_pylist()
        if None in values:
            raise refuse(values.index(None), "it is null. Filter such rows out first")
        if isinstance(values[0], list):
            tools = rows["tools"].to_pylist() if "tools" in names else [None] * len(rows)
            new = self._chats(values, tools, refuse)
        else:
            new = self._texts(values, refuse)
        kept = {name: rows[name] for name in names if name != self.column}
        return pa.table({**kept, **new, ORIGIN: rows[ORIGIN]})

    def _texts(self, texts: list[Any], refuse: Callable[[int, str], DataError]) -> dict[str, Any]:
        tokenizer, before, after, _ = self._files.encoder
        if (end := self._files.end_of_text()) is None:
            raise ArgumentError(
                "The tokenizer has no end-of-text token. Name one, as in transformers."
                "PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=...)."
            )
        for row, text in enumerate(texts):
            if not isinstance(text, str | bytes):
                raise refuse(row, f"it holds {text!r:.80}, which is neither text nor messages")
            try:
                texts[row] = text if isinstance(text, str) else text.decode()
            except UnicodeDecodeError as error:
                raise refuse(row, f"it is not UTF-8 ({error})") from error
        ids, offsets = array("i"), [0]
        for encoding in _encoded(tokenizer.encode_batch_fast, texts):
            own = encoding.ids
            own += after
            while own and own[-1] == end:
                own.pop()
            ids.fromlist(before)
            ids.fromlist(own)
            ids.append(end)
            offsets.append(len(ids))
        return {INPUT_IDS: _lists(np.frombuffer(ids, np.int32), offsets)}

    def _chats(
        self, chats: list[Any], tools: list[Any], refuse: Callable[[int, str], DataError]
    ) -> dict[str, Any]:
        template, texts, turns = ChatTemplate(self._files), [], []
        for row, messages in enumerate(chats):
            if not messages:
                raise refuse(row, "it has no messages. Filter such rows out first")
            try:
                text, spans = template.render(messages, tools[row])
            except Exception as error:  # A template may raise anything.
                if is_transient(error):
                    raise
                raise refuse(row, str(error).rstrip(".")) from error
            texts.append(text)
            turns.append(spans)
        encodings = _encoded(self._files.encoder.tokenizer.encode_batch, texts)
        ids, labels = [np.array(encoding.ids, np.int32) for encoding in encodings], []
        for own, encoding, spans in zip(ids, encodings, turns, strict=True):
            starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
            is_learned = np.zeros(len(own), bool)
            for start, stop in spans:
                is_learned |= (stops > start) & (starts < stop)
            labels.append(np.where(is_learned, own, np.int32(IGNORED)))
        offsets = offsets_of(list(map(len, ids)))
        return {
            INPUT_IDS: _lists(np.concatenate(ids), offsets),
            LABELS: _lists(np.concatenate(labels), offsets),
        }


def _encoded(encode: Callable[..., Any], texts: list[str]) -> Any:
    """Scraped JSON may hold half of a surrogate pair, which is no character. It becomes U+FFFD."""
    with suppress(TypeError, UnicodeError):
        return encode(texts, add_special_tokens=False)
    return encode([_SURROGATE.sub("\ufffd", text) for text in texts], add_special_tokens=False)


def _lists(values: Any, offsets: Any) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
