"""This module reads what a column's name says about its role in a split."""

import re

_REMARK, _HUMP = re.compile(r"\s*[(\[].*[)\]]$"), re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d_]+")


def words_of(name: str) -> list[str]:
    """Return a name's words in lower case. A trailing number sign counts as the word id.

    >>> words_of("anonPatientID"), words_of("subject#"), words_of("Visit date (UTC)")
    (['anon', 'patient', 'id'], ['subject', 'id'], ['visit', 'date'])
    """
    name = _REMARK.sub("", name)
    words = _WORD.findall(_HUMP.sub(" ", name).lower())
    return [*words, "id"] if name.endswith("#") else words


def vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())
