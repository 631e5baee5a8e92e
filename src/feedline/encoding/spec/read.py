"""This module validates `data.read`."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from feedline.encoding.spec.fields import ScalarText, ScalarTexts, SpecModel


class ReadSpec(SpecModel):
    """How the file is read. Each setting is detected unless it is given."""

    format: Literal["csv", "parquet", "jsonl", "arrow", "xlsx"] | None = Field(
        default=None, description="The kind of file; csv stands for any separator."
    )
    encoding: str | None = Field(default=None, description="Such as utf-8, utf-16 or windows-1252.")
    separator: str | None = Field(
        default=None, description="The character between cells, or 'tab'."
    )
    quote: Literal['"', "'", ""] | None = Field(
        default=None, description="The character around cells; '' if quotes are ordinary text."
    )
    header_line: int | None = Field(
        default=None, ge=1, description="The line that holds the column names, counted from 1."
    )
    names: ScalarTexts = Field(
        default=[],
        description="Column names for a file without a header, or in place of header_line's.",
    )
    short_rows: Literal["error", "pad"] = Field(
        default="error", description="pad: a row with too few cells has missing values at its end."
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="The decimal mark, for columns that leave it open, such as 1,234."
    )
    day_first: bool | None = Field(
        default=None,
        description="Whether 01/02/2024 is 1 February, for columns that leave it open.",
    )
    missing: ScalarTexts = Field(
        default=[], description="More spellings of a missing value, such as -999."
    )
    not_missing: ScalarTexts = Field(
        default=[],
        description="Usual spellings of missing that are values here, such as NA for Namibia.",
    )
    infinity: Literal["error", "missing"] = Field(
        default="error", description="missing: an infinite number counts as a missing value."
    )
    sheet: ScalarText | None = Field(default=None, description="xlsx: the sheet's name.")

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, separator: str | None) -> str | None:
        separator = "\t" if separator in ("tab", r"\t") else separator
        if separator is not None and (len(separator.encode()) != 1 or separator in "\r\n\"'"):
            raise ValueError(f"{separator!r} cannot separate cells. Give one character, or 'tab'.")
        return separator

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and b"".decode(encoding) + codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(
                f"There is no encoding {encoding!r}. Try utf-8, utf-16 or windows-1252."
            ) from None
