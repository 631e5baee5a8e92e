"""Reading a command's experiment, and its output."""

import pytest

from feedline.errors import ExperimentError
from feedline.sweeps.command.scanning import Scanner
from feedline.sweeps.command.settings import parse

VALID = {"command": "run {lr}", "metrics": {"loss": "=(.*)"}, "params": {"lr": {"int": [1, 2]}}}
CONDITIONAL = {"lr": {"choice": [{"a": 1}, {"a": 2, "b": {"int": [1, 2]}}]}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"command": ""}, "command: It is empty"),
        ({"command": "run '{lr}"}, "No closing quotation"),
        ({"command": "run {lr} 2>&1 | tee log"}, "'2>&1' would reach the program"),
        ({"command": "A=1 run {lr}"}, "Write 'env A=1 ...'"),
        ({"command": "run {lr} {trial.foldr}"}, "no parameter 'trial.foldr'.*trial.folder"),
        ({"command": "run"}, r"params\.lr: It is searched, but the command never gets it"),
        ({"command": "run -b {lr.b}", "params": CONDITIONAL}, "Only some trials have 'lr.b'"),
        ({"metrics": {"loss": "loss="}}, "has 0 groups"),
        ({"metrics": {"loss": "(("}}, "is no regular expression"),
        ({"metrics": {"accuracy": "=(.*)"}}, "may need max"),
        ({"search": {"metric": "los"}}, "no pattern for 'los'"),
        ({"search": {"keep": 1}}, "its files are never deleted"),
        ({"resources": {"workers": 2}}, "A command runs once for each trial"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(ExperimentError, match=message):
        parse(VALID | change)


def test_a_list_of_arguments_is_taken_as_it_is():
    experiment = parse(VALID | {"command": ["find", "a b", ";", "{lr}", "3"]})
    assert (experiment.arguments, experiment.search.metric) == (
        ["find", "a b", ";", "{lr}", "3"],
        "loss",
    )


@pytest.mark.parametrize(
    ("output", "reports"),
    [
        ("a=1, b=2%\nb=4\nnoise\na=3", [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        (
            "a=1\r\na=1\r\na=nan a=2e-3.\nb=5\n",
            [{"a": 1}, {"a": 1}, {"a": None}, {"a": 0.002, "b": 5}],
        ),
        ("\r1% a=1\r2% a=1\r3% a=\x1b[1m2\x1b[0m\r4% a=2\n", [{"a": 1}, {"a": 2}]),
    ],
)
@pytest.mark.parametrize("size", [1, 1000])
def test_matches_form_reports_however_the_output_is_cut(output, reports, size):
    scanner = Scanner({"a": r"a=(\S+)", "b": r"b=(\S+)"})
    found = [r for i in range(0, len(output), size) for r in scanner.feed(output[i : i + size])]
    assert [*found, *scanner.finish()] == reports
