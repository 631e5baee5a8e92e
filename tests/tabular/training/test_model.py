import pytest
import torch
from torch import nn

from feedline.common.usercode import Code
from feedline.errors import ExperimentError, ModelError
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.network import Network


@pytest.fixture
def arguments(make_folds):
    """What `forward` gets for the validation rows, and those rows."""

    def arguments(forward, **options):
        fold = make_folds(**options)[0]
        network = build(type("Net", (nn.Module,), {"forward": forward}), fold.schema)
        return next(iter(network.batches(fold.validation))).arguments, fold.validation

    return arguments


def build(model, schema, **params):
    config = TrialConfig(
        epochs=1, batch_size=32, model="test.py:Net" if model else "mlp", params=params
    )
    return Network(config, schema, Code(objects={"test.py:Net": model}), DistributedContext())


def described(arguments):
    return {name: (value.dtype, *value.shape[1:]) for name, value in arguments.items()}


def test_one_argument_gets_all_inputs_as_a_matrix(arguments):
    found, table = arguments(lambda self, x: x)
    row = table[0]
    dna = torch.zeros(6, 5)
    dna[range(len(row["dna"])), row["dna"].tolist()] = 1
    site = [float(code == row["site"]) for code in range(4)]
    expected = [row["dose"], row["dose?"], *site, *row["assay"], *dna[:, 1:].flatten()]
    assert described(found) == {"x": (torch.float32, 33)}
    assert found["x"][0].tolist() == list(map(float, expected))


def test_one_argument_gets_the_matrix_even_if_a_column_has_its_name(arguments):
    assert described(arguments(lambda self, dose: dose)[0]) == {"dose": (torch.float32, 33)}


def test_one_argument_that_names_the_only_input_gets_that_column(arguments):
    found, _ = arguments(lambda self, dna: dna, inputs=["dna"])
    assert described(found) == {"dna": (torch.float32, 6, 4)}


def test_columns_come_by_name_in_the_contracts_shapes(arguments):
    found, table = arguments(lambda self, dna_lengths, dose_missing, **inputs: inputs)
    assert described(found) == {
        "dose": (torch.float32,),
        "site": (torch.int64,),
        "assay": (torch.float32, 3),
        "dna": (torch.float32, 6, 4),
        "dna_lengths": (torch.int64,),
        "dose_missing": (torch.bool,),
    }
    letters = [table[row]["dna"] for row in range(len(table))]
    assert found["dna_lengths"].tolist() == list(map(len, letters))
    assert found["dna"].sum((1, 2)).tolist() == [(codes > 0).sum() for codes in letters]


def test_an_argument_that_is_no_column_gets_the_nearest_name(arguments):
    with pytest.raises(ModelError, match=r"'asay'.*Did you mean 'assay'"):
        arguments(lambda self, asay, dose: dose)


def test_the_constructor_gets_only_what_it_names(make_folds):
    class Net(nn.Linear):
        def __init__(self, schema, out_features, bias):
            super().__init__(schema["assay"].size, out_features, bias)

    model = build(Net, make_folds(["kind", "price"])[0].schema, bias=False).model
    assert (model.weight.shape, model.bias) == ((4, 3), None)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"widht": 3}, "Did you mean 'width'"),
        ({"width": [4, 4], "depth": 3}, "lists 2 layers, but depth is 3"),
        ({"width": 0}, "positive whole number"),
    ],
)
def test_wrong_parameters_of_the_mlp_are_named(make_folds, params, message):
    with pytest.raises(ExperimentError, match=message):
        build(None, make_folds()[0].schema, **params)


def test_the_mlp_takes_a_list_of_layer_sizes(make_folds):
    model = build(None, make_folds()[0].schema, width=[7, 5]).model
    assert [layer.out_features for layer in (*model.hidden, model.output)] == [7, 5, 3]


def test_the_mlps_dropout_drops_its_share_and_keeps_the_mean(make_folds):
    model = build(None, make_folds()[0].schema, width=[999], dropout=0.3).model
    model.hidden[0].weight.data.zero_()
    model.hidden[0].bias.data.fill_(1)
    model.output = nn.Identity()
    output = model(torch.zeros(101, 33))
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.7], rel=1e-4)
    assert output.mean().item() == pytest.approx(1, abs=0.01)
    assert model.eval()(torch.zeros(1, 33)).unique().tolist() == [1]
