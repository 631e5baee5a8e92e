import pytest
import torch

from feedline.common.usercode import Code
from feedline.errors import ExperimentError, ModelError
from feedline.tabular.encoding.schema import Input, Label, Schema
from feedline.tabular.training.augment import Augmentation

LENGTH = 8


class Draws:
    """Seeded draws for `rows` of a longer batch, so that a test can hand a batch over in parts."""

    def __init__(self, rows=None, total=None):
        self.generator, self.rows, self.total = torch.Generator().manual_seed(0), rows, total

    def draw(self, function, shape):
        drawn = function(self.total or shape[0], *shape[1:], generator=self.generator)
        return drawn[self.rows or slice(None)]

    def normal(self, shape):
        return self.draw(torch.randn, shape)

    def uniform(self, shape):
        return self.draw(torch.rand, shape)


def augmentation(steps, alphabet="ACGT", root=None):
    inputs = [
        Input("dna", "sequence", "sequence", (LENGTH, len(alphabet)), "dna?", alphabet=alphabet),
        Input("age", "number", "number", (), "age?"),
        Input("city", "category", "category", (), "city?", classes=("Oslo", "Rome")),
        Input("spectrum", "vector", "vector", (3,), "spectrum?"),
        Input("day", "date", "vector", (3,), "day?"),
    ]
    schema = Schema({i.name: i for i in inputs}, {"price": Label("price", "number", "price?")})
    return Augmentation(steps, schema, Code(root) if root else Code())


def batch_of(texts, alphabet="ACGT"):
    """An empty text stands for a row in which every value is missing."""
    missing = torch.tensor([not text for text in texts])
    present = (~missing).float()
    codes = [[alphabet.find(letter) + 1 for letter in text.ljust(LENGTH)] for text in texts]
    return {
        "dna": torch.tensor(codes, dtype=torch.uint8),
        "dna_lengths": torch.tensor([len(text) for text in texts]),
        "age": present,
        "city": 3 * present.int(),
        "spectrum": present.outer(torch.ones(3)),
        "day": present.outer(torch.ones(3)),
        **{f"{name}?": missing for name in ["dna", "age", "city", "spectrum", "day"]},
    }


def texts_of(batch, alphabet="ACGT"):
    rows = list(zip(batch["dna"].tolist(), batch["dna_lengths"].tolist(), strict=True))
    assert not any(any(codes[length:]) for codes, length in rows), "padding must stay zero"
    return ["".join(f"?{alphabet}"[code] for code in codes[:length]) for codes, length in rows]


def train(column, step, texts, **options):
    batch = batch_of(texts, options.get("alphabet", "ACGT"))
    return augmentation({column: [step]}, **options).train(batch, Draws())


EVERYTHING = {
    "dna": [
        {"name": "reverse_complement"},
        {"name": "crop", "length": 5, "std": 2},
        {"name": "mask", "probability": 0.2},
    ],
    "age": [{"name": "mask", "probability": 0.3}, {"name": "noise", "std": 0.1}],
    "city": [{"name": "mask", "probability": 0.5}],
    "spectrum": [{"name": "noise", "std": 1}, {"name": "mask", "probability": 0.5}],
}
TEXTS = ["AACGTTTC", "ACG", "", "GGATC?A"] * 10


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("column", ["age", "spectrum"])
def test_noise_has_the_given_spread_and_leaves_missing_rows_alone(column):
    values = train(column, {"name": "noise", "std": 0.5}, ["A", ""] * 2000)[column]
    assert values[::2].mean() == pytest.approx(1, abs=0.03)
    assert values[::2].std() == pytest.approx(0.5, abs=0.03)
    assert not values[1::2].any()


@pytest.mark.parametrize("probability", [0, 0.25, 1])
def test_mask_makes_that_share_of_letters_unknown(probability):
    texts = texts_of(train("dna", {"name": "mask", "probability": probability}, ["ACGTA"] * 1000))
    assert {len(text) for text in texts} == {5}
    assert "".join(texts).count("?") / 5000 == pytest.approx(probability, rel=0.1)


@pytest.mark.parametrize("column", ["age", "city", "day"])
def test_a_masked_value_is_marked_missing(column):
    batch = train(column, {"name": "mask", "probability": 0.5}, ["A", ""] * 100)
    values, missing = batch[column].view(200, -1), batch[f"{column}?"]
    assert 30 < missing[::2].sum() < 70
    assert missing[1::2].all()
    assert_equal(values == 0, missing[:, None].expand_as(values))


