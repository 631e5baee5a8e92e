import contextlib
import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.errors import ExperimentError
from feedline.tabular.experiment.settings import load, parse


def test_all_mistakes_come_together_in_the_order_of_the_file(mistakes):
    assert mistakes("""
        data:
          labels: {y: category}
          inputs:
            dna: {type: sequence, alfabet: ACGT}
        model:
          params:
            widht: 3
        train:
          epoch: 10
          optimizer: {name: Adam, lr: {loguniforn: [1e-4, 1e-1]}}
          lr: 0.1
        search:
          sampler: randon
          trials: 0
          metric: val_acuracy
        resource: {}
    """) == [
        "line 4: data.inputs.dna.alfabet: Unknown key. Did you mean 'alphabet'?",
        "line 7: model.params.widht: Unknown key. Did you mean 'width'?",
        "line 9: train.epoch: Unknown key. Did you mean 'epochs'?",
        "line 10: train.optimizer.lr.loguniforn: There is no such search space. "
        "Did you mean 'loguniform'?",
        "line 11: train.lr: Unknown key. It belongs under train.optimizer.",
        "line 13: search.sampler: 'randon' is unknown. Did you mean 'random'?",
        "line 14: search.trials: Expected a value greater than or equal to 1, but found 0.",
        "line 15: search.metric: There is no metric 'val_acuracy'. Did you mean 'val_accuracy'?",
        "line 16: resource: Unknown key. Did you mean 'resources'?",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: {lables: y}", "data.lables: Unknown key. Did you mean 'labels'?"),
        ("data: {path: d.csv}", "data.labels: This key is required"),
        ("data: {labels: y, read: {format: cvs}}", "Did you mean 'csv'?"),
        ("data: {labels: [{y: {positve: a}}]}", "Did you mean 'positive'?"),
        ("version: 3\nnew_thing: 1", "this feedline reads up to 2. Upgrade"),
        ("epochs: 3", "It belongs under train."),
        ("seed: -1", "seed: Expected a value greater than or equal to 0"),
        ("train: 3", "train: Expected a mapping, but found 3"),
        ("model: {class: Net}", "Write it as 'model.py:Net'"),
        ("model: {clas: m.py:Net, params: {own: 1}}", "Did you mean 'class'?"),
        ("model: {params: {dropout: {uniform: [0, 1]}}}", "below 1, but found 1"),
        ("model: {params: {width: [8, 0]}}", "width.1: Expected a whole number"),
        ("model: {params: {width: {layers: {depth: 2}}}}", "The key 'width' is missing"),
        ("model: {params: {width: {layer: {depth: 2, width: 4}}}}", "Did you mean 'layers'?"),
        ("model: {params: {width: {layers: {depth: 101, width: 4}}}}", "at most 100"),
        ("train: {epochs: 0}", "train.epochs: Expected a whole number that is at least 1"),
        ("train: {epochs: true}", "but found true"),
        ("train: {epochs: [5, 10]}", "write {choice: [...]}"),
        ("train: {epochs: {uniform: [1, 5]}}", "Use 'int' or 'choice'"),
        ("train: {epochs: {int: [0, 5]}}", "but found 0"),
        ("train: {epochs: {int: [1.5, 5]}}", "must be whole numbers"),
        ("train: {epochs: {int: [1, 3, 5]}}", "Give two numbers"),
        ("train: {epochs: {randint: [1, 5]}}", "Did you mean 'int'?"),
        ("train: {epochs: {choices: [1, 5]}}", "Did you mean 'choice'?"),
        ("train: {epochs: {choice: 5}}", "Write {choice: [a, b, ...]}"),
        ("train: {epochs: {choice: []}}", "nothing to choose from"),
        ("train: {epochs: {layers: {depth: 1, width: 1}}}", "draws a list of sizes"),
        ("train: {clip: {choice: [null, {uniform: [2, 1]}]}}", "Swap them"),
        ("train: {clip: {loguniform: [0, 1]}}", "both must be above 0"),
        ("train: {clip: {uniform: [1, 2], log: true}}", "drop 'log'"),
        ("train: {clip: None}", "Write null."),
        ("train: {schedule: {choice: [none, cosin]}}", "choice.1: 'cosin' is unknown. Did you"),
        ("train: {balance: 1}", "Expected true or false"),
        ("train: {optimizer: {nmae: SGD, lr: 1}}", "Did you mean it by 'nmae'?"),
        ("train: {optimizer: {choise: [SGD, Adam]}}", "Did you mean 'choice'?"),
        ("train: {optimizer: {name: SGD, lr: -1}}", "train.optimizer.lr: Expected a number"),
        ("train: {optimizer: {name: Adam, betas: [{Uniform: [0, 1]}, 1]}}", "mean 'uniform'?"),
        ("train: {loss: {yy: MSELoss}}", "There is no such label. Did you mean 'y'?"),
        ("train: {loss_weights: {yy: {int: [1, 1]}}}\nsearch: {metric: val_f1}", "yy: There is no"),
        ("train: {loss_weights: 2}", "a mapping with an entry per label"),
        ("train: {loss: {choice: []}}\nsearch: {metric: val_f1}", "nothing to choose from"),
        ("train: {clip: [{int: [1, 2]}]}", "but found [{'int': [1, 2]}]"),
        ("train: {loss_weights: {y: -1}}", "at least 0"),
        ("train: {augment: {x: {name: noise}}}", "Put it in [ ]"),
        ("train: {augment: {x: [{std: 1}]}}", "The key 'name' is missing"),
        ("train: {augment: {b: []}}\ndata: {labels: y, inputs: [a]}", "no such input"),
        ("search: {folds: {choice: [2, 3]}}", "All trials have the same folds"),
        ("search: {metric: val_r2}", "'y' is a category, and that is a metric for a number"),
        ("search: {metric: test_f1}", "compared on validation rows"),
        ("search: {metric: val_f1}\ndata: {labels: [a, b]}", "Did you mean 'val_b_f1'?"),
        ("train: {loss: {choice: [A, B]}}", "val_loss cannot compare trials while train.loss is"),
        ("train: {loss_weights: {y: {int: [1, 2]}}}", "such as val_accuracy"),
        ("train: {clip: {uniform: [1, 2]}}\nsearch: {sampler: grid}", "List its values as"),
        (
            "train: {epochs: {int: [1, 10_000_000_000]}}\nsearch: {sampler: grid}",
            "limit is 100,000",
        ),
        ("resources: {gpus: 1.5}", "a fraction of one GPU, but found 1.5"),
    ],
)
def test_one_mistake_gets_one_message_with_the_fix(mistakes, text, message):
    [only] = mistakes(text)
    assert message in only


