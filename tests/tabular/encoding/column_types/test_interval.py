import gzip
import os
import shutil
import sys
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.errors import ArgumentError, DataError
from feedline.report import render
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.reading import genome, windows

GENOME = ">chr1 first\nAACCG\nGTTac\ngtNRA\nC\n>2\nGATTACA\n"
WINDOW = {"type": "interval", "genome": "genome.fa"}
NAMES = ["chrom", "start", "end", "y", "score", "strand"]
REVERSE = str.maketrans("ACGT", "TGCA")


def spelled(table):
    return ["".join("NACGT"[code] for code in np.asarray(row)) for row in table["window"]]


@pytest.fixture
def cut(write, prepare):
    """Returns the windows of some rows of chrom, start, end and strand."""
    write(GENOME, "genome.fa")

    def cut(*rows, **settings):
        rows = [(*row, "train", n) for n, row in enumerate(rows)]
        rows += [("2", 0, 1, "+", side, 0.5) for side in ("train", "validation")]
        names = ["chrom", "start", "end", "strand", "side", "y"]
        prepared = prepare(
            dict(zip(names, zip(*rows, strict=True), strict=True)),
            inputs={"window": WINDOW | settings},
            split={"column": "side"},
        )
        return spelled(prepared.folds[0].train)[:-1]

    return cut


@pytest.fixture
def peaks(write):
    """Writes a random genome and a BED file, and returns that with the windows of 20 letters."""

    def peaks(chromosomes=8, step=30, repeats=1):
        random = np.random.default_rng(0)
        letters = ["".join(random.choice([*"ACGT"], 3000)) for _ in range(chromosomes)]
        write("".join(f">chr{n}\n{each}\n" for n, each in enumerate(letters)), "genome.fa")
        lines, expected = [], []
        for row in range(96):
            chrom, start, strand = row % chromosomes, 5 + row // repeats * step, "++-"[row % 3]
            lines.append(f"chr{chrom}\t{start}\t{start + 10}\t{random.integers(2)}\t0\t{strand}\n")
            window = letters[chrom][start - 5 : start + 15]
            expected.append(window.translate(REVERSE)[::-1] if strand == "-" else window)
        return write("".join(lines), "peaks.bed"), expected

    return peaks


@pytest.fixture
def encode(prepare):
    settings = {"inputs": {"window": WINDOW | {"length": 20}}, "read": {"names": NAMES}}
    return lambda path, **more: prepare(path, **settings | more)


def test_a_window_is_its_interval_on_its_strand_in_either_case(cut):
    rows = [("chr1", 3, 11, strand) for strand in ("+", "-", ".", -1)]
    assert cut(*rows, ("chr1", 11, 16, "-")) == ["CGGTTACG", "CGTAACCG"] * 2 + ["GTNNA"]
    assert cut(rows[1], stranded=False) == ["CGGTTACG"]


def test_a_window_with_a_length_is_centred(cut):
    rows = [("chr1", 4, 6, "+"), ("chr1", 0, 10, "+"), ("chr1", 5, 5, "+"), ("chr1", 4, 5, "+")]
    assert cut(*rows, length=4) == ["CGGT", "CGGT", "CGGT", "CCGG"]


def test_a_window_past_an_end_is_filled_and_stays_centred(cut):
    rows = [("2", 0, 2, "+"), ("2", 0, 2, "-"), ("2", 5, 7, "+")]
    assert cut(*rows, length=6) == ["NNGATT", "AATCNN", "TACANN"]