def test_mask_hides_the_entries_of_a_vector_one_by_one():
    batch = train("spectrum", {"name": "mask", "probability": 0.5}, ["A"] * 100)
    assert set(batch["spectrum"].sum(dim=1).tolist()) == {0, 1, 2, 3}
    assert not batch["spectrum?"].any()


@pytest.mark.parametrize(
    ("alphabet", "texts", "expected"),
    [
        ("ACGT", ["AACGTTTC", "AC?", "", "G"], ["GAAACGTT", "?GT", "", "C"]),
        ("UGCA", ["AAUG"], ["CAUU"]),
        ("acgtn-", ["aan-c"], ["g-ntt"]),
        ("ACGTRYD", ["ARD"], ["?YT"]),
    ],
)
def test_reverse_complement_turns_each_row_within_its_length(alphabet, texts, expected):
    step = {"name": "reverse_complement", "probability": 1}
    assert texts_of(train("dna", step, texts, alphabet=alphabet), alphabet) == expected


def test_reverse_complement_turns_the_given_share_of_rows():
    texts = texts_of(train("dna", {"name": "reverse_complement", "probability": 0.2}, ["AC"] * 999))
    assert set(texts) == {"AC", "GT"}
    assert 160 < texts.count("GT") < 240


@pytest.mark.parametrize("alphabet", ["ACDEFGHIKLMNPQRSTVWY", "ACG", "ACGTU"])
def test_reverse_complement_refuses_other_alphabets(alphabet):
    with pytest.raises(ExperimentError, match=r"train\.augment\.dna: .* needs DNA or RNA"):
        augmentation({"dna": [{"name": "reverse_complement"}]}, alphabet)


def test_evaluation_only_crops_at_the_centre_of_each_row():
    every = augmentation(EVERYTHING, "ACGTRYKM")
    batch = batch_of(["ACGTRYKM", "ACGTRYK", "ACG", ""], "ACGTRYKM")
    result = every.evaluate(batch)
    assert texts_of(result, "ACGTRYKM") == ["CGTRY", "CGTRY", "ACG", ""]
    assert all(result[name] is batch[name] for name in batch.keys() - {"dna", "dna_lengths"})
    assert every.schema["dna"].shape == (5, 8)


def test_crop_is_spread_around_the_centre_and_stays_inside_each_row():
    def cropped(text, std):
        step = {"name": "crop", "length": 2, "std": std}
        return texts_of(train("dna", step, [text] * 2000, alphabet="01234567"), "01234567")

    starts = torch.tensor([float(text[0]) for text in cropped("01234567", 1)])
    assert (starts.mean(), starts.std()) == pytest.approx((3, 1.04), abs=0.06)
    assert set(cropped("01234567", 0)) == {"34"}
    assert set(cropped("0123", 3)) == {"01", "12", "23"}
    assert set(cropped("0123", 1e30)) == {"01", "23"}
    assert set(cropped("7", 3)) == {"7"}


def test_a_rows_result_does_not_depend_on_the_rest_of_its_batch():
    every = augmentation(EVERYTHING)
    whole = every.train(batch_of(TEXTS), Draws())
    part = every.train(batch_of(TEXTS[7:10]), Draws(slice(7, 10), len(TEXTS)))
    assert every.rowwise
    assert_equal(part, {name: values[7:10] for name, values in whole.items()})


def test_the_order_of_the_columns_in_the_settings_changes_nothing():
    forwards, backwards = augmentation(EVERYTHING), augmentation(dict(reversed(EVERYTHING.items())))
    assert_equal(
        forwards.train(batch_of(TEXTS), Draws()), backwards.train(batch_of(TEXTS), Draws())
    )


def test_the_batch_is_not_written_to_and_keeps_its_dtypes():
    batch = batch_of(TEXTS)
    result = augmentation(EVERYTHING).train(batch, Draws())
    assert_equal(batch, batch_of(TEXTS))
    assert {k: v.dtype for k, v in result.items()} == {k: v.dtype for k, v in batch.items()}


