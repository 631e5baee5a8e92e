from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from feedline.common.usercode import Code
from feedline.data.loader.ranks import CPU
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.tabular.encoding.encoders.direct import DirectEncoder
from feedline.tabular.encoding.predictions import predict_encoded, predict_frames
from feedline.tabular.encoding.reading.frames import as_frame
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.network import Network

INPUTS = {
    "x": "number",
    "flag": "number",
    "rank": "rank",
    "^colour$": "category",
    "code": "category",
    "day": "date",
    "us": "date",
    "stamp": {"type": "date", "format": "%Y%m%d"},
    "vector": "vector",
    "dna": "sequence",
}
MOMENTS = st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1))
NUMBERS = [
    st.integers(-(2**70), 2**70) | st.just(-999),
    st.floats(-50, 50),
    st.sampled_from(["7", "-0", "007", " 3 ", "-999", "NA", "None", "", "\xa012"]),
    st.booleans(),
    st.sampled_from(["yes", "N", "TRUE", "?"]),
]
PLAIN = {
    **dict.fromkeys(["x", "flag", "rank"], NUMBERS),
    "^colour$": [st.sampled_from(["red", " red", "rare3", "e\u0301", "NA", "None"]), st.text()],
    "code": [st.integers(0, 4), st.sampled_from([1.0, 2.5, -0.0, 1e22]), st.booleans()],
    "day": [
        st.dates(),
        MOMENTS,
        MOMENTS.map(lambda moment: moment.replace(tzinfo=UTC)),
        st.dates().map(str),
        st.builds("{}{}".format, MOMENTS, st.sampled_from(["", "Z", "+05:30", "-08:00"])),
        MOMENTS.map(lambda moment: moment.isoformat(timespec="minutes")),
        st.builds(format, MOMENTS, st.sampled_from(["%d %b %y", "%a, %B %d, %Y %I:%M:%S,%f %p"])),
    ],
    "us": [st.builds(format, MOMENTS, st.sampled_from(["%m/%d/%Y", "%m.%d.%y %H:%M", "%Y-%m-%d"]))],
    "stamp": [st.sampled_from(["20240229", 19991231, "NA"])],
    "vector": [st.lists(st.floats(-9, 9) | st.integers(0, 3) | st.none(), min_size=2, max_size=2)],
    "dna": [st.text("ACGTacgtN\xe9", max_size=4)],
    "id": [st.text(), st.integers(0, 9), st.dates()],
}
"""Each column has the kinds of values that the shortcut must take."""
ODD = st.one_of(
    st.sampled_from(["1.234", "1,234", "0.5", "0,5", "5%", "1e3", "inf", "\x1f1", "[1, 2]"]),
    st.sampled_from(["2023-02-30", "2024-01-01 24:00", "2024-01-01 10:00:60", "01/02/2024"]),
    st.floats(),
    st.text(max_size=6),
    st.timedeltas(),
    st.lists(st.floats(), max_size=3),
    *(kind for kinds in PLAIN.values() for kind in kinds),
)


@st.composite
def records(draw, odd):
    rows = draw(st.integers(1, 3))
    kinds = {name: draw(st.sampled_from(own)) for name, own in PLAIN.items()}
    if odd:
        name = draw(st.sampled_from(list(PLAIN)))
        kinds[name] = draw(st.sampled_from([ODD, ODD | kinds[name]]))
    if draw(st.booleans()):
        del kinds["id"]
    return [{name: draw(kind | st.none()) for name, kind in kinds.items()} for _ in range(rows)]


@pytest.fixture(params=[{}, {"missing": ["-999"], "infinity": "missing", "decimal": ","}])
def folds(request, prepare, labelled):
    """The encoders of three folds, whose matrices differ in width."""
    random = np.random.default_rng(0)
    columns = labelled(
        id=list(range(60)),
        x=[None, *random.normal(0, 5, 59)],
        flag=[True, False, False] * 20,
        rank=random.normal(0, 20, 60),
        code=[0, 1, 2, None] * 15,
        day=[date(2020, 1 + row % 12, 1) if row % 7 else None for row in range(60)],
        us=["1/31/2020", "2/1/2020"] * 30,
        stamp=["20240101", "20230615"] * 30,
        vector=[None, *random.normal(size=(59, 2)).tolist()],
        dna=["ACGT", "GG", None] * 20,
        **{"^colour$": ["red", "\xe9"] * 25 + [f"rare{row}" for row in range(10)]},
    )
    found = prepare(pl.DataFrame(columns), inputs=INPUTS, meta="id", folds=3, read=request.param)
    assert len({encoders.schema.in_features for encoders in found.encoders}) > 1
    return found.encoders


