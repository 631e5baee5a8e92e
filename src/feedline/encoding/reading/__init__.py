"""Files and data frames are read as a stream of chunks, whose rows know where they came from."""

from feedline.encoding.reading.chunk import Chunk, SourceLocations
from feedline.encoding.reading.frames import as_frame
from feedline.encoding.reading.header import tidy_name
from feedline.encoding.reading.source import SourceReader, content_digest, open_reader

__all__ = [
    "Chunk",
    "SourceLocations",
    "SourceReader",
    "as_frame",
    "content_digest",
    "open_reader",
    "tidy_name",
]
