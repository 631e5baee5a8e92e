import collections
import datetime
import functools
import os
import random
import statistics
import subprocess
import sys
import threading
from pathlib import Path
from textwrap import dedent

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import rich.console
import scipy.sparse
import torch
from torch.utils.data import Subset, TensorDataset

import feedline as fl
from feedline.common.identity import identify

SOURCE = """
import torch
SCALE, UNUSED = 2, 5

class Net(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x):
        return x * SCALE if x in {"a", "b", "c"} else 7

def train(trial, rate=0.1):
    return Net()(trial)
"""


def changed(before, now):
    return sorted(name for name in before | now if before.get(name) != now.get(name))


def parts_of(source):
    variables = {"__name__": "__main__"}
    exec(dedent(source), variables)
    return identify(function=variables["train"]).parts


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("import torch", "# A comment.\n\nimport torch", []),
        ("2, 5", "2, 6", []),
        ("2, 5", "3, 5", ["SCALE"]),
        ("else 7", "else 8", ["the code of Net.forward"]),
        ("0.1", "0.2", ["the code of train"]),
    ],
)
def test_an_edit_changes_the_part_that_it_is_in(old, new, named):
    assert changed(parts_of(SOURCE), parts_of(SOURCE.replace(old, new))) == named


def test_another_process_finds_the_same_digests():
    source = SOURCE.replace("import torch", "").replace("torch.nn.Module", "")
    source = source.replace("@torch.no_grad()", "")
    script = f"{source}\nfrom feedline.common.identity import identify\n"
    script += "print(identify(function=train).parts)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == (
        f"{parts_of(source)}\n"
    )


@pytest.mark.parametrize(
    ("make", "counts"),
    [
        (lambda n: np.arange(6).reshape(2, 3).T * n, True),
        (lambda n: {"x": [torch.full((3,), n, dtype=torch.bfloat16)]}, True),
        (lambda n: fl.Table({"x": [n, 2]}), True),
        (lambda n: fl.Loader({"x": [n, 2]}), True),
        (lambda n: fl.Loader({"x": [1, 2]}, n), True),
        (lambda n: fl.Loader({"x": [1, 2]}, seed=n), True),
        (lambda n: fl.Loader({"x": [1, 2]}, num_workers=n - 1), False),
        (lambda n: pd.DataFrame({"x": [0.5], "text": ["a" * n]}), True),
        (lambda n: pd.Series([0], index=[n]), True),
        (lambda n: pl.DataFrame({"x": [[n, None]], "text": [None]}), True),
        (lambda n: pa.table({"x": [str(n)]}), True),
        (lambda n: scipy.sparse.coo_array([[0, n]]), True),
        (lambda n: [torch.relu, torch.tanh][n - 1], True),
        (lambda n: [torch.float16, torch.bfloat16][n - 1], True),
        (lambda n: datetime.date(2000, 1, n), True),
        (lambda n: torch.nn.Sequential(torch.nn.Dropout(1 / n)), True),
        (lambda n: torch.nn.Dropout().train(n == 1), True),
        (lambda n: fl.lazy(pytest.fail, n), True),
        (lambda n: TensorDataset(torch.zeros(n)), True),
        (lambda n: Subset(TensorDataset(torch.zeros(9) + n), [0]), True),
        (lambda n: Subset(TensorDataset(torch.zeros(9)), [n]), True),
        (lambda n: [(Path(f"{row}.jpg"), n * (row == 2345)) for row in range(5000)], True),
        (lambda n: {row: [n * (row == 2345)] for row in range(5000)}, True),
        (lambda n: np.arange(1 << 23) == n, True),
        (lambda n: np.ma.masked_equal([1, 2], n), True),
        (lambda n: [[1, 23], [12, 3]][n - 1], True),
        (lambda n: [np.mean, statistics.mean][n - 1], True),
        (lambda n: functools.partial(dict, a=n, b=3 - n), True),
        (lambda n: collections.defaultdict([list, set][n - 1]), True),
        (lambda n: rich.console.Console(width=n).options, False),
        (lambda n: fl.lazy(threading.Lock), False),
    ],
)
def test_bound_values_count_by_their_whole_content(make, counts):
    def parts(n):
        with fl.with_parameters(lambda trial, data: None, data=make(n)) as bound:
            return identify(function=bound).parts

    assert changed(parts(1), parts(1)) == []
    assert bool(changed(parts(1), parts(2))) == counts