def test_the_prefix_chr_may_differ(cut):
    assert cut((1, 0, 3, "+"), ("chr2", "0", "3e+00", "+")) == ["AAC", "GAT"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("chrX", 0, 3, "+"), "genome.fa has no chromosome 'chrX', only 'chr1'"),
        (("2", 3, 8, "+"), "the interval ends at 8, but 2 of genome.fa has 7 letters"),
        (("2", 5, 3, "-"), "the interval ends at 3, before its start at 5"),
        (("2", -1, 3, "+"), "'-1' is no position"),
        (("2", "", 3, "+"), "'' is no position"),
        (("2", 0, 3, "up"), "'up' is no strand"),
    ],
)
def test_a_bad_interval_is_refused_with_its_line(cut, row, message):
    with pytest.raises(DataError, match=f"data.csv, line 3: {message}"):
        cut(("2", 0, 3, "+"), row)


def test_a_genome_may_be_compressed_in_blocks(cut, write):
    write(b"".join(gzip.compress(part.encode()) for part in (GENOME[:15], GENOME[15:])), "g.fa.gz")
    assert cut(("chr1", 3, 7, "+"), genome="g.fa.gz") == ["CGGT"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (">2\nAC\nGTAC\nA\n", "Cannot index the genome .* not consistent"),
        (">2\nAC\n>2\nGT\n", "Cannot index the genome .* Duplicate"),
        (">2\nAC \nGT \n", "Cannot index the genome .* contain spaces"),
        ("a,b\n1,2\n", "Cannot index the genome"),
        ("", "Cannot index the genome"),
        (gzip.compress(GENOME.encode())[:-9], "cannot be decompressed"),
    ],
)
def test_a_bad_genome_is_refused(cut, write, content, message):
    write(content, "genome.fa")
    with pytest.raises(DataError, match=message):
        cut(("2", 0, 1, "+"))


def test_what_is_missing_is_named(cut, prepare, labelled, monkeypatch):
    with pytest.raises(DataError, match=r"The genome .*other.fa is no file"):
        cut(genome="other.fa")
    with pytest.raises(ArgumentError, match="The interval 'window' needs 'genome'"):
        fl.encode({"y": [1]}, "y", inputs={"window": "interval"})
    with pytest.raises(DataError, match="no column 'end', which the interval 'window' is read"):
        prepare(labelled(chrom=["2", "2"], start=[1, 2]), inputs={"window": WINDOW})
    monkeypatch.setitem(sys.modules, "pyfaidx", None)
    with pytest.raises(DataError, match=r"pip install 'feedline\[bio\]'"):
        cut(("2", 0, 1, "+"))


def test_an_edit_of_the_genome_counts_whatever_its_size_and_time(cut, write, tmp_path):
    assert cut(("2", 0, 3, "+")) == ["GAT"]
    before = (tmp_path / "genome.fa").stat()
    path = write(">2\nCCTTACA\n" + GENOME.partition(">2")[0], "genome.fa")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert cut(("2", 0, 3, "+")) == ["CCT"]


def test_a_read_only_folder_works_and_its_stale_index_is_ignored(cut, write):
    folder = write(GENOME, "shared/g.fa").parent
    write("2\t7\t0\t7\t8\n", "shared/g.fa.fai")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    folder.chmod(0o555)
    try:
        assert cut(("2", 0, 3, "+"), genome="shared/g.fa") == ["GAT"]
    finally:
        folder.chmod(0o755)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_whole_chromosomes_are_held_out_by_default(peaks, encode, streaming, monkeypatch):
    streaming()
    monkeypatch.setattr(windows, "_LETTERS_AT_ONCE", 7000)
    path, expected = peaks()
    fold = encode(path).folds[0]
    sides = [spelled(table) for table in (fold.train, fold.validation, fold.test)]
    assert sorted(window for side in sides for window in side) == sorted(expected)
    assert sum(len({expected.index(window) % 8 for window in side}) for side in sides) == 8
    assert encode(path).cached


def test_files_that_hold_out_a_chromosome_validate_on_whole_ones(peaks, encode, write):
    path, expected = peaks()
    lines = path.read_text().splitlines(keepends=True)
    write("".join(line for line in lines if "chr7" in line), "parts/test.bed")
    folder = write("".join(line for line in lines if "chr7" not in line), "parts/train.bed").parent
    fold = encode(folder).folds[0]
    train, validation, test = (
        {expected.index(window) % 8 for window in spelled(table)}
        for table in (fold.train, fold.validation, fold.test)
    )
    assert (test, train & validation) == ({7}, set())


