"""The example of docs/tabular.md, run as it stands there."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "tabular.md").read_text()


def test_the_example_runs(project, foreground, capsys):
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)), {})
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
