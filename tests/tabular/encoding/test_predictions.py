import numpy as np
import polars as pl
import pytest

from feedline.errors import DataError
from feedline.tabular.encoding.output import write_predictions
from feedline.tabular.encoding.predictions import Remark, predict_frames

PLAIN = {"type": "number", "standardize": False}
TRAINING = {
    "id": [f"{row:03}" for row in range(20)],
    "x": [0.25, 0.75] * 10,
    "code": ["01", "02"] * 10,
    "y": ["No", "Yes"] * 10,
}


def model(tables):
    x = tables[0]["x"]
    return {"y": np.stack([1 - x, x], axis=1), "z": x * 100}


@pytest.fixture
def predict(prepare, write):
    def predict(source, training=TRAINING, notice=None, **settings):
        settings = {"inputs": {"x": PLAIN, "code": "category"}, "meta": "id"} | settings
        encoders = prepare(training, **settings).encoders
        source = write(source, "new.csv") if isinstance(source, str | bytes) else source
        return pl.concat(predict_frames(encoders, source, model, notice=notice))

    return predict


def test_each_row_gets_its_meta_columns_label_and_probabilities(predict):
    assert predict("code,extra,x,id\n01,a,0.25,007\n02,b,1,NA\n").to_dicts() == [
        {"id": "007", "y": "No", "y_No": 0.75, "y_Yes": 0.25},
        {"id": "NA", "y": "Yes", "y_No": 0, "y_Yes": 1},
    ]


def test_rows_stay_in_order_across_chunks_with_or_without_labels(predict, streaming):
    streaming()
    rows = "".join(f"{row},{row / 128},01,{['', 'Maybe'][row % 2]}\n" for row in range(128))
    frame = predict("id,x,code,y\n" + rows, folds=2)
    assert frame["id"].to_list() == list(map(str, range(128)))
    assert frame["y_Yes"].to_list() == [row / 128 for row in range(128)]


def test_a_frame_keeps_its_meta_types_and_whole_classes_are_integers(predict):
    training = TRAINING | {"y": [0, 1] * 10, "z": np.arange(20) / 3}
    frame = predict(
        pl.DataFrame({"id": [5], "x": [1], "code": ["01"]}), training, labels=["y", "z"]
    )
    assert frame.to_dicts() == [{"id": 5, "y": 1, "y_0": 0, "y_1": 1, "z": 100}]


def test_a_file_in_another_dialect_is_read_with_the_training_types(predict):
    notices = []
    new = "Export\r\nx;code;id\r\n0,5;01;é\r\n".encode("utf-16")
    frame = predict(new, notice=notices.append, read={"separator": ",", "header_line": 1})
    assert (frame.row(0), notices) == (("é", "No", 0.5, 0.5), [])


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        ("0,5", "x;code\n1,250;01\n", 1.25),
        ("0.5", "x;code\n1,250;01\n", 1250),
        ("0,5", "x;code\n1.250;01\n", 1250),
        ("0,5", "x\tcode\n1,250\t01\n", 1.25),
        ("0,5", "x,code\n1.250,01\n", 1.25),
    ],
)
def test_the_training_file_decides_what_a_new_one_leaves_open(predict, trained, new, expected):
    training = pl.DataFrame(TRAINING | {"x": [trained, "2000"] * 10}).write_csv(separator=";")
    assert predict(new, training)["y_Yes"].item() == expected


def test_wild_values_are_bounded_and_counted_in_one_warning(predict):
    notices = []
    frame = predict("id,x,code\na,1e9,01\nb,-1e9,01\nc,0.75,01\n", notice=notices.append)
    assert frame["y_Yes"].to_list() == [1.25, -0.25, 0.75]
    assert [text[:26] for text in notices] == ["2 value(s) lie far outside"]


def test_the_model_answers_for_a_bounded_number_of_rows_at_a_time(prepare):
    encoders = prepare(TRAINING, inputs={"x": PLAIN}, meta="id").encoders
    frames = list(predict_frames(encoders, TRAINING, model, rows=8))
    assert list(map(len, frames)) == [8, 8, 4]
    assert pl.concat(frames)["id", "y_Yes"].rows() == [
        *zip(TRAINING["id"], TRAINING["x"], strict=True)
    ]


