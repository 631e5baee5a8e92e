import gzip

import polars as pl
import pytest

from feedline.errors import DataError
from feedline.tabular.encoding.reading.source import open_reader
from feedline.tabular.encoding.spec import ReadSpec

FASTA = "; a comment\n>a first\nACGT\nac\n\nGGGGG\n>a\n>c\r\nTT"
BED = "chr1\t0\t5\tp 1\t7\t-\nchr2\t3\t9\t.\t8\t.\n"
BED_ROWS = [("chr1", "0", "5", "p 1", "7", "-"), ("chr2", "3", "9", "", "8", "")]
BED_NAMES = ["chrom", "start", "end", "name", "score", "strand"]


def table(path, version=4, **read):
    reader = open_reader(path, ReadSpec(**read).under(version), ())
    return pl.concat(chunk.frame for chunk in reader.chunks(reader.columns, lambda _: {}))


@pytest.mark.parametrize("content", [FASTA, gzip.compress(FASTA.encode())])
@pytest.mark.parametrize("chunk_bytes", [3, 1000])
def test_fasta_has_a_row_for_each_record(write, streaming, content, chunk_bytes):
    streaming(chunk_bytes)
    assert table(write(content, "any.txt")).to_dict(as_series=False) == {
        "id": ["a", "a", "c"],
        "sequence": ["ACGTacGGGGG", "", "TT"],
    }


def test_a_header_that_starts_like_fasta_stays_a_header(write):
    assert table(write(">50,y\nA,b\nC,d\n")).columns == [">50", "y"]


def test_fasta_files_that_were_joined_without_a_line_break_are_refused(write):
    with pytest.raises(DataError, match=r"a.fa, line 4: 'GG>c' is not part of a FASTA record"):
        table(write(">a\nAC\n>b\nGG>c\nTT\n", "a.fa"))


def test_folders_give_fasta_records_their_labels(write, prepare, tmp_path):
    for label, letter in (("yes", "A"), ("no", "C")):
        records = (f">{label}{n}\nGATTACA{letter * n}G\n" for n in range(1, 13))
        write("".join(records), f"sites/y={label}/part.fa")
    schema = prepare(tmp_path / "sites").folds[0].schema
    assert {name: c.type for name, c in schema.inputs.items()} == {"sequence": "sequence"}
    assert schema.labels["y"].classes == ("no", "yes")


def test_a_genome_beside_a_table_is_no_part_of_it(write, tmp_path):
    write(FASTA, "folder/genome.fa")
    write(BED, "folder/peaks.bed")
    assert table(tmp_path / "folder").rows() == BED_ROWS
    write("x,y\n1,2\n", "folder/table.csv")
    assert table(tmp_path / "folder").columns == ["x", "y"]


@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("a.bed", BED, {}),
        ("a.bed.gz", gzip.compress(BED.encode()), {}),
        ("a.txt", BED, {"format": "bed"}),
        ("a.txt", f'browser hide all\ntrack name="a, b"\n# note\n{BED}\ntrack name=c\n', {}),
    ],
)
def test_bed_has_the_names_of_its_format(write, name, content, read):
    found = table(write(content, name), **read)
    assert (found.columns, found.rows()) == (BED_NAMES, BED_ROWS)


def test_narrow_peaks_have_four_more_names(write):
    found = table(write("chr1 0 5 . 0 . 3.5 -1 2 4\n", "a.narrowPeak"))
    assert found.columns == [*BED_NAMES, "signalValue", "pValue", "qValue", "peak"]


@pytest.mark.parametrize("header", ["#chrom\tchromStart\tchromEnd\ty", "chr\tstart\tend\ty"])
def test_a_header_line_names_the_columns_of_bed(write, header):
    found = table(write(f"{header}\nchr1\t0\t5\t1\n", "a.bed"))
    assert found.to_dicts() == [{"chrom": "chr1", "start": "0", "end": "5", "y": "1"}]


@pytest.mark.parametrize(
    ("content", "read", "message"),
    [
        (f"track name=a\n{BED}chr1\t2\t3\n", {}, r"line 4 has 3 cell\(s\), but the file has 6"),
        ("chr1,0,5\n", {}, "line 1: 'chr1,0,5' is no row of a BED file"),
        (BED, {"names": ["a", "b"]}, "has 6 columns, but 2 names"),
    ],
)
def test_bad_bed_is_refused(write, content, read, message):
    with pytest.raises(DataError, match=message):
        table(write(content, "a.bed"), **read)


def test_bed_keeps_its_numbered_columns_in_earlier_runs_and_as_csv(write):
    path = write("chr1\t0\t5\nchr1\t2\t8\nchr1\t4\t9\n", "a.bed")
    assert table(path, version=3).columns == table(path, format="csv").columns == ["1", "2", "3"]
