"""Staging reads a source's columns once, and holds them in pieces for the later passes."""

from feedline.encoding.staging.column import Keep, StagedColumn, absent, is_date, is_text, text_of
from feedline.encoding.staging.parsing import ParseHints
from feedline.encoding.staging.spool import Piece, Spool
from feedline.encoding.staging.stage import Stage, require_columns

__all__ = [
    "Keep",
    "ParseHints",
    "Piece",
    "Spool",
    "Stage",
    "StagedColumn",
    "absent",
    "is_date",
    "is_text",
    "require_columns",
    "text_of",
]