def test_bed_without_an_interval_says_how_to_get_the_letters(peaks, encode):
    path, _ = peaks()
    assert "type: interval" in " ".join(encode(path, inputs=None).notices)
    assert "type: interval" not in " ".join(encode(path).notices)


def test_five_chromosomes_are_enough_for_automatic_folds(peaks, encode):
    assert "5 chromosomes" in encode(peaks(5)[0], folds="auto").summary["split"]["reason"]


def test_overlapping_windows_on_one_chromosome_need_a_split(peaks, encode):
    assert encode(peaks(1, step=20)[0]).summary["split"]["reason"].startswith("at random")
    with pytest.raises(DataError, match=r"test windows .* overlap a window .* would be at random"):
        encode(peaks(1, step=19)[0])
    (warning,) = encode(peaks(1, step=19)[0], split="random").warnings
    assert "overlap a window that the model learns from" in warning


@pytest.mark.parametrize(
    ("column", "split", "reason"),
    [
        (pl.format("p{}", pl.int_range(96) % 23).alias("patient_id"), "group", "by the 23 subj"),
        (pl.date_range(date(2020, 1, 1), date(2020, 4, 5)).alias("date"), "time", "by time"),
    ],
)
def test_overlap_counts_whatever_decides_the_split(peaks, encode, column, split, reason):
    frame = pl.read_csv(peaks()[0], separator="\t", has_header=False, new_columns=NAMES)
    apart = frame.with_columns(column)
    assert not encode(apart, read={}).warnings
    near = apart.with_columns(start=pl.int_range(96) // 8, end=pl.int_range(96) // 8 + 10)
    with pytest.raises(DataError, match=f"overlap a window .* would be {reason}"):
        encode(near, read={})
    given = encode(near, read={}, split={split: near.columns[-1]})
    assert "overlap a window" in " ".join(given.warnings)


def test_listed_test_chromosomes_leave_whole_ones_to_validate_on(peaks, encode):
    path, expected = peaks(step=1)
    prepared = encode(path, split={"column": "chrom", "test": ["chr7"]})
    fold = prepared.folds[0]
    train, validation, test = (
        {expected.index(window) % 8 for window in spelled(table)}
        for table in (fold.train, fold.validation, fold.test)
    )
    assert (test, train & validation, prepared.warnings) == ({7}, set(), [])
    # One chromosome is resampled in stretches, so that its score has an interval.
    assert fold.test_clusters.tolist() == [row * 10 // 12 for row in range(12)]


def test_positions_that_count_from_one_are_refused(peaks, encode):
    frame = pl.read_csv(peaks()[0], separator="\t", has_header=False, new_columns=NAMES)
    assert not encode(frame.with_columns(width=10), read={}).warnings
    with pytest.raises(DataError, match="so the positions count from 1"):
        encode(frame.with_columns(width=11), read={})


@pytest.mark.parametrize("split", [{}, {"group": "chrom"}, {"column": "chrom", "test": ["chr7"]}])
def test_a_chromosome_with_two_names_is_not_split(peaks, encode, split):
    path, _ = peaks()
    path.write_text(path.read_text().replace("chr7", "7", 5))
    with pytest.raises(DataError, match="has both '7' and 'chr7' in 'chrom'"):
        encode(path, split=split)


def test_strands_under_another_name_are_not_ignored(peaks, encode):
    path, read = peaks()[0], {"names": [*NAMES[:5], "orientation"]}
    with pytest.raises(DataError, match=r"'orientation' of peaks.bed holds \+ and -"):
        encode(path, read=read)
    assert encode(path, read=read, inputs={"window": WINDOW | {"stranded": False}}).folds


def test_a_label_does_not_choose_the_strand():
    with pytest.raises(ArgumentError, match="Give the input stranded: false"):
        fl.encode({"strand": [1]}, "strand", inputs={"window": WINDOW})


def test_the_ending_of_a_bed_file_counts_for_the_cache(write, prepare):
    rows = "".join(f"chr1 {n} {n + 5} . {n % 7}.5 + {n % 5}.25\n" for n in range(40))
    for name, column in (("a.bed", "7"), ("a.narrowPeak", "signalValue")):
        prepared = prepare(write(rows, name), labels=["score"], split="random")
        assert column in prepared.folds[0].schema.inputs


def test_clearing_the_cache_removes_the_indexes(cut):
    cut(("2", 0, 3, "+"))
    assert list(genome.indexes().iterdir())
    cache.clear()
    assert not list(genome.indexes().iterdir())


def test_a_window_and_its_other_strand_are_copies(peaks, encode):
    fold = encode(peaks(1, repeats=3)[0], split="random").folds[0]
    tables = fold.train, fold.validation, fold.test
    sides = [{min(w, w.translate(REVERSE)[::-1]) for w in spelled(table)} for table in tables]
    assert sum(map(len, sides)) == 32


def test_new_rows_are_coordinates_or_letters(peaks, encode, write):
    path, expected = peaks()
    (encoders,) = encode(path).encoders
    frame = pl.read_csv(path, separator="\t", has_header=False, new_columns=NAMES)
    for source in (path, frame, {"window": expected}):
        assert spelled(encoders.transform(source)) == expected
    with pytest.raises(DataError, match="drop the coordinates to use its letters"):
        encoders.transform(frame.with_columns(window=pl.Series(expected)))
    with pytest.raises(DataError, match=r"no column 'strand'.*'window', without coordinates\.$"):
        encoders.transform(frame.drop("strand"))
    write(GENOME, "genome.fa")
    with pytest.raises(DataError, match="has changed since the model's windows were cut"):
        encoders.transform(path)


def test_new_bed_rows_get_the_names_of_the_training_file(peaks, encode):
    path, _ = peaks()
    names = ["chrom", "start", "end", "score", "y", "strand"]
    path.write_text(path.read_text().replace("\t0\t+", "\t1\t+"))
    (encoders,) = encode(
        path, inputs={"window": WINDOW, "score": "number"}, read={"names": names}
    ).encoders
    frame = pl.read_csv(path, separator="\t", has_header=False, new_columns=names)
    assert np.array_equal(encoders.transform(path)["score"], encoders.transform(frame)["score"])


@pytest.mark.slow
def test_a_run_resumes_predicts_and_exports(peaks, write, tmp_path, monkeypatch):
    import onnxruntime

    path, expected = peaks()
    write(
        "data: {path: peaks.bed, labels: name, "
        "inputs: {window: {type: interval, genome: genome.fa, length: 20}}}\n"
        "model: {class: mlp}\n"
        "train: {epochs: 1, augment: {window: "
        "[{name: reverse_complement}, {name: mask, probability: 0.1}]}}\n",
        "peaks.yaml",
    )
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    fl.tune(tmp_path / "peaks.yaml", out="run", trials=1, jobs=1, quiet=True)
    run = fl.tune("run", trials=2, jobs=1, quiet=True)
    answers = run.predict(path)
    assert len(run.trials) == 2
    assert answers.equals(run.predict({"window": expected}))

    run.export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (found,) = session.run([answers.columns[-1]], {"window": np.array(expected, object)})
    np.testing.assert_allclose(found, answers[:, -1], atol=1e-5)

    shutil.move(tmp_path / "genome.fa", "moved.fa")
    with pytest.raises(DataError, match=r"genome.fa is no longer there"):
        fl.Run("run").predict(path)
    assert 'genome.fa <span class="muted">which the run folder does not' in render(run._results)
    Path("genome.fa").symlink_to("moved.fa")
    assert fl.Run("run").predict(path).equals(answers)
