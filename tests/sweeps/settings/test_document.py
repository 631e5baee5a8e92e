import pytest

from feedline.errors import ExperimentError
from feedline.sweeps.settings import document
from feedline.sweeps.settings.mistakes import refusal


@pytest.fixture
def mistakes():
    """The lines of the error that YAML text gets, one per mistake."""

    def mistakes(text):
        try:
            read = document.from_yaml(text, "the text")
            error = refusal(read.mistakes, read.source, read.lines)
        except ExperimentError as raised:
            error = raised
        return [line.strip() for line in str(error).splitlines()[1:]]

    return mistakes


def test_a_duplicate_key_names_both_lines(mistakes):
    assert mistakes("train:\n  epochs: 1\n  clip: 1\n  'epochs': 2") == [
        "line 4: train.epochs: Duplicate key: it is also on line 2. Keep one."
    ]


def laughs(levels):
    rows = [f"k{i}: &k{i} [{', '.join([f'*k{i - 1}'] * 9)}]" for i in range(1, levels)]
    return "\n".join(["k0: &k0 [a]", *rows])


def ladder(levels):
    return "\n".join(["k0: &k0 [a]", *(f"k{i}: &k{i} [*k{i - 1}]" for i in range(1, levels))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(laughs(30), "line 7: There are more than 500,000 values", id="aliases"),
        pytest.param(
            "a: " + "[" * 40 + "]" * 40, "line 1: Values are nested more than 32", id="deep"
        ),
        pytest.param("a: " + "[" * 200_000, "nest", id="very deep"),
        pytest.param(ladder(2000), "line 32: Values are nested more than 32", id="deep aliases"),
        ("a: &a [*a]", "line 1: *a needs a complete &a above it"),
        ("seed: 1\n---\nseed: 2", "line 2: A second YAML document"),
        ("train:\n\tepochs: 1", "line 2: This is not valid YAML"),
        ("train: {epochs: 1\nseed: 2", "that starts on line 1"),
        ("seed: 1\nx: \x07", "line 2: The control character"),
        ("? [a]\n: 1", "line 1: A key must be a name"),
        ("train: {<<: 3}", "'<<' merges mappings"),
        ("seed: !!python/name:os.getcwd ''", "line 1: seed: The tag"),
        ("train: {clip: .inf}", "train.clip: inf is not a finite number"),
        pytest.param("train: {clip: " + "9" * 5000 + "}", "not a finite number", id="digits"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(mistakes, text, message):
    assert message in mistakes(text)[0]


def test_the_count_of_values_is_limited_without_aliases_too(mistakes, monkeypatch):
    monkeypatch.setattr(document, "MAX_VALUES", 50)
    assert "which is the limit" in mistakes(f"a: {list(range(50))}")[0]


def test_an_empty_document_may_follow():
    assert document.from_yaml("a: 1\n---\n", "the text").value == {"a": 1}
