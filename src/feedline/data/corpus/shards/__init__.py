"""Files of rows on any file system, read through a cache of row groups.

Only `dataset` can be imported without the extra.
"""