def test_any_tensor_has_a_digest():
    grid = torch.arange(4.0).reshape(2, 2)
    odd = [grid[:1, 1], torch.tensor([1j]).conj(), torch.zeros(0, 2), torch.nn.LazyLinear(2)]
    plain = [torch.ones(1), torch.tensor([1j]).conj().resolve_conj(), *odd[2:]]
    assert identify(value=odd).parts == identify(value=plain).parts


def test_a_class_that_is_looked_up_by_name_counts():
    def parts(answer):
        models = type(sys)("models")
        exec(f"class Net:\n    _WIDTH = {answer}", vars(models))
        return identify(function=lambda name: getattr(models, name)).parts

    assert changed(parts(1), parts(2)) == ["the code of Net"]


def test_imports_within_a_function_are_named_in_full():
    variables = {"__name__": "project.train", "__package__": "project"}
    exec("def train():\n    from . import nets\n    from other import losses", variables)
    assert identify(f=variables["train"]).imports == {
        *("project", "project.nets", "other", "other.losses")
    }


@pytest.mark.parametrize(
    "source",
    [
        "SIZES = {'width': N}\ndef train(): return SIZES['width']",
        "def train(*, width=N): return width",
        "class train:\n    _sizes = {'width': N}",
        "class train(list):\n    def __getitem__(self, index): return N\ntrain = train()",
        "import functools\n@functools.cache\ndef train(): return N",
        "class train:\n    @staticmethod\n    def width(): return N",
    ],
)
def test_what_code_uses_counts_wherever_it_is_kept(source):
    one, again, two = (parts_of(source.replace("N", n)) for n in "112")
    assert one == again != two


def test_a_module_that_a_function_imports_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    parts = []
    for width in (1, 2):
        (tmp_path / "sizes.py").write_text(f"WIDTH = {width}")
        parts.append(parts_of("def train():\n    from sizes import WIDTH"))
    assert changed(*parts) == ["the code in sizes.py"]


def test_a_set_in_another_order_is_no_assignment(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sizes.py").write_text("KNOWN = {0, 8}")
    source = "def train():\n    import sizes\n    return sizes.KNOWN"
    before, module = parts_of(source), __import__("sizes")
    module.KNOWN = set([8, 0])  # noqa: C405
    reordered = parts_of(source)
    module.KNOWN = {8}
    assigned = parts_of(source)
    del sys.modules["sizes"]
    assert before == reordered != assigned


def test_the_global_generators_and_the_environment_do_not_count(monkeypatch):
    used = [random.choice, random.random, np.random.rand, torch.default_generator, os.environ]
    before = identify(used=used).parts
    random.random(), np.random.rand(), torch.rand(1)
    monkeypatch.setenv("ANOTHER_VARIABLE", "1")
    assert identify(used=used).parts == before


def test_an_object_that_hides_its_state_makes_the_identity_incomplete():
    assert identify(f=parts_of, model=torch.nn.Linear(1, 1).state_dict()).is_complete
    assert not identify(values=[threading.Lock()]).is_complete


def test_a_mapped_array_counts_by_its_file(tmp_path):
    def of(folder, values, rows=slice(2)):
        (tmp_path / folder).mkdir()
        np.save(path := tmp_path / folder / "x.npy", values)
        os.utime(path, (0, len(folder)))
        return identify(x=np.load(path, mmap_mode="r")[rows])

    first, edited = of("a", [1, 2, 3]), of("ccc", [1, 5, 3])
    assert list(first.summary().files) == [str(tmp_path / "a" / "x.npy")]
    assert changed(first.parts, edited.parts) == ["the mapped files"]
    assert len({first.digest, edited.digest, of("d", [1, 2, 3], slice(1, 3)).digest}) == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: [functools.partial(round, ndigits=n) for n in (1, 2)],
        lambda: list(map(lambda n: lambda x: x * n, (1, 2))),
        lambda: [lambda x: x + 1, lambda x: x + 2],
    ],
)
def test_it_counts_which_of_two_steps_with_one_name_is_repeated(make):
    def digest(*places):
        steps = make()
        return identify(steps=[steps[place] for place in places]).digest

    orders = [(0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 0)]
    assert len({digest(*order) for order in orders * 2}) == len(orders)


