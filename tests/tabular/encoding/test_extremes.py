import numpy as np
import pytest

from feedline.common.usercode import Code
from feedline.errors import DataError
from feedline.tabular.encoding import cache
from feedline.tabular.encoding.spec import DataSpec

ROWS = 500
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, ROWS))
AMOUNTS = RNG.gamma(2, 1, ROWS).round(1)


def with_value(values, value, rows):
    return np.where(np.arange(ROWS) % (ROWS // rows) == 1, value, values)


@pytest.mark.parametrize(
    ("values", "code", "rows"),
    [
        (AMOUNTS, -200, 100),
        (AMOUNTS * 150, -200, 100),
        (AMOUNTS, 9999, 1),
        (NOISE, 500, 5),
        (RNG.integers(0, 2, ROWS), -9, 50),
    ],
    ids=["far below", "below a wide range", "nines", "any far value", "among two classes"],
)
def test_a_label_with_a_code_needs_the_setting_that_decides_it(prepare, values, code, rows):
    columns = {"x": X, "y": with_value(values, code, rows)}
    message = rf"'y' is {code} in {rows} row.*read.missing to \[{code}\].*not_missing to \[{code}\]"
    with pytest.raises(DataError, match=message):
        prepare(columns)
    assert prepare(columns, read={"missing": code}).summary["unlabelled"] == rows
    assert prepare(columns, read={"not_missing": code}).summary["unlabelled"] == 0


@pytest.mark.parametrize(
    "label",
    [
        with_value(NOISE + 1000, 0, 100),
        np.minimum(AMOUNTS * 200, 999),
        np.maximum(NOISE * 10, -10),
        RNG.choice([0, 1, 5], ROWS),
    ],
    ids=["zero or large", "capped", "with a floor", "few values"],
)
def test_a_measured_label_is_accepted(prepare, label):
    assert prepare({"x": X, "y": label}).summary["unlabelled"] == 0


def test_a_code_in_an_input_stays_and_gets_a_notice(prepare):
    prepared = prepare({"x": with_value(X, -999, 25), "y": NOISE})
    assert prepared.notices[0].startswith("'x' is -999 in 25 row(s), and otherwise between")
    assert prepared.warnings == []


@pytest.mark.parametrize("side", ["train", "validation"])
@pytest.mark.parametrize("wild", [5000.5, -5000.5])
def test_a_wild_value_is_bounded_and_named_on_either_side(prepare, side, wild):
    sides = ["train", side, *["train"] * 398, *["validation"] * 100]
    columns = {"x": with_value(X, wild, 1), "y": NOISE, "side": sides}
    prepared = prepare(columns, split={"column": "side"})
    (warning,) = prepared.warnings
    assert "1 value(s) lie far outside" in warning
    assert prepared.encoders[0].saved.encoders["x"].scale == pytest.approx(1, abs=0.1)
    assert abs(prepared.folds[0].train["x"]).max() < 6


def test_long_tails_and_sparse_columns_get_no_warning(prepare):
    random = np.random.default_rng(1)
    columns = {f"tail{n}": random.lognormal(0, 1.5, ROWS) for n in range(10)}
    for n in range(10):
        columns[f"ink{n}"] = random.integers(1, 17, ROWS) * (random.random(ROWS) < 0.004)
    assert prepare(columns | {"y": NOISE}, folds=5).warnings == []


@pytest.mark.filterwarnings("error")
def test_new_rows_get_a_warning_if_most_are_bounded(prepare):
    (encoders,) = prepare({"kg": X * 10 + 70, "y": NOISE}).encoders
    encoders.transform({"kg": [*X[:20] * 10 + 70, 150]})
    with pytest.warns(UserWarning, match="19 in 'kg'.*another unit"):
        encoders.transform({"kg": (X[:20] * 10 + 70) * 2.5})


def test_version_3_takes_codes_and_wild_values_as_measured(write):
    path = write({"x": with_value(X, 5000.5, 1), "y": with_value(AMOUNTS, -200, 100)})
    prepared = cache.prepare(DataSpec(labels="y").under(3), source=path, code=Code(), folds=2)
    assert max(each.saved.encoders["x"].scale for each in prepared.encoders) > 100


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("label", ["y", "shop"])
def test_a_row_of_totals_is_refused(prepare, streaming, label, first):
    streaming()
    x, y = np.random.default_rng(0).gamma(2, 5, (2, 60)).round(2)
    rows = [*zip(["north", "south"] * 30, x, x[::-1], y, strict=True)]
    totals = [("Total", round(x.sum(), 1), round(x.sum(), 2), round(y.sum(), 2))]

    def table(rows):
        return dict(zip(["shop", "a", "b", "y"], zip(*rows, strict=True), strict=True))

    with pytest.raises(DataError, match=f"line {2 if first else 62} is a row of totals"):
        prepare(table(totals + rows if first else rows + totals), labels=label)
    assert sum(prepare(table(rows), labels=label).summary["rows"].values()) == 60
