"""The default split follows the table: its split names, its subjects, or its time order."""

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.common.usercode import Code
from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.spec import DataSpec
from feedline.tabular.encoding.staging.spool import Spool
from feedline.tabular.encoding.staging.stage import silent
from feedline.tabular.encoding.survey import infer, survey

ROWS, EACH = 240, 8
RNG = np.random.default_rng(0)
ROW, WHO = np.arange(ROWS), np.arange(ROWS) // EACH
X, NOISE = RNG.normal(size=(2, ROWS))
TRAIT, EFFECT = RNG.integers(20, 90, ROWS)[WHO], RNG.normal(size=ROWS)[WHO]
PLAIN = {"x": X, "y": X + NOISE}
PANEL = {"x": X, "trait": TRAIT, "y": EFFECT + 0.5 * NOISE}
"""Rows with the same `WHO` share a trait and have similar labels, be they patients or cities."""
CODES = [f"P{who:03}" for who in WHO]
WORDS = [f"{'abcdef'[who % 6]}o{'klmnp'[who // 6]}ia" for who in WHO]
SHUFFLE = RNG.permutation(ROWS)
LONG_NUMBERS = 100_000 + WHO * 2654435761 % 900_000

HOURS = pl.Series(np.datetime64("2022-10-20T00", "ms") + ROW * np.timedelta64(12, "h"))
DAYS = HOURS.dt.date()
PARTS = {"year": HOURS.dt.year(), "month": HOURS.dt.month(), "day": HOURS.dt.day()}
MONTHS = pl.Series((np.datetime64("2021-03") + ROW // 8).astype("datetime64[D]"))
SIDES = ["train"] * 160 + ["validation"] * 40 + ["test"] * 40


def planned(columns, **settings):
    """Return the columns by which a table is split, after the kind of split."""
    source = pl.DataFrame(columns) if isinstance(columns, dict) else columns
    with Spool() as spool:
        plan = survey(DataSpec(labels="y", **settings), source, Code(), spool, silent).plan
    return [plan.kind, *(name for names in plan.spec.columns().values() for name in names)]


def shuffled(columns):
    return pl.DataFrame(columns)[SHUFFLE]


def sides_of(prepared, fold=0):
    tables = (getattr(prepared.folds[fold], name) for name in ("train", "validation", "test"))
    return [np.array(list(table["row"]), int) for table in tables]


SUBJECTS = {
    "subject#": WHO + 1,
    "subject": WHO,
    "Patient": WORDS,
    "anonPatientID": RNG.integers(10**9, size=ROWS)[WHO],
    "userid": [f"{who * 2654435761:032x}" for who in WHO],
    "customer_no": CODES,
    "speaker_name": WORDS,
    "ID_participant": WHO + 100.0,
    "USUBJID": CODES,
    "id": WHO,
    "family": CODES,
    "unit": WHO + 1,
    "serial_number": CODES,
    "account_no": LONG_NUMBERS,
    "email": [f"{word}@example.org" for word in WORDS],
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_subject_with_several_rows_is_a_group(name):
    assert planned(shuffled({name: SUBJECTS[name]} | PANEL)) == ["group", name]


NO_SUBJECTS = {
    "city": WORDS,
    "grade": WHO,
    "product": CODES,
    "product_id": WHO,
    "StoreID": CODES,
    "zip_code": WHO + 10_000,
    "store_number": WHO,
    "cuisine": WORDS,
    "Stadt": WORDS,
    "patient_age": WHO + 20,
    "customer_type": CODES,
    "visits_per_patient": RNG.permutation(ROWS)[WHO],
    "student": np.where(WHO % 2, "yes", "no"),
    "family": np.minimum(WHO, 3),
    "device": WORDS,
    "engine": 1000 + 100 * WHO,
    "year": WHO + 1990,
    "COW": np.clip(WHO - 20, 1, 8),
    "PT": np.random.default_rng(1).poisson(13, ROWS),
    "ppt": WHO[SHUFFLE] ** 2,
    "person": SHUFFLE % 6 + 1,
    "train": WHO < 5,
    "patient_id": ROW,
    "product_name": WORDS,
    "customer": np.array(["retail", "trade", "public", "school", "charity", "other"])[ROW % 6],
    "visitor": np.random.default_rng(1).poisson(20, ROWS),
}


@pytest.mark.parametrize("name", NO_SUBJECTS)
def test_a_category_is_no_subject_however_alike_its_rows_are(name):
    assert planned({name: NO_SUBJECTS[name]} | PANEL) == ["random"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("well_id", CODES),
        ("tag7x", CODES),
        ("c1", WHO),
        ("policy_number", CODES),
        ("filename", WORDS),
        ("unit_nr", 1000 + 7 * WHO),
        ("subject", WORDS),
        ("Name", WORDS),
        ("pid", WHO // 10),
    ],
)
def test_what_may_be_a_subject_is_asked_about_only_if_the_score_depends_on_it(name, values):
    label = {"y": WHO // 10 + 0.3 * NOISE}
    with pytest.raises(DataError, match=f"--split group={name} .* --split random"):
        planned({name: values} | PANEL | label)
    assert planned({name: values} | PANEL | label, split="random") == ["random"]
    assert planned({name: values} | PANEL | PLAIN) == ["random"]


def cells_of(samples, name, prefix="S"):
    """Return rows whose label is that of their sample, and which share nothing else."""
    sample = ROW % samples
    return {name: [f"{prefix}{each}" for each in sample], "x": X, "y": sample % 2 > 0}


@pytest.mark.parametrize("samples", [6, 30])
@pytest.mark.parametrize("name", ["sample", "orig.ident", "Batch", "library_id", "sample_name"])
def test_samples_that_each_have_one_label_are_groups(name, samples):
    assert planned(cells_of(samples, name)) == ["group", name]
    assert planned(cells_of(samples, name), inputs=["x"]) == ["group", name]
    assert planned(cells_of(samples, name) | PLAIN) == ["random"]


@pytest.mark.parametrize(("name", "samples"), [("donor", 4), ("sample", 4), ("run", 8)])
def test_few_subjects_or_unknown_codes_that_each_have_one_label_are_asked_about(name, samples):
    with pytest.raises(DataError, match=f"--split group={name} "):
        planned(cells_of(samples, name, "GSM45"))


@pytest.mark.parametrize("form", ["{}GB", "{0}0-{0}9", "{}0+", "<{}"])
def test_quantities_that_decide_the_label_are_no_codes(form):
    level = ROW % 6 + 1
    columns = {"c": list(map(form.format, level)), "x": X, "y": level + NOISE / 10}
    assert planned(columns) == ["random"]


@pytest.mark.parametrize(
    ("name", "values"),
    [("sample", ["water", "soil", "air", "sand", "clay", "rock"]), ("batch", 2 ** np.arange(6))],
)
def test_kinds_and_sizes_under_a_batchs_name_are_not_held_out_unasked(name, values):
    with pytest.raises(DataError, match=f"--split group={name} "):
        planned({name: np.array(values)[ROW % 6], "x": X, "y": ROW % 6 + NOISE / 10})


def test_libraries_with_plain_names_are_categories():
    assert planned({"library": WORDS} | PANEL) == ["random"]


@pytest.mark.parametrize("seed", range(4))
def test_the_training_rows_keep_a_group_of_each_class(seed):
    donor = np.repeat(np.arange(4), [20, 110, 35, 75])
    table = pl.DataFrame({"donor": donor, "x": X, "y": donor % 2 > 0, "row": ROW})
    spec = DataSpec(labels="y", meta=["row"], split={"group": "donor"})
    prepared = cache.prepare(spec, source=table, code=Code(), seed=seed, meta=True)
    assert set(donor[sides_of(prepared)[0]] % 2) == {0, 1}


@pytest.mark.parametrize("donors", [6, 8, 10])
@pytest.mark.parametrize("seed", range(3))
def test_a_few_cases_and_controls_are_on_every_side(donors, seed):
    table, spec = (
        pl.DataFrame(cells_of(donors, "donor") | {"row": ROW}),
        DataSpec(labels="y", meta=["row"]),
    )
    prepared = cache.prepare(spec, source=table, code=Code(), seed=seed, meta=True)
    assert [set(rows % 2) for rows in sides_of(prepared)] == [{0, 1}] * 3


@pytest.mark.parametrize("values", [WHO, LONG_NUMBERS], ids=["counted", "long"])
def test_numbers_in_no_order_are_asked_about_unless_they_are_a_scale(values):
    with pytest.raises(DataError, match="--split group=c1"):
        planned(shuffled({"c1": values} | PANEL))
    assert planned(shuffled({"c1": values} | PANEL | {"y": values.argsort().argsort()})) == [
        "random"
    ]


@pytest.mark.parametrize(
    ("values", "fix"),
    [
        (
            [f"P{row // EACH}_v{row % EACH}" for row in ROW],
            "as 'P0' in 'P0_v0'.* own, named subject",
        ),
        ([None if row % EACH else CODES[row] for row in ROW], "merged cells.* fill in the other"),
    ],
    ids=["stem", "merged"],
)
def test_subjects_that_a_column_does_not_spell_out_are_asked_about(values, fix):
    with pytest.raises(DataError, match=f"{fix}.* --split random"):
        planned({"patient_id": values} | PANEL)
    assert planned({"patient_id": values} | PANEL, split="random") == ["random"]
    assert planned({"patient_id": values} | PANEL | PLAIN) == ["random"]


def test_a_subject_is_found_wherever_the_settings_leave_it():
    columns = {"patient": CODES} | PANEL
    for settings in ({"meta": "patient"}, {"inputs": "x"}, {"split": {"test": 0.3}}):
        assert planned(columns, **settings) == ["group", "patient"]


def test_a_family_goes_before_its_members_and_a_subject_before_the_time():
    columns = {"person_id": ROW // 2, "family_id": WHO, "date": DAYS}
    assert planned(columns | PANEL) == ["group", "family_id"]


def test_subjects_that_are_the_classes_are_not_held_out():
    assert planned({"speaker_id": WHO, "x": X, "y": WORDS}) == ["random"]


def test_subjects_stay_together_in_five_folds_and_are_no_input(prepare):
    prepared = prepare({"row": ROW, "patient_id": WHO} | PANEL, meta="row", folds="auto")
    assert list(prepared.folds[0].schema.inputs) == ["x", "trait"]
    assert "30 subjects in 'patient_id'" in prepared.summary["split"]["reason"]
    assert not any("category" in notice for notice in prepared.notices)
    for fold in range(5):
        assert sum(len(set(WHO[rows])) for rows in sides_of(prepared, fold)) == 30
    again = prepare({"row": ROW, "patient_id": WHO} | PANEL, meta="row", folds="auto")
    tested = WHO[sides_of(again)[2]]
    assert again.cached
    assert list(again.folds[0].test_clusters) == list(np.unique(tested, return_inverse=True)[1])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("visits", [range(EACH), [EACH - 1]], ids=["always", "at the last visit"])
def test_the_subjects_of_a_rare_class_are_on_every_side(prepare, seed, visits):
    label = (WHO % 6 == 1) & np.isin(ROW % EACH, visits)
    columns = {"row": ROW, "patient": CODES, "x": X, "y": label.astype(int)}
    sides = sides_of(prepare(columns, meta="row", seed=seed))
    assert [len(set(WHO[rows[label[rows]]])) for rows in sides] == [3, 1, 1]


TIMES = {
    "dates": {"when": DAYS},
    "text": {"when": HOURS.dt.strftime("%m/%d/%Y %H:%M")},
    "latest first": {"when": DAYS.reverse()},
    "for each shop": {"when": DAYS[ROW % 60]},
    "short series": {"when": MONTHS[ROW % 6 * 8]},
    "with gaps": {"when": DAYS.clone().scatter([0, 50, 230], None)},
    "seconds": {"created_at": HOURS.dt.epoch("s")},
    "digits": {"order_date": DAYS.dt.strftime("%Y%m%d").cast(int)},
    "a counter": {"Time": ROW // 2},
    "months": {"when": MONTHS.dt.strftime("%Y-%m")},
    "parts": PARTS | {"hour": HOURS.dt.hour()},
    "named months": {"arrival_yr": MONTHS.dt.year(), "arrival_month": MONTHS.dt.strftime("%B")},
    "no year": {"month": PARTS["month"], "day": PARTS["day"]},
    "month and year": {"when": MONTHS.dt.strftime("%b %Y")},
    "month in digits": {"when": MONTHS.dt.strftime("%m/%Y")},
    "short years": {"when": MONTHS.dt.offset_by("-22y").dt.strftime("%b-%y")},
    "quarter first": {"when": [f"Q{who % 4 + 1} {2000 + who // 4}" for who in WHO]},
    "named quarters": {"year": 2000 + WHO // 4, "quarter": [f"Q{who % 4 + 1}" for who in WHO]},
    "fractions of a year": {"year": 1990 + ROW / 12},
    "German": dict(zip(("Jahr", "Monat", "Tag"), PARTS.values(), strict=True)),
    "times of day": {"time": [f"{8 + row // 60}:{row % 60:02}:00" for row in ROW]},
    "roughly": {
        "when": DAYS[np.clip(ROW + np.random.default_rng(1).integers(-9, 9, ROWS), 0, 239)]
    },
}


@pytest.mark.parametrize("name", TIMES)
def test_rows_in_the_order_of_a_time_are_split_by_it(name):
    assert planned(TIMES[name] | PLAIN) == ["time", *TIMES[name]]
    assert planned(shuffled(TIMES[name] | PLAIN)) == ["random"]


@pytest.mark.parametrize(
    "columns",
    [
        {"year": 1990 + WHO},
        {"date": 1990 + WHO},
        {"year": 1990 + WHO, "month": RNG.integers(1, 13, ROWS)},
        {"birth_date": DAYS},
        {"delivery_time": ROW},
        {"time": ROW % 40},
        {"when": DAYS.dt.strftime("%b %d")},
        {"month": WHO // 3 + 1, "day_of_week": ROW % 7},
    ],
    ids=lambda columns: " ".join(columns),
)
def test_a_year_alone_a_birth_or_a_duration_is_no_time_order(columns):
    assert planned(columns | PLAIN) == ["random"]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (HOURS.dt.strftime("%H.%M.%S"), "category"),
        ([f"09.{minute:02}.00" for minute in ROW % 40], "category"),
        (MONTHS.dt.strftime("%d.%m.%y"), "date"),
    ],
    ids=["hours", "minutes", "months"],
)
def test_a_time_of_day_with_periods_is_no_date(prepare, cells, kind):
    table = pl.DataFrame({"Date": DAYS, "Time": cells} | PLAIN)
    assert prepare(table, read={"day_first": True}).folds[0].schema["Time"].type == kind


def test_a_period_that_splits_the_rows_is_no_category(prepare):
    """`predict` would refuse the rows of every later period, as all of an unseen class."""
    prepared = prepare(pl.DataFrame(TIMES["months"] | PLAIN))
    assert prepared.summary["split"]["kind"] == "time"
    assert list(prepared.folds[0].schema.inputs) == ["x"]


@pytest.mark.parametrize("name", ["text", "with gaps", "parts", "no year"])
def test_the_latest_rows_are_held_out_in_one_fold(prepare, name):
    prepared = prepare(pl.DataFrame({"row": ROW} | TIMES[name] | PLAIN), meta="row", folds="auto")
    assert list(np.concatenate(sides_of(prepared))) == list(ROW)
    assert [len(rows) for rows in sides_of(prepared)] == pytest.approx([168, 36, 36], abs=2)
    assert (len(prepared.folds), prepared.warnings) == (1, [])
    assert set(TIMES[name]) < set(prepared.folds[0].schema.inputs)
    stretches = prepared.folds[0].test_clusters
    assert (np.diff(stretches) >= 0).all()
    assert stretches[-1] == 9


@pytest.mark.parametrize("name", ["month and year", "short years", "quarter first", "times of day"])
def test_periods_and_times_of_day_are_in_the_order_of_time(prepare, name):
    prepared = prepare(pl.DataFrame({"row": ROW} | TIMES[name] | PLAIN), meta="row")
    assert list(np.concatenate(sides_of(prepared))) == list(ROW)


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_an_unnamed_index_of_dates_decides_the_split_and_is_no_input(tmp_path, form):
    source = pytest.importorskip("pandas").DataFrame({"row": ROW} | PLAIN, index=HOURS.to_numpy())
    if form != "frame":
        getattr(source, f"to_{form}")(source := tmp_path / f"table.{form}")
    with pytest.warns(match="the index that pandas saved"):
        data = fl.encode(source, "y", meta="row")
    assert "in the order of the index" in data.split
    assert list(map(int, data.test["row"])) == list(ROW[204:])
    assert list(data.schema.inputs) == ["x"]
    assert len(data.encoders.transform({"x": X[:3]})) == 3


def test_a_time_in_exact_order_goes_before_one_in_rough_order():
    assert planned(TIMES["roughly"] | {"ordered": DAYS} | PLAIN) == ["time", "ordered"]


@pytest.mark.parametrize("settings", [{"meta": ["row", "when"]}, {"meta": "row", "inputs": "x"}])
def test_a_time_that_is_asked_for_needs_no_order_and_is_never_cut(prepare, settings):
    table = shuffled({"row": ROW, "when": DAYS.dt.strftime("%d.%m.%Y")} | PLAIN)
    prepared = prepare(table, split={"time": "when"}, folds=3, **settings)
    train, validation, test = (DAYS[rows] for rows in sides_of(prepared))
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert "search.folds is 3, but a split by time has one fold." in prepared.notices


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"time": "word"}, "column 'word': 'aokia' is neither a date nor a number"),
        ({"time": "half"}, "'half' has too few different times"),
        ({"time": "half", "group": "word"}, "two kinds of split"),
        ("temporal", "'temporal' is no split"),
    ],
)
def test_a_split_that_cannot_work_is_refused(split, message):
    with pytest.raises((DataError, ArgumentError), match=message):
        fl.encode({"word": WORDS, "half": ROW // 120} | PLAIN, "y", split=split)


@pytest.mark.parametrize(
    "names",
    [
        ("Train", "dev", "TEST"),
        ("train", "eval", "holdout"),
        (0, 1, 2),
        ("Training set", "val_data", "testset"),
        ("train.csv", "valid.csv", "test.csv"),
    ],
)
def test_a_column_of_split_names_is_the_split(prepare, names):
    column = np.repeat(names, [160, 40, 40])
    prepared = prepare({"row": ROW, "split": column} | PLAIN, meta="row", folds="auto")
    assert [rows[0] for rows in sides_of(prepared)] == [0, 160, 200]
    assert (list(prepared.folds[0].schema.inputs), len(prepared.folds)) == (["x"], 1)


@pytest.mark.parametrize(
    "flag",
    [
        {"is_test": (ROW >= 200).astype(int)},
        {"isTrain": ROW < 200},
        {"test_set": ROW >= 200},
        {"in_train": np.where(ROW < 200, "T", "F")},
        {"is_holdout": ROW >= 200},
    ],
    ids=" ".join,
)
def test_a_flag_may_name_the_test_rows(prepare, flag):
    prepared = prepare(pl.DataFrame({"row": ROW} | flag | PLAIN), meta="row")
    assert list(sides_of(prepared)[2]) == list(ROW[200:])
    assert list(prepared.folds[0].schema.inputs) == ["x"]
    assert planned({"test": ROW >= 200} | PLAIN) == ["random"]


def test_files_that_are_named_for_the_splits_are_the_split(prepare, tmp_path):
    table, folder = pl.DataFrame({"row": ROW, "patient": CODES} | PANEL), tmp_path / "parts"
    (folder / "train").mkdir(parents=True)
    table[:200].write_csv(folder / "train" / "part-0.csv")
    table[200:].write_csv(folder / "visits_test.csv")
    for folds in (1, "auto"):
        train, validation, test = sides_of(prepare(folder, meta="row", folds=folds))
        assert list(test) == list(ROW[200:])
        assert not set(WHO[train]) & set(WHO[validation])
    (folder / "visits_test.csv").rename(folder / "visits.csv")
    assert prepare(folder, meta="row").summary["split"]["kind"] == "group"
    table[:8].write_csv(folder / "test.csv")
    with pytest.raises(
        DataError, match=r"named for the splits, except visits\.csv.*--split random"
    ):
        prepare(folder)


def test_a_test_file_beside_others_is_not_joined_unasked(prepare, tmp_path):
    table, folder = pl.DataFrame(PLAIN), tmp_path / "parts"
    folder.mkdir()
    table[:200].write_csv(folder / "data.csv")
    table[200:].write_csv(folder / "test.csv")
    with pytest.raises(DataError, match=r"except data\.csv.*--split random"):
        prepare(folder)
    assert len(prepare(folder, split="random").folds[0].test) == 36


def test_the_tables_own_split_goes_before_its_subjects(prepare):
    prepared = prepare({"set": SIDES, "patient": ROW % 30} | PLAIN)
    assert len(prepared.folds[0].test) == 40
    assert "the score is that on known subjects" in " ".join(prepared.notices)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"split": ROW // 200}, r"\{column: split, test: \[1\]\}"),
        ({"part": [*SIDES[:-1], "unused"]}, "'unused' is not train, validation or test"),
        ({"Usage": ["Training", "PublicTest"] * 120}, "'PublicTest' is not train"),
        ({"first": SIDES, "second": SIDES[::-1]}, "--split column=COLUMN"),
    ],
)
def test_unclear_split_names_are_asked_about(columns, message):
    with pytest.raises(DataError, match=message):
        planned(columns | PLAIN)


def test_a_train_among_vehicles_names_no_split():
    assert planned({"mode": ["train", "bus", "car"] * 80} | PLAIN) == ["random"]


@pytest.mark.parametrize(
    "columns", [{"patient": CODES}, {"when": DAYS}, {"split": SIDES}], ids=" ".join
)
def test_random_and_the_earlier_rules_ignore_what_the_table_shows(columns):
    table = pl.DataFrame(columns | PLAIN)
    assert planned(table, split="random") == ["random"]
    with Spool() as spool:
        assert (
            survey(DataSpec(labels="y").under(3), table, Code(), spool, silent).plan.kind
            == "random"
        )


@pytest.mark.parametrize("settings", [{"inputs": "x"}, {"meta": "which"}], ids=" ".join)
@pytest.mark.parametrize(
    ("values", "kind"),
    [(SIDES, "named"), (DAYS, "time"), (DAYS.dt.strftime("%-m/%-d/%Y"), "time")],
    ids=["sides", "dates", "month first"],
)
def test_a_column_that_is_no_input_decides_the_split_under_any_name(
    tmp_path, settings, values, kind
):
    table = pl.DataFrame({"which": values} | PLAIN)
    table.write_csv(tmp_path / "table.csv")
    table.write_parquet(tmp_path / "table.parquet")
    for source in (table, tmp_path / "table.csv", tmp_path / "table.parquet"):
        assert planned(source, **settings)[0] == kind


@pytest.mark.parametrize("split", [{"group": "site"}, {"time": "row"}])
def test_given_groups_or_times_keep_the_tables_test_rows_if_they_can(prepare, split):
    columns = {"row": ROW, "site": WHO} | PLAIN
    sides = np.repeat(["train", "test"], [160, 80])
    prepared = prepare(columns | {"part": sides}, meta="row", split=split, final=True)
    train, validation, test = sides_of(prepared)
    assert (list(test), prepared.final) == (list(ROW[160:]), None)
    assert "time" in split or not set(WHO[train]) & set(WHO[validation])
    assert "group" in split or train.max() < validation.min()

    prepared = prepare(columns | {"part": sides[SHUFFLE]}, meta="row", split=split)
    assert prepared.summary["split"]["kind"] in split
    assert "own split is at odds with that" in prepared.summary["split"]["reason"]


@pytest.mark.parametrize(
    "columns",
    [{"which": np.repeat(["train", "test"], [200, 40])}, {"patient": CODES}, *TIMES.values()],
    ids=["sides", "subjects", *TIMES],
)
def test_the_settings_that_init_prints_give_the_same_split(columns):
    table = pl.DataFrame(columns | {"row": ROW} | PANEL)
    spec = DataSpec(labels="y", meta="row")
    written = DataSpec.model_validate(infer(spec, source=table, code=Code())[0].model_dump())
    one, other = (
        cache.prepare(each, source=table, code=Code(), folds="auto", meta=True)
        for each in (spec, written)
    )
    assert one.summary["split"]["kind"] != "random"
    assert one.fingerprint == other.fingerprint


@pytest.mark.parametrize(
    ("columns", "rows"),
    [({"patient": CODES}, ROWS), ({"when": DAYS}, ROWS), ({}, ROWS), ({"split": SIDES}, None)],
    ids=["group", "time", "random", "named"],
)
def test_the_final_fit_gets_all_rows_unless_the_table_names_its_test_rows(prepare, columns, rows):
    final = prepare(pl.DataFrame(columns | PANEL), folds="auto", final=True).final
    assert (final and len(final.fold.train)) == rows


@pytest.mark.parametrize("name", ["odd", "patient_id", "date", "split", "month"])
@pytest.mark.parametrize(
    "cell",
    [pl.struct("x"), pl.concat_list("x"), pl.lit(b"\xff"), pl.duration(days=1), pl.lit(None)],
    ids=["struct", "list", "bytes", "duration", "empty"],
)
def test_a_column_that_is_no_input_may_hold_anything(name, cell):
    table = pl.DataFrame(PLAIN | {"day": ROW % 7}).with_columns(cell.alias(name))
    assert planned(table, inputs="x") == planned(table, meta=name) == ["random"]


@pytest.mark.parametrize(("spelling", "kind"), [("%Y%m%d", "date"), ("%Y%m", "number")])
def test_a_new_year_among_dates_in_digits_is_no_wild_value(prepare, spelling, kind):
    days = pl.Series(np.datetime64("2023-05-20") + ROW).dt.strftime(spelling).cast(pl.Int64)
    prepared = prepare(pl.DataFrame({"date": days.scatter(5, None)} | PLAIN))
    assert prepared.summary["split"]["kind"] == "time"
    assert prepared.folds[0].schema["date"].type == kind
    assert prepared.warnings == []


def test_a_log_is_split_by_time_if_its_label_follows_the_time_and_not_the_subject(prepare):
    log, trend = {"date": DAYS, "customer_id": WHO[SHUFFLE], "x": X}, ROW / 50
    assert planned(log | {"y": trend + NOISE / 2}) == ["time", "date"]
    assert planned(log | {"y": NOISE}) == ["group", "customer_id"]
    both = prepare(pl.DataFrame(log | {"y": trend + EFFECT[SHUFFLE]})).summary["split"]
    assert both["kind"] == "group"
    assert both["reason"].endswith("For later rows, give --split time=date.")


def test_two_spellings_of_an_id_are_one_subject(prepare):
    ids = np.where(ROW % 2, CODES, np.char.lower(CODES))
    assert "the 30 subjects" in prepare({"patient": ids} | PANEL).summary["split"]["reason"]


def test_a_bare_train_flag_and_a_step_decide_the_split(prepare):
    assert prepare({"train": ROW % 4 > 0} | PLAIN).summary["rows"]["test"] == 60
    assert planned({"step": ROW // 2} | PLAIN) == ["time", "step"]


def test_an_earlier_run_keeps_reading_a_flag_as_the_codes_of_splits():
    spec = DataSpec(labels="y", split={"column": "is_test"})
    table = pl.DataFrame({"is_test": ROW // 200} | PLAIN)
    for rules, side in ((spec, "test"), (spec.under(3), "validation")):
        assert cache.prepare(rules, source=table, code=Code()).summary["rows"][side] == 40