def test_a_training_file_with_another_separator_makes_no_thousands(predict):
    with pytest.raises(DataError, match="'1,250' is ambiguous"):
        predict("x;code\n1,250;01\n")


@pytest.mark.parametrize("chunk_bytes", [8, 1 << 20])
def test_empty_rows_keep_their_place_unless_they_are_the_last(predict, streaming, chunk_bytes):
    streaming(chunk_bytes)
    notices, gap = [], ",,\n" * 5
    frame = predict(f"id,x,code\n,,\na,1,01\n{gap}\nb,0,02\n{gap}", notice=notices.append)
    assert frame["y_Yes"].to_list() == [0.5, 1, *[0.5] * 5, 0]
    assert notices == ["Skipped 5 row(s) of new.csv in which all cells are empty."]
    assert isinstance(notices[0], Remark)


def test_a_blank_line_is_a_row_if_there_is_one_column(predict):
    assert predict("x\n1\n\n\n0\n\n", inputs={"x": PLAIN})["y_Yes"].to_list() == [1, 0.5, 0.5, 0]


def test_a_saved_index_and_a_rare_unseen_category_are_no_reason_to_warn(predict):
    notices, rows = [], "".join(f"{n},a,1,0{1 if n else 3}\n" for n in range(200))
    predict(f",id,x,code\n{rows}", notice=notices.append)
    assert notices == ["'code' has 1 row(s) with a category that is unseen in training."]
    assert isinstance(notices[0], Remark)


def test_a_sequence_without_a_label_in_the_training_file_can_be_predicted(prepare, write):
    path = write({"s": ["ACGTACGT"] * 20 + ["ACGTACGTAA"], "y": [*TRAINING["y"], ""]})
    (encoders,) = prepare(path).encoders
    assert encoders.schema["s"].shape == (10, 4)
    assert len(encoders.transform(path)) == 21


@pytest.mark.parametrize("header", ["", "id,x,code,y\n"])
def test_a_run_without_a_header_predicts_files_with_and_without_one(predict, header):
    training = pl.DataFrame(TRAINING).write_csv(include_header=False)
    frame = predict(header + "a,1,01,\n", training, read={"names": list(TRAINING)})
    assert frame["y"].to_list() == ["Yes"]


def test_unseen_categories_and_absent_meta_columns_are_told(predict):
    notices = []
    predict("x,code\n1,03\n1,04\n1,\n1,01\n", notice=notices.append)
    assert notices == [
        "new.csv has no meta column 'id' to carry along.",
        "'code' has 2 row(s) with a category that is unseen in training.",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,Code\n1,01\n", "no column 'code', which the model takes .* Did you mean 'Code'"),
        ("x,code\n1,01\nhigh,01\n", "new.csv, line 3, column 'x': 'high' is not a number"),
        ("x,code\n", "no rows"),
    ],
)
def test_rows_that_the_model_cannot_take_are_refused(predict, content, message):
    with pytest.raises(DataError, match=message):
        predict(content)


def test_a_probability_does_not_replace_a_meta_column(predict):
    frame = predict("x,code,y_No\n1,01,mine\n", TRAINING | {"y_No": ["a"] * 20}, meta="y_No")
    assert frame.to_dicts() == [{"y_No": "mine", "y": "Yes", "y_No_": 0, "y_Yes": 1}]


@pytest.mark.parametrize("as_frame", [False, True])
def test_names_that_look_like_patterns_are_names(prepare, write, tmp_path, as_frame):
    columns = {"^id.*$": ["=a"] * 20, "*": ["u", "v"] * 10, "x": [1.0] * 20, "^y$": TRAINING["y"]}
    source = pl.DataFrame(columns) if as_frame else write(columns)
    encoders = prepare(source, labels="^y$", meta="^id.*$").encoders
    frames = predict_frames(encoders, source, lambda tables: {"^y$": np.tile([0.0, 1], (20, 1))})
    write_predictions(frames, tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[:2] == ["^id.*$,^y$,^y$_No,^y$_Yes", "'=a,Yes,0.0,1.0"]
