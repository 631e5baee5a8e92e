"""This module reads text in the graph, by the rules that `encoding/cells` has for a file."""

import json
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from feedline.tabular.encoding.cells.categories import ABSENT, UNKNOWN, Vocabulary
from feedline.tabular.encoding.cells.spelling import TRUTH
from feedline.tabular.encoding.cells.tags import LIST, NO_TAG, tag_pattern
from feedline.tabular.export.graph import Value, concat, op, tensor, where

_VISIBLE = r"[^\s\v\x{85}\p{Z}]"
# Within these limits, float64 tells whole numbers apart, and no cast overflows.
_NUMBER = r"[+-]?0*[0-9]{1,15}([.,][0-9]{1,99})?([eE][+-]?0?[0-9]{1,2})?"


def matches(cells: Value, pattern: str) -> Value:
    """Mark the cells that match as a whole."""
    return op("RegexFullMatch", cells, pattern=pattern)


def find_all(cells: Value, pattern: str, least: int = 1) -> Value:
    """Return a matrix of each cell's matches, with at least `least` columns. The rest is ""."""
    return _tokens(cells, tokenexp=pattern, least=least)


def find(cells: Value, pattern: str) -> Value:
    """Return each cell's first match, or ""."""
    return find_all(cells, pattern).take(0)


def letters(cells: Value) -> Value:
    """Return a matrix of each cell's characters, padded with ""."""
    return _tokens(cells, separators=[""], least=1)


def _tokens(cells: Value, least: int, **how: Any) -> Value:
    # The operator's result loses a dimension if it gets no rows, so it gets one more.
    settings = {"domain": "com.microsoft", "mark": 0, "mincharnum": 1, "pad_value": ""}
    tokens = op("Tokenizer", concat([cells, [""]], axis=0), **how, **settings)
    shape = concat([op("Shape", tokens, end=1), [least]], axis=0)
    return concat([tokens, op("Expand", "", shape)]).slice(0, -1, axis=0)


def look_up(keys: Value, table: Mapping[Any, int], default: int) -> Value:
    """Return int64 for keys that are text or float64."""
    return op(
        "LabelEncoder",
        keys,
        domain="ai.onnx.ml",
        keys_tensor=tensor(list(table)),
        values_tensor=tensor(list(table.values())),
        default_tensor=tensor([default]),
    )


def cleaned(cells: Value, missing: Collection[str]) -> Value:
    """Return the cells without spaces around them, and with "" for the `missing` spellings."""
    stripped = find(cells, f"(?s){_VISIBLE}(.*{_VISIBLE})?")
    return where(look_up(stripped, dict.fromkeys(missing, 1), 0).cast("bool"), "", stripped)


def as_numbers(cells: Value, default: float) -> Value:
    """Parse plain numbers with either decimal mark. Other cells give the `default`."""
    valid = matches(cells, _NUMBER)
    cells = where(valid, cells, "0")
    parts = find_all(cells, "[^,]+", 2)
    pointed = op("StringConcat", op("StringConcat", parts.take(0), "."), parts.take(1))
    return where(valid, where(parts.take(1).equals(""), cells, pointed).cast("float64"), default)


def as_truths(cells: Value) -> Value:
    """Return 1 for yes and its like, and 0 for no. A number stays, and other cells give NaN."""
    words = {spelling: int(TRUTH[word]) for word in TRUTH for spelling in in_any_case(word)}
    truths = look_up(cells, words, -1)
    return where(truths < 0, as_numbers(cells, np.nan), truths.cast("float64"))


def class_indices(cells: Value, vocabulary: Vocabulary) -> Value:
    """Return what `Vocabulary.indices` gives for cleaned cells."""
    names = *vocabulary.classes, *vocabulary.aliases
    decomposed = (unicodedata.normalize("NFD", name) for name in names)
    truths = (spelling for word in TRUTH for spelling in in_any_case(word))
    spellings = {text: text for text in (*names, *decomposed, *truths)}
    indices = look_up(cells, _known(spellings, vocabulary) | {"": ABSENT}, UNKNOWN)

    # No class is spelled like this, so `find` matches by the number's value alone.
    numbers = [0.0, 1.0, *filter(np.isfinite, map(_number, vocabulary.classes))]
    if meanings := _known({number: f"{number:+.14e}" for number in numbers}, vocabulary):
        by_meaning = look_up(as_numbers(cells, np.inf), meanings, UNKNOWN)
        return where(indices.equals(UNKNOWN), by_meaning, indices)
    return indices


def multi_hot(cells: Value, tags: Sequence[str], separator: str) -> Value:
    """Return float32 `[rows, tags]`, as `cells.tags.multi_hot` does for cleaned cells."""
    plain = {t: i for i, tag in enumerate(tags) for t in (tag, unicodedata.normalize("NFD", tag))}
    quotings = repr, json.dumps, '"{}"'.format
    quoted = {quote(tag): place for tag, place in plain.items() for quote in quotings}
    bare = {tag: place for tag, place in plain.items() if tag not in NO_TAG}
    in_list, unknown = matches(cells, LIST), len(tags)

    def places(cells: Value, table: Mapping[str, int], in_list: bool) -> Value:
        return look_up(find_all(cells, tag_pattern(separator, in_list=in_list)), table, unknown)

    found = concat(
        [
            places(where(in_list, "", cells), plain, False),
            places(where(in_list, cells, ""), bare | quoted, True),
        ]
    )
    shape = concat([op("Shape", found, end=1), [unknown + 1]], axis=0)
    zeros, ones = (
        op("Expand", np.float32(0), shape),
        op("Expand", np.float32(1), op("Shape", found)),
    )
    return op("ScatterElements", zeros, found, ones, axis=1, reduction="max").slice(0, unknown)


def in_any_case(word: str) -> list[str]:
    """Return each way to write a word. ONNX changes case only under a locale that few servers have.

    >>> in_any_case("on")
    ['on', 'oN', 'On', 'ON']
    """
    return list(map("".join, product(*zip(word.lower(), word.upper(), strict=True))))


def _known(spellings: Mapping[Any, str], vocabulary: Vocabulary) -> dict[Any, int]:
    found = ((key, vocabulary.find(spelling)) for key, spelling in spellings.items())
    return {key: index for key, index in found if index != UNKNOWN}


def _number(spelling: str) -> float:
    try:
        return float(spelling.replace(",", "."))
    except ValueError:
        return np.nan
