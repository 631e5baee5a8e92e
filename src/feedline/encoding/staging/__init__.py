from feedline.encoding.staging.column import Column, Keep, absent, is_date, is_text, text_of
from feedline.encoding.staging.settling import Habits, keep_for, settle
from feedline.encoding.staging.spool import Piece, Spool
from feedline.encoding.staging.stage import Stage, require_columns

__all__ = [
    "Column",
    "Habits",
    "Keep",
    "Piece",
    "Spool",
    "Stage",
    "absent",
    "is_date",
    "is_text",
    "keep_for",
    "require_columns",
    "settle",
    "text_of",
]