def assert_same_as_staged(folds, frame, direct):
    def answers(matrices):
        given.append([np.array(matrix) for matrix in matrices])
        return {"y": np.tile([0.25, 0.75], (len(frame), 1))}

    def staged(tables):
        config, dist = TrialConfig(epochs=1, batch_size=1), DistributedContext(CPU)
        matrices = torch.zeros(direct.matrices.shape)
        for matrix, encoders, table in zip(matrices, folds, tables, strict=True):
            (own,) = Network(config, encoders.schema, Code(), dist).arguments(table).values()
            matrix[:, : own.shape[1]] = own
        return answers(matrices.numpy())

    given, notices, expected = [], [], []
    result = predict_encoded(folds[0], direct, answers, notices.append)
    (reference,) = predict_frames(folds, frame, staged, notice=expected.append)
    np.testing.assert_array_equal(*given, strict=True)
    assert result.schema == reference.schema
    assert result.equals(reference)
    assert notices == expected


@pytest.mark.parametrize("odd", [False, True])
@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
@pytest.mark.slow
def test_it_gives_exactly_what_staging_gives_or_nothing(folds, odd, data):
    frame = as_frame(data.draw(records(odd)))
    direct = DirectEncoder([encoders.saved for encoders in folds]).encode(frame)
    assert direct or odd
    if direct:
        assert_same_as_staged(folds, frame, direct)


@pytest.mark.parametrize(
    ("column", "cells", "taken"),
    [
        ("us", ["1/2/2020", None], True),
        ("us", ["1/2/2020", "13/2/2020"], False),  # These rows settle their own order.
        ("us", ["2/30/2020"], False),
        ("day", ["1/2/2020"], False),
        ("day", ["2020-13-01"], False),
        ("day", ["2020-01-01 24:00:60 GMT-0130"], True),
    ],
)
def test_a_date_is_taken_if_the_training_file_settles_it(folds, column, cells, taken):
    frame = as_frame([dict.fromkeys(INPUTS) | {column: cell} for cell in cells])
    direct = DirectEncoder([encoders.saved for encoders in folds]).encode(frame)
    assert bool(direct) == taken
    if direct:
        assert_same_as_staged(folds, frame, direct)


@pytest.mark.parametrize(("trained", "expected"), [("0.5", 1.25), ("0,5", None)])
def test_a_point_is_plain_unless_the_training_file_has_commas(prepare, trained, expected):
    text = pl.DataFrame({"x": [trained, "2000"] * 10, "y": ["a", "b"] * 10}).write_csv(
        separator=";"
    )
    (encoders,) = prepare(text, inputs={"x": {"type": "number", "standardize": False}}).encoders
    direct = DirectEncoder([encoders.saved]).encode(pl.DataFrame({"x": ["1.250"]}))
    assert (direct and direct.matrices.item()) == expected


@pytest.mark.parametrize(
    "columns",
    [{"2": [1]}, {"1": [1], " 1": [2]}, {"1": [1]}, {"1": [], "2": []}],
    ids=["lacking", "duplicate", "shifted", "empty"],
)
def test_a_frame_that_staging_refuses_is_left_to_it(prepare, columns):
    text = "".join(f"{row / 8},{row % 3},{row % 2}\n" for row in range(20))
    (encoders,) = prepare(text, labels="3", inputs=["1"]).encoders
    encoder = DirectEncoder([encoders.saved])
    assert encoder.encode(pl.DataFrame({"1": [1], "2": [1]}))
    assert encoder.encode(pl.DataFrame(columns)) is None
