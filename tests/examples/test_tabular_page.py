"""The example of docs/tables/tabular.md, run as it stands there."""

import re

from places import DOCS

PAGE = (DOCS / "tables/tabular.md").read_text()


def test_the_example_runs(project, foreground, capsys):
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)), {})
    assert float(capsys.readouterr().out.split()[-1]) > 0.9