def test_an_astronomical_grid_is_refused_without_being_counted_out(mistakes):
    width = "{layers: {depth: {int: [1, 100]}, width: {int: [1, 100000]}}}"
    [only] = mistakes(f"model: {{params: {{width: {width}}}}}\nsearch: {{sampler: grid}}")
    assert only.startswith("line 2: search.sampler: The grid has over 10^15 points")


def test_a_flood_of_mistakes_is_cut_short(mistakes):
    found = mistakes("\n".join(f"key{i}: 1" for i in range(1000)))
    assert (len(found), found[-1]) == (31, "and at least 170 more")


@pytest.mark.parametrize(
    "params",
    [
        {"layers": 3},
        {"choice": [1, 2]},
        {"encoder": {"layers": 3}},
        {"encoder": {"layers": [8, 8]}},
        {"weights": {"init": [0, 1]}},
        {"weights": {"uniform": True, "gain": 2}},
    ],
)
def test_ordinary_mappings_that_resemble_spaces_are_constants(make, params):
    point = make(params).space.random_point(0)
    assert (point.values["model.params"], point.params) == (params, {})


def test_a_label_may_be_called_like_a_space(read):
    loaded = read("data: {labels: choice}\ntrain: {loss_weights: {choice: 2}}")
    assert loaded.experiment.space.random_point(0).values["train"]["loss_weights"] == {"choice": 2}


def test_later_errors_can_be_placed_on_their_lines(read):
    loaded = read("""
        train:
          optimizer:
            choice: [SGD]
          augment:
            a.b:
              - {name: noise}
              - std: 1
                name: noice
    """)
    assert loaded.line_of("train.augment.a.b.1.name") == 8
    assert loaded.line_of("train.optimizer.name") == 2
    assert loaded.line_of("search.metric") is None


WORDS = st.sampled_from(
    ["choice", "int", "uniform", "layers", "depth", "width", "name", "grid", ""]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=6,
)


@pytest.mark.slow
def test_junk_anywhere_is_either_usable_or_an_experiment_error(sample):
    valid = load(sample).experiment.to_dict()

    @settings(deadline=None, derandomize=True, max_examples=300)
    @given(st.data(), JUNK)
    def check(data, junk):
        parent = mapping = copy.deepcopy(valid)
        key = data.draw(st.sampled_from(list(parent)))
        while isinstance(parent[key], dict) and parent[key] and data.draw(st.integers(0, 3)):
            parent, key = parent[key], data.draw(st.sampled_from(list(parent[key])))
        parent[key] = junk
        experiment = None
        with contextlib.suppress(ExperimentError):
            experiment = parse(mapping)
        if experiment:
            assert parse(experiment.to_dict()) == experiment
            for point in (*experiment.space.corner_points(), experiment.space.random_point(0)):
                assert point.values["train"]["optimizer"]["name"] in experiment.optimizer_names()

    check()