@pytest.mark.parametrize(
    "source",
    [
        "@dataclasses.dataclass\nclass Row:\n    label: int",
        "@dataclasses.dataclass(slots=True)\nclass Row:\n    label: int",
        "class Row(typing.NamedTuple):\n    label: int",
        "class Row(list):\n    def __init__(self, label): self.append(label)",
        "class Row:\n    def __init__(self, label): self.labels = {label}",
    ],
)
def test_one_record_among_many_counts_and_so_does_its_class(source):
    def digest(label, width=1):
        variables = {"__name__": "__main__"}
        exec(f"import dataclasses, typing\n{source}\n    def f(self): return {width}", variables)
        rows = [variables["Row"](label * (row == 1500)) for row in range(2048)]
        return identify(rows=rows).digest

    assert digest(1) == digest(1)
    assert len({digest(1), digest(2), digest(1, width=2)}) == 3


def test_a_ray_reference_counts_for_a_cache_but_not_for_a_run():
    ray = pytest.importorskip("ray")
    one, again, two = (identify(data=ray.ObjectRef(byte * 28)) for byte in (b"a", b"a", b"b"))
    assert one.parts == two.parts
    assert one.digest == again.digest != two.digest


def test_a_loader_counts_by_a_given_seed_but_not_by_a_drawn_one():
    def parts(seed):
        return identify(loader=fl.Loader([1, 2], shuffle=True, seed=seed)).parts

    assert parts(None) == parts(None)
    assert parts(1) != parts(2)


@pytest.mark.slow
def test_libraries_objects_are_the_same_in_another_process():
    script = """
        from datasets import Dataset
        from sklearn.feature_extraction.text import TfidfVectorizer
        from feedline.common.identity import identify

        stream = Dataset.from_dict({"x": [1, 2, 3]}).to_iterable_dataset().shuffle(seed=0)
        fitted = TfidfVectorizer(stop_words=["the"]).fit(["the cat sat", "a dog ran"])
        parts = identify(stream=stream, fitted=fitted).parts
    """
    exec(script := dedent(script), here := {})
    there = subprocess.check_output([sys.executable, "-c", f"{script}print(parts)"], text=True)
    assert there.strip() == str(here["parts"])


@pytest.mark.parametrize(
    ("body", "counts"),
    [
        ("return args.rate", False),
        ("return [args.rate for _ in range(2)], args.inner.width", False),
        ("return CONFIG['rate'], CONFIG['inner'].width", False),
        ("return helper(len([1]), args) + helper(settings=args, first=max(1, 2))", False),
        ("return Net(args).rate", False),
        ("return options.args.rate", False),
        ("return args.trials", True),
        ("return args.inner", True),
        ("return print(args)", True),
        ("return getattr(args, 'rate')", True),
        ("return args.__dict__", True),
        ("return CONFIG.get('rate')", True),
        ("return eval('args'), args.rate", True),
        ("return helper(args, None)", True),
        ("return helper(1, [args])", True),
        ("return helper(1, args or None)", True),
        ("return helper(1, dict(a=args))", True),
        ("return helper(1, *args)", True),
        ("return helper(1, settings=args + 1)", True),
        ("return helper(1, 2)(args)", True),
        ("return Keeps(args)", True),
        ("return Saves(args), args.rate", True),
        ("return recurses(args)", True),
        ("return options, options.args.rate", True),
    ],
)
def test_of_settings_only_what_the_code_can_read_counts(body, counts):
    def parts(trials, rate=0.1):
        return parts_of(
            f"""
            import argparse, types
            inner = types.SimpleNamespace(width=2, trials={trials})
            args = argparse.Namespace(rate={rate}, trials={trials}, inner=inner)
            CONFIG, options = dict(vars(args)), types.ModuleType("options")
            options.args = args
            def helper(first, settings): return first * settings.rate
            class Net:
                def __init__(self, args): self.rate = args.rate
            class Keeps:
                def __init__(self, args): self.args = args
            class Saves:
                def __init__(self, args): self.save_hyperparameters(); self.rate = args.rate
            def recurses(a): return {"recurses(a), " * 20}
            def train(): {body}
            """
        )

    assert bool(changed(parts(1), parts(2))) == counts
    assert counts or changed(parts(1), parts(1, rate=0.2))


