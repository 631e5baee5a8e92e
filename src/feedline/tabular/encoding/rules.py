"""The rules of reading, inference and fitting that differ between versions of the encoders.

A run resumes, replays and predicts by the rules that it began with. To change what an accepted
source is encoded as, raise `ENCODING_VERSION`, add a rule here, and make the change depend on it.
A function's run stores no encoders, so `api.encode` must then learn which rules it began with.
"""

from dataclasses import dataclass
from typing import Any

ENCODING_VERSION = 4
"""The format of `encoders.json`, which also says which rules apply."""


def _since(version: int) -> Any:
    return property(lambda rules: rules.version >= version)


@dataclass(frozen=True)
class Rules:
    """Each attribute says whether its rule applies in this version."""

    version: int = ENCODING_VERSION

    sifts_folders = _since(2)
    """Of a folder, only the parts of the table are read, and not cache or metadata files."""
    reads_arff = _since(2)
    """An ARFF file is recognised by its first lines."""
    tries_rare_separators = _since(2)
    """Spaces, or Hive's control character, may separate cells."""
    finds_missing_header = _since(2)
    """The first row may be data, and the columns are then numbered."""
    limits_row_size = _since(2)
    """A row of text that exceeds `MAX_ROW_BYTES` is an error."""
    widens_chunks = _since(2)
    """A wide table is read in larger chunks. A prediction's last bits depend on where they end."""
    keeps_meta_verbatim = _since(2)
    """A column that is carried along keeps its line breaks as the file spells them."""
    converts_rare_types = _since(2)
    """Durations and times become seconds, and extension types become the type that they wrap."""
    leaves_out_non_inputs = _since(2)
    """Pandas' index, and columns of splits or of nested values, are not inferred as inputs."""
    bounds_outliers = _since(2)
    """Numbers and vectors are bounded to a range around that of the training rows."""

    prefers_first_header = _since(3)
    """A row of data that happens to hold a label's name does not displace the header above it."""
    reads_pandas_categories = _since(3)
    """Pandas' categories of whole numbers stay categories in Parquet and Arrow files."""

    keeps_array_shapes = _since(4)
    """An array of several dimensions keeps its shape, unless the input states another.

    That holds for pandas' cells and for records too. New rows must have that shape, or be flat.
    """
    refuses_lakehouse_tables = _since(4)
    """The folder of a Delta, Iceberg or Hudi table is an error, since it holds deleted rows too."""
    prefers_true_as_positive = _since(4)
    """The positive class of 0 and 1, or of no and yes, is the second, even if it is not rarer.

    A class such as control, healthy or WT is the negative one.
    """
    refuses_doubtful_labels = _since(4)
    """A label with NA among codes, a number like -999, or bad beside BAD needs a setting."""
    reads_all_sheets = _since(4)
    """A second sheet with the table's columns is never dropped, unless `sheet` says so."""
    keeps_empty_rows = _since(4)
    """An empty row among new rows gets its prediction, so that the later ones stay in place."""
    refuses_empty_inputs = _since(4)
    """New rows may not all lack an input that no training row lacked, unless that is allowed."""
    ignores_wild_values = _since(4)
    """A wild value in a training row does not count for the scale and bounds of its column."""
    merges_spellings = _since(4)
    """Words such as male and MALE are one class of an input."""
    refuses_totals = _since(4)
    """A first or last row that holds the sums of the others is an error."""
    refuses_misordered_shapes = _since(4)
    """A stated shape may not have the dimensions of its arrays in another order."""
    infers_serial_dates = _since(4)
    """Numbers like 45304 or 20240131 under a name like `date` are dates."""
    refuses_torn_years = _since(4)
    """Dates with two-digit years on both sides of 69 are not inferred as an input."""
    reads_fasta_and_bed = _since(4)
    """FASTA and BED files are recognised, and are not read as delimited text."""
    refuses_objects = _since(4)
    """A cell such as a dict or any other object is an error, unless the user's encoder takes it."""
    keeps_counts_whole = _since(4)
    """An input that is not standardised has whole bounds, if its extreme values are whole."""
    compares_preprocessing = _since(4)
    """A vector records its shares of whole and of negative values, and new rows are compared."""
    infers_multilabel = _since(4)
    """A 0/1 matrix or sets of tags are a multilabel, and such sets are an input of tags."""
    infers_split = _since(4)
    """The split follows the table's split names, subjects, time order and copies of rows."""
