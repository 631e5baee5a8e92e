"""This module parses numbers with either decimal mark, and with thousands set apart."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import polars as pl

from feedline.tabular.encoding.cells.spelling import TRUTH, BadCell, Floats, refuse, without

Mark: TypeAlias = Literal[".", ","]
OTHER_MARK: dict[Mark, Mark] = {".": ",", ",": "."}

LARGEST = float(np.finfo(np.float32).max)
NOT_A_NUMBER = (
    "is not a number. Correct it, list it under data.read.missing if it stands for a missing "
    "value, or give the column another type, such as category."
)
_GAPS = "[ \u00a0\u2009\u202f'\u2019]"
_CURRENCY = r"\p{Sc}"
_WITH_UNIT = (
    rf"^([(+\u2212-]?){_CURRENCY}\s*([^%\p{{Sc}}]*[0-9][^%\p{{Sc}}]*)$"
    rf"|^([^%\p{{Sc}}]*[0-9])\s*(?:{_CURRENCY}|%)(\)?)$"
)


def _pattern(mark: Mark) -> str:
    # The second form of grouping is the Indian one: 12,34,567.
    group = f"[{OTHER_MARK[mark]}]"
    grouped = (
        f"[1-9][0-9]{{0,2}}({group}[0-9]{{3}})+|[1-9][0-9]?({group}[0-9]{{2}})+{group}[0-9]{{3}}"
    )
    plain = f"([0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(e[+-]?[0-9]+)?"
    return f"(?i)^[+-]?({plain}|({grouped})([{mark}][0-9]*)?|inf|infinity|nan)$"


def _tidy(cells: pl.Series) -> pl.Series:
    """Make signs plain, and drop currency and percent signs and the gaps between thousands."""
    cells = without(cells)
    if not cells.str.contains(f"{_GAPS}|{_CURRENCY}|[%(\u2212\u221e]|-$").any():
        return cells
    cells = cells.str.replace(_WITH_UNIT, "${1}${2}${3}${4}")
    cells = cells.str.replace_many(["\u2212", "\u221e"], ["-", "inf"])
    cells = cells.str.replace(r"^\(([0-9].*)\)$|^([0-9].*)-$", "-${1}${2}")
    grouped = cells.str.contains(f"^[+-]?[0-9]{{1,3}}({_GAPS}[0-9]{{3}})+([.,][0-9]*)?$")
    return cells.str.replace_all(_GAPS, "").zip_with(grouped.fill_null(False), cells)


def are_numbers(cells: pl.Series) -> pl.Series:
    """Mark the text cells that are a number under either decimal mark, with null where missing."""
    cells = _tidy(cells)
    return cells.str.contains(_pattern(".")) | cells.str.contains(_pattern(","))


@dataclass
class MarkEvidence:
    """This collects what a column's spellings say about its decimal mark."""

    proof: dict[Mark, int] = field(default_factory=dict)
    """Each mark maps to the first row that is a number only under that decimal mark."""
    open: dict[Mark, int] = field(default_factory=dict)
    """Each mark maps to the first row like `1,234`, where it may have either meaning."""
    bare: bool = False
    """Some number has no mark."""
    padded: bool = False
    """Some number is like `1,230`."""
    currency: str | None = None

    def add(self, cells: pl.Series, start: int) -> None:
        if cells.str.contains(_CURRENCY).any():
            signs = cells.str.extract(_CURRENCY, 0)
            self.currency = self.currency or signs.drop_nulls()[0]
            if len(rows := (signs != self.currency).arg_true()):
                raise BadCell(
                    start + rows[0],
                    f"is not in {self.currency}, as an earlier row is. Convert it.",
                )
        cells = _tidy(cells)
        fits = {mark: cells.str.contains(_pattern(mark)) for mark in OTHER_MARK}
        either = fits["."] & fits[","]
        marked = either & cells.str.contains("[.,]")
        for mark, other in OTHER_MARK.items():
            if len(rows := (fits[mark] & ~fits[other]).arg_true()):
                self.proof[mark] = min(row := start + rows[0], self.proof.get(mark, row))
            if len(rows := (marked & cells.str.contains(mark, literal=True)).arg_true()):
                self.open.setdefault(mark, start + rows[0])
        self.bare |= bool((either & ~marked).any())
        self.padded |= bool((marked & cells.str.ends_with("0")).any())

    def decimal_mark(self, given: Mark | None, elsewhere: set[Mark]) -> Mark | None:
        """Return the column's mark, or None if it needs none. Other columns prove `elsewhere`."""
        if len(self.proof) == 2:
            first, second = sorted(self.proof, key=self.proof.__getitem__)
            raise BadCell(
                self.proof[second],
                f"is no number with the decimal mark {first!r}, which an earlier row has. "
                "Write all of the column's numbers in one way.",
            )
        if self.proof or not self.open:
            return next(iter(self.proof), None)
        if given:
            return given
        if set(self.open) == {"."} and elsewhere != {","}:
            return "."
        mark = min(self.open, key=self.open.__getitem__)
        if len(self.open) == 1 and self.bare:
            # Fixed decimals would have made 5 into 5,000, and trimmed ones 1,230 into 1,23.
            if self.padded:
                return OTHER_MARK[mark]
            if len(elsewhere) == 1:
                return next(iter(elsewhere))
        raise BadCell(
            self.open[mark],
            f"is ambiguous: {mark!r} may be the decimal mark or separate thousands, and no value "
            "of the column settles which. Set data.read.decimal to ',' or '.', or write the "
            "column's numbers plainly, as in 1234.5.",
        )


