"""Rendering the page: the other modules' findings go through the templates."""

import base64
import hashlib
import shlex
from collections import Counter, defaultdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from feedline.common.formatting import counted, printable
from feedline.report import choices, figures, search_plots, text
from feedline.report.evidence import DETAILED_LABELS, evidence_of
from feedline.report.importance import importance_of
from feedline.report.inputs import input_plots
from feedline.report.parameters import short_names, spell
from feedline.report.prediction_plots import prediction_plots
from feedline.report.timing import timing_of
from feedline.report.verdict import judge
from feedline.sweeps.function.results import ParamsResults
from feedline.sweeps.runs.results import Results
from feedline.sweeps.settings.comparing import inline
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.settings import dump


def render(results: Results) -> str:
    """Return the report as HTML that loads nothing else. The same results give the same text."""
    study, leaderboard = results.study, results.study.leaderboard()
    failures = defaultdict(list)
    for record in study.trials.values():
        if record.state == "failed":
            failures[record.error or ""].append(record.number)
    if isinstance(results, ParamsResults):
        template, own = "function.html", _of_function(results)
    else:
        assert isinstance(results, TableResults)
        template, own = "table.html", _of_table(results)
    page = _environment().get_template(template)
    return page.render(
        manifest=results.manifest,
        experiment=results.settings,
        results=results,
        study=study,
        run=shlex.quote(str(results.folder.path)),
        states=sorted(Counter(record.outcome for record in leaderboard).items()),
        leaderboard=leaderboard,
        front=study.front if study.objective.has_several else [],
        names=short_names(leaderboard),
        failures=sorted(failures.items(), key=lambda pair: -len(pair[1])),
        timing=timing_of(study),
        **own,
        **_search(results),
        **_assets(),
    )


def _of_table(results: TableResults) -> dict[str, Any]:
    manifest, evidence = results.manifest, evidence_of(results)
    return {
        "source": Path(manifest.source).name if manifest.source else "a data frame",
        "settings": dump(manifest.experiment),
        "verdict": judge(results, evidence),
        "evidence": evidence,
        "detailed": [(item, prediction_plots(item)) for item in evidence[:DETAILED_LABELS]],
        "inputs": input_plots(results, evidence),
        "choices": {
            "effects": choices.effects_of(results),
            "header": choices.HEADER,
            "note": choices.note_for(results),
        },
        "curves": search_plots.learning_curves(results),
    }


def _of_function(results: ParamsResults) -> dict[str, Any]:
    settings = results.manifest.experiment.to_dict()
    return {
        "settings": "".join(f"{key}: {inline(value)}\n" for key, value in settings.items()),
        "curves": search_plots.metric_curves(results),
    }


def _search(results: Results) -> dict[str, Any]:
    importance, scatter = importance_of(results), search_plots.TrialScatter.of(results)
    shown = importance.parameters[: search_plots.MOST_PARAMETERS]
    overview = [scatter and search_plots.progress(scatter), search_plots.spread(results)]
    return {
        "importance": importance,
        "shares": search_plots.shares(importance) if importance.shares else None,
        "trade_offs": search_plots.trade_offs(scatter) if scatter else [],
        "overview": list(filter(None, overview)),
        "effects": [search_plots.against_metric(scatter, p) for p in shown] if scatter else [],
    }


def _assets() -> dict[str, Any]:
    """Return the style, the scripts, and a policy that lets nothing else run or load."""
    folder = files(__package__) / "templates"
    scripts = [get_plotlyjs(), (folder / "draw.js").read_text("utf-8")]
    digests = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return {
        "style": Markup((folder / "page.css").read_text("utf-8")),
        "scripts": list(map(Markup, scripts)),
        "plot_template": figures.TEMPLATE,
        "policy": f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'",
    }


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        clipped=text.clipped,
        counted=counted,
        duration=text.duration,
        metric_title=text.metric_title,
        number=text.number,
        spell=spell,
        thousands="{:,}".format,
    )
    return environment


def _visible(value: Any) -> Any:
    """Spell out the characters that hide or reorder text, which HTML escaping leaves alone."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value, lines=True) if is_text else value
