import numpy as np
import pytest

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 400))
Y = (X + NOISE > 0).astype(int)


def test_honest_data_gets_no_warning(prepare):
    assert prepare({"x": X, "kind": RNG.choice(list("abc"), 400), "y": Y}).warnings == []


def test_a_rare_class_does_not_make_every_input_a_leak(prepare):
    assert prepare({"x": X, "y": [1] * 4 + [0] * 396}).warnings == []


def test_identical_rows_in_training_and_validation_are_counted(prepare):
    rows = [*range(400), 0, 1, 2]
    columns = {"x": X[rows], "y": Y[rows], "side": [0] * 383 + [1] * 20}
    (warning,) = prepare(columns, split={"column": "side"}).warnings
    assert warning.startswith("3 of 20 validation rows (15.0%) are copies")


def test_copies_that_stay_together_are_no_leak(prepare):
    rows = np.repeat(np.arange(100), 4)
    assert prepare({"x": X[rows], "y": Y[rows], "g": rows}, split={"group": "g"}).warnings == []


def test_a_subjects_trait_is_no_leak_if_the_subjects_are_held_out(prepare):
    who = np.arange(400) // 8
    columns = {"patient": who, "height": X[who], "pulse": NOISE, "y": Y[who]}
    assert prepare(columns).warnings == []
    assert "'height' alone" in prepare(columns, split="random").warnings[-1]
    (warning,) = prepare(columns | {"dose": 10 * Y[who] + NOISE}).warnings
    assert warning.startswith("The input 'dose' alone")


def test_a_trend_is_no_leak_if_the_latest_rows_are_held_out(prepare):
    days = (np.datetime64("2020-01-01") + np.arange(400)).astype(str)
    columns = {"date": days, "x": X, "y": np.arange(400) + NOISE}
    assert prepare(columns).warnings == []
    (warning,) = prepare(columns, split="random").warnings
    assert warning.startswith("The input 'date' alone")


@pytest.mark.parametrize(
    ("leak", "label"),
    [
        (np.array(["kept", "refunded"])[Y], Y),
        (Y * 10 + NOISE, Y),
        (np.where(Y, NOISE.astype(str), ""), Y),
        (np.exp(NOISE), NOISE),
    ],
    ids=["a category", "a number", "being missing", "a function of a number"],
)
def test_an_input_that_gives_the_label_away_is_named(prepare, leak, label):
    (warning,) = prepare({"x": X, "leak": leak, "y": label}).warnings
    assert warning.startswith("The input 'leak' alone gives the label 'y' away")


def test_an_input_that_only_one_class_has_is_named(prepare):
    row = np.arange(400)
    columns = {"x": X, "y": row % 2}
    (warning,) = prepare(columns | {"refund": row % 2 * (row % 32 > 1) * (5 + X)}).warnings
    assert warning.startswith("The input 'refund' alone")
    assert prepare(columns | {"symptom": row % 2 * (row % 8 > 1)}).warnings == []
