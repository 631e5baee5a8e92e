"""Values as text for a terminal or a log."""

import json
import re
from collections.abc import Mapping
from typing import Any

# Control characters, and those that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Colours, and what a progress bar needs to draw itself again.
_HARMLESS = re.compile(r"(\x1b\[[0-9;]*[mAK]|[\t\r\x08])")


def printable(text: str, *, lines: bool = False) -> str:
    r"""`text` with all that a terminal would act on spelled out, line breaks too unless `lines`.

    >>> print(printable("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    spelled = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return spelled if lines else spelled.replace("\n", r"\n")


def without_escapes(text: str) -> str:
    """`text` without the sequences that set colours or move the cursor."""
    return _SEQUENCE.sub("", text)


def printable_output(text: str, *, live: bool = False) -> str:
    r"""A program's output, without colours and with each progress bar in its last state.

    If it is shown `live`, those stay. All else that a terminal would act on is spelled out.

    >>> print(printable_output("1%\r\x1b[32m100%\x1b[0m\r\n\x1b]0;title\x07"))
    100%
    \x1b]0;title\x07
    """
    if not live:
        lines = without_escapes(text).split("\n")
        last = (line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines)
        return printable("\n".join(last), lines=True)
    parts = _HARMLESS.split(text)
    parts[::2] = [printable(part, lines=True) for part in parts[::2]]
    return "".join(parts)


def short(value: Any) -> str:
    """A metric or a parameter, to four digits.

    >>> short(0.123456), short(250000.7), short(None), short([64, 32])
    ('0.1235', '250001', '-', '[64, 32]')
    """
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    if value is None:
        return "-"
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def brief_names(names: list[str]) -> dict[str, str]:
    """Each dotted name's last part, or the whole name where that would be unclear.

    >>> list(brief_names(["train.clip", "data.inputs.depth.type"]).values())
    ['clip', 'depth.type']
    """
    inputs = "data.inputs."
    tails = [n.removeprefix(inputs) if n.startswith(inputs) else n.split(".")[-1] for n in names]
    return {
        name: tail if tails.count(tail) == 1 and tail != "name" and not tail.isdigit() else name
        for name, tail in zip(names, tails, strict=True)
    }


def listed(params: Mapping[str, Any]) -> str:
    """
    >>> listed({"model.params.width": 64, "train.optimizer.lr": 0.00123456})
    'width=64 lr=0.001235'
    """
    names = brief_names(list(params))
    return " ".join(f"{printable(names[name])}={short(params[name])}" for name in params)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