@pytest.mark.parametrize(
    "source",
    [
        "class train:\n    def __getitem__(self, index):\n        import sizes",
        "def train(): return __import__('importlib').import_module('sizes')",
        "import types, sizes\ntrain = types.SimpleNamespace(module=sizes)",
    ],
)
def test_a_module_counts_however_code_reaches_it(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    parts = []
    for width in (1, 22):
        (tmp_path / "sizes.py").write_text(f"WIDTH = {width}")
        parts.append(parts_of(source))
    sys.modules.pop("sizes", None)
    assert changed(*parts) == ["the code in sizes.py"]


def test_what_a_script_sets_in_a_module_that_is_imported_later_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "rates.py").write_text("RATE = 1\nMEMO = {}")
    source = "def train():\n    import rates\n    return rates.RATE, rates.MEMO"
    before, rates = parts_of(source), __import__("rates")
    rates.MEMO["used"] = True
    assert parts_of(source) == before
    rates.RATE = 2
    assert changed(before, parts_of(source)) == ["rates.RATE"]
    del sys.modules["rates"]


@pytest.mark.slow
def test_a_tokenizer_counts_without_the_settings_of_its_last_call():
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    def make(word="a", **options):
        inner = Tokenizer(models.WordLevel({"?": 0, word: 1}, unk_token="?"))
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, pad_token="?", **options
        )

    def digest(*values):
        return identify(values=values).digest

    def uses_backend(tokenizer):
        return tokenizer.backend_tokenizer.encode("a")

    (used := make())("a", truncation=True, padding="max_length", max_length=6)
    assert digest(used) == digest(make())
    others = [make(), make("b"), make(model_max_length=3), make(truncation_side="left")]
    assert len(set(map(digest, others))) == 4
    assert digest(used.backend_tokenizer) != digest(make().backend_tokenizer)
    assert digest(used, uses_backend) != digest(make(), uses_backend)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"id": "row", "box": [0.5, n], "extra": None},
        lambda n: {f"key {n}": 1},
        lambda n: [1, 1.0, True][n],
        lambda n: [(1, 2), [1, 2], (1, 2, 0)][n],
        lambda n: ["a", Path("a"), b"a"][n],
        lambda n: np.zeros([(2, 3), (3, 2), (6,)][n]),
        lambda n: np.zeros(2, [np.int32, np.float32, np.uint32][n]),
        lambda n: (torch.full((2,), n), np.float32(1)),
        lambda n: np.float32(n),
    ],
)
def test_one_row_among_many_counts_and_so_does_its_place(make):
    def digest(n, place=100):
        return identify(rows=[make(n * (row == place)) for row in range(200)]).digest

    assert digest(1) == digest(1)
    assert len({digest(0), digest(1), digest(2), digest(1, 101)}) == 4


def test_many_rows_may_refer_to_their_list():
    rows = []
    rows += ({"all": rows, "number": number} for number in range(3000))
    assert identify(rows=rows).digest == identify(rows=rows).digest
