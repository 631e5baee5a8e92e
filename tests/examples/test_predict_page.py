"""The examples of docs/tables/predict.md, run as they stand there."""

import re

from places import DOCS

PAGE = (DOCS / "tables/predict.md").read_text()


def test_the_examples_run(project, foreground):
    variables = {}
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)), variables)
    run = variables["run"]
    assert run.predict("data.csv").columns == ["kind", "kind_no", "kind_Yes"]
    assert run.ensemble["metrics"]["test_roc_auc"] > 0.9
    assert variables["logits"].shape == (1, 2)
