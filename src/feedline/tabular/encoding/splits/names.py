"""This module reads what a column's name says about its role in a split."""

import re


def words_of(name: str) -> list[str]:
    """Return a name's words in lower case. A trailing number sign counts as the word id.

    >>> words_of("anonPatientID"), words_of("subject#"), words_of("Visit date (UTC)")
    (['anon', 'patient', 'id'], ['subject', 'id'], ['visit', 'date'])
    """
    name = re.sub(r"\s*[(\[].*[)\]]$", "", name)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"#$", " id", name))
    return re.findall(r"[^\W\d_]+", spaced.lower())


def vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())
