"""The report as Chromium shows it."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.report import render

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = [
    pytest.mark.skipif(CHROMIUM is None, reason="There is no chromium on the PATH."),
    pytest.mark.slow,
]

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
# Short enough for a plot to show them whole.
CLASSES = ["<b>b</b>", "&amp;%{x}", "<a href=x>a", "</script><!--", "007", "__proto__"]
MARKUP = "\"'><img src=x onerror=ran=1>{{7*7}}"
MODEL = f"""
import torch

class Net(torch.nn.Linear):
    def __init__(self, in_features, **params):
        super().__init__(in_features, 7)
        self.fails = params["<i>p</i>"] == "<u>fails</u>"

    def forward(self, x):
        if self.fails:
            raise ValueError({MARKUP!r} + chr(0x202E))
        out = super().forward(x)
        return {{"<i>kind</i>": out[:, :6], "size": out[:, 6]}}
"""
REPORT = """
import runpy, sys
try:
    runpy.run_module("feedline", run_name="__main__")
finally:
    assert not {"torch", "ray"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@contextmanager
def opened(browser, path, **options):
    """The page once it is drawn. It must not complain, ask for anything, or outgrow its window."""
    noise = []
    with browser.new_context(offline=True, **options) as context:
        page = context.new_page()
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", lambda error: noise.append(str(error)))
        page.on("request", lambda request: noise.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body.drawn", timeout=120_000)
        plots = page.locator(".plot")
        assert (
            plots.filter(has=page.locator(".point, .js-line, .hm image")).count() == plots.count()
        )
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        yield page
    assert [item for item in noise if not item.startswith(("data:", "blob:"))] == [path.as_uri()]


@pytest.fixture(scope="module")
def real_report(tmp_path_factory, python):
    """Of a real sweep with folds, a control and failures, where the user's text is markup."""
    folder, rng = tmp_path_factory.mktemp("sweep"), np.random.default_rng(0)
    kinds, data = np.arange(180) % 6, folder / f"{MARKUP}.csv"
    columns = {MARKUP: kinds + rng.normal(size=180), "size": kinds + rng.normal(size=180)}
    pl.DataFrame(columns | {"<i>kind</i>": np.array(CLASSES)[kinds]}).write_csv(data)
    (folder / "model.py").write_text(MODEL)
    params = {"<i>p</i>": {"choice": ["<b>x</b>", MARKUP, "<u>fails</u>"]}, "q": {"int": [1, 2]}}
    experiment = {
        "data": {"path": data, "labels": {"<i>kind</i>": "category", "size": "number"}},
        "model": {"class": f"{folder}/model.py:Net", "params": params},
        "train": {"epochs": 2, "optimizer": {"lr": 0.1}},
        "search": {"sampler": "grid", "pruner": "none", "folds": 2, "control": True},
    }
    with python.as_executable():
        run = fl.tune(experiment, out=folder / f"run {MARKUP}", jobs=1).path
    for copy in (run / "code").rglob("*.py"):
        copy.write_text("raise SystemExit('The report ran the code in the folder.')")
    subprocess.run([sys.executable, "-c", REPORT, "report", run], check=True)
    return run / "report.html"


@pytest.fixture(scope="module")
def page(browser, real_report):
    with opened(browser, real_report) as page:
        yield page


def test_every_plot_of_a_real_sweep_is_drawn(page):
    assert page.locator("figure h4").all_inner_texts() == [
        *("Confusion matrix", "ROC curve", "Precision and recall"),
        *("Predicted against actual", "Errors"),
        *("The course of the search", "The leaders' spread over folds and seeds"),
        *("All trials", "The best trial's loss"),
        *("<i>p</i>", "q"),
        "Waiting for data",
    ]
    assert page.locator("#importance .point").count() == 2
    assert "control" in page.locator("#curves .legendtext").all_text_contents()


def test_no_markup_of_the_users_runs_even_without_the_content_policy(browser, real_report):
    with opened(browser, real_report, bypass_csp=True) as page:
        assert page.locator("img, i, u, svg a, svg tspan[style*=font]").count() == 0
        assert page.evaluate("window.ran") is None


def test_the_users_text_stays_text(page):
    assert page.locator("img, i, u, svg a, svg tspan[style*=font]").count() == 0
    assert page.inner_text("h1") == f"Predicting <i>kind</i>, size from {MARKUP}.csv"
    assert MARKUP in page.locator("#data td").all_inner_texts()
    assert MARKUP in page.locator("#trials td").all_inner_texts()
    assert f"{MARKUP}\\u202e" in page.locator("pre.error").first.inner_text()

    confusion, roc = page.locator("#best .plot").all()[:2]
    assert sorted(confusion.locator(".ytick").all_text_contents()) == sorted(CLASSES)
    legend = roc.locator(".legendtext").all_text_contents()
    assert len(set(legend) & set(CLASSES)) == 4
    assert "<i>p</i>" in page.locator("#importance .ytick").all_text_contents()
    assert "<b>x</b>" in page.locator("#parameters .xtick").all_text_contents()

    row = confusion.locator(".ytick").all_text_contents().index("&amp;%{x}")
    confusion.evaluate("(plot, y) => Plotly.Fx.hover(plot, {xval: y, yval: y})", row)
    assert confusion.locator(".hovertext").text_content().startswith("&amp;%{x} as &amp;%{x}:")


def test_a_multilabel_has_a_curve_and_a_row_for_each_task(browser, project, command):
    rng = np.random.default_rng(0)
    x, names = rng.normal(size=(200, 3)), np.array([MARKUP, "<i>b</i>", "c"])
    tags = [names[row > 0].tolist() for row in x]
    other = rng.choice(["<u>a</u>", "b", "<u>a</u>;b"], 200)
    pl.DataFrame({"x": x, "t": other, "y": tags}).write_parquet("tags.parquet")
    command("tune", "tags.parquet", "--label", "y", "--trials", 1, "--epochs", 3, "--out", "run")
    command("report", "run")
    with opened(browser, Path("run/report.html").absolute(), bypass_csp=True) as page:
        assert page.locator("#best details tr td.text").all_inner_texts()[-1] == "c"
        assert page.locator("#best figure").first.locator(".legendtext").count() == 3
        assert page.locator("img, i, u, svg a, svg tspan[style*=font]").count() == 0


def test_a_run_without_a_complete_trial_opens_on_a_phone(browser, made_run, tmp_path):
    run = made_run(model={"params": {"width": 8}}).trials(1, state="failed", epochs=0)
    path = tmp_path / "report.html"
    path.write_text(render(run.trials(1, state="pruned", epochs=1).results), "utf-8")
    with opened(browser, path, viewport={"width": 390, "height": 800}) as page:
        assert page.inner_text("#verdict .answer") == "No trial is complete."


def test_the_content_policy_stops_a_script_that_is_not_ours(browser, made_run):
    with browser.new_page() as page:
        page.set_content(render(made_run().results).replace("<main>", "<script>ran=1</script>"))
        page.wait_for_selector("body.drawn")
        assert page.evaluate("window.ran") is None