def parse_numbers(cells: pl.Series, mark: Mark | None) -> Floats:
    """Parse text cells, with NaN where missing. True is 1, false 0, and 5% is 0.05."""
    if mark != ",":
        numbers = cells.cast(pl.Float64, strict=False)
        if numbers.null_count() == cells.null_count():
            return numbers.to_numpy()
    percent = cells.str.contains("%", literal=True).fill_null(False).to_numpy()
    mark, cells = mark or ".", _tidy(cells)
    plain = cells.str.replace_all(OTHER_MARK[mark], "", literal=True).str.replace(",", ".")
    numbers = plain.cast(pl.Float64, strict=False)
    odd = ~cells.str.contains(_pattern(mark)).fill_null(True)
    if odd.any():
        truths = cells.str.to_lowercase().replace_strict(
            list(TRUTH), [float(truth) for truth in TRUTH.values()], default=None
        )
        # A lone yes or n among measurements is a mistake, not a 1 or a 0.
        binary = numbers.drop_nans().is_in([0.0, 1.0]).all()
        refuse(odd & truths.is_null() if binary else odd, NOT_A_NUMBER)
        numbers = truths.zip_with(odd, numbers)
    return np.asarray(numbers.to_numpy() / np.where(percent, 100.0, 1.0))


def without_codes(numbers: Floats, missing: Sequence[str]) -> Floats:
    """Put NaN for the `missing` numbers. -999 stands for -999.0 too, and for a typed number."""
    if not missing:
        return numbers
    codes = pl.Series(missing).cast(pl.Float64, strict=False).to_numpy()
    return np.where(np.isin(numbers, codes), np.nan, numbers)


def finite(numbers: Floats, infinity: str) -> Floats:
    """Return the numbers of a column or of vectors, refusing infinity or making it missing."""
    huge = np.abs(numbers) > LARGEST
    if not huge.any():
        return numbers
    infinite = np.isinf(numbers)
    refuse(
        (huge & ~infinite).reshape(len(numbers), -1).any(axis=1),
        "is too large for a 32-bit float. Correct it, list it under data.read.missing if it "
        "stands for a missing value, or take the column's logarithm.",
    )
    if infinity == "error":
        refuse(
            infinite.reshape(len(numbers), -1).any(axis=1),
            "is infinite. Correct it, or set data.read.infinity to missing.",
        )
    return np.where(infinite, np.nan, numbers)