@pytest.mark.parametrize(
    ("column", "step", "message"),
    [
        ("dnaa", {"name": "mask"}, "'dnaa' is no input. Did you mean 'dna'?"),
        ("price", {"name": "noise", "std": 1}, "'price' is a label"),
        ("dna", {"name": "maks"}, "no transform 'maks'. Did you mean 'mask'?"),
        ("dna", {"probability": 1}, "a step has no name"),
        ("dna", {"name": "mask", "probabilty": 1}, "Did you mean 'probability'?"),
        ("dna", {"name": "mask"}, "mask needs a value for 'probability'"),
        ("dna", {"name": "mask", "probability": 1.5}, "a number from 0 to 1, but is 1.5"),
        ("dna", {"name": "mask", "probability": True}, "but is True"),
        ("age", {"name": "noise", "std": -1}, "a number of at least 0, but is -1"),
        ("age", {"name": "noise", "std": float("inf")}, "but is inf"),
        ("age", {"name": "noise", "std": "1"}, "but is '1'"),
        ("dna", {"name": "noise", "std": 1}, "but 'dna' is a sequence"),
        ("city", {"name": "noise", "std": 1}, "but 'city' is a category"),
        ("age", {"name": "reverse_complement"}, "works on sequences, but 'age' is a number"),
        ("spectrum", {"name": "crop", "length": 2}, "but 'spectrum' is a vector"),
        ("dna", {"name": "crop", "length": 9}, "from 1 to 8, the length of 'dna', but is 9"),
        ("dna", {"name": "crop", "length": 2.5}, "a whole number"),
        ("dna", {"name": "absent.py:f"}, "does not exist"),
        ("dna", {"name": "mine.py:shift"}, "Did you mean 'shifted'?"),
        ("age", {"name": "mine.py:shifted", "bye": 1}, "no parameter 'bye'. Did you mean 'by'?"),
        ("age", {"name": "mine.py:shifted"}, "needs a value for 'by'"),
        ("age", {"name": "mine.py:one_argument"}, "takes (values, rng, **parameters)"),
        ("age", {"name": "mine.py:torch"}, "must be a function"),
    ],
)
def test_a_wrong_step_is_refused_with_its_place_and_reason(column, step, message, root):
    with pytest.raises(ExperimentError) as caught:
        augmentation({column: [step]}, root=root)
    assert str(caught.value).startswith(f"train.augment.{column}: ")
    assert message in str(caught.value)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("code")
    (root / "mine.py").write_text(
        "import torch\n"
        "def shifted(values, rng, by): return values.add_(by)\n"
        "def one_argument(values): ...\n"
        "def by_length(values, rng, lengths): return lengths[:, None].expand_as(values)\n"
        "def apply(values, rng, **parameters): return parameters['to'](values)\n"
    )
    return root


def test_a_users_function_gets_its_parameters_and_a_copy_of_the_values(root):
    mine = augmentation({"age": [{"name": "mine.py:shifted", "by": 2}]}, root=root)
    batch = batch_of(["A", ""])
    assert mine.train(batch, Draws())["age"].tolist() == [3, 0]
    assert mine.evaluate(batch)["age"].tolist() == [1, 0]
    assert not mine.rowwise


def test_a_users_function_may_ask_for_lengths_and_cannot_fill_the_padding(root):
    batch = train("dna", {"name": "mine.py:by_length"}, ["T", "", "TTT"], root=root)
    assert texts_of(batch) == ["A", "", "GGG"]
    assert batch["dna"].dtype == torch.uint8


def test_a_category_that_a_users_function_blanks_is_marked_missing(root):
    batch = train("city", {"name": "mine.py:apply", "to": torch.zeros_like}, ["A"], root=root)
    assert batch["city?"].all()


@pytest.mark.parametrize(
    ("column", "function", "message"),
    [
        ("age", lambda x: None, "returned None"),
        ("age", lambda x: x.numpy(), "returned a value of type ndarray"),
        ("age", lambda x: x[:, None], r"returned shape \[2, 1\]. .* \[2\]"),
        ("age", lambda x: x / 0, "returned NaN or infinite values"),
        ("dna", lambda x: x / 2, "returned torch.float32"),
        ("dna", lambda x: x.long() + 256, "returned the code 257. .* from 0 to 4"),
        ("city", lambda x: x + 1, "returned the code 4. .* from 0 to 3"),
    ],
)
def test_what_a_users_function_returns_is_checked(column, function, message, root):
    with pytest.raises(ModelError, match=f"train.augment.{column}: mine.py:apply {message}"):
        train(column, {"name": "mine.py:apply", "to": function}, ["A", "C"], root=root)
