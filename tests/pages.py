"""The pages of the docs, found by their extension, and the code blocks in them."""

import re
from typing import NamedTuple

from places import DOCS, ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"(?ms)^( *)```(\w*)\n(.*?)^\1```$")


class Block(NamedTuple):
    language: str
    code: str
    line: int
    """The page's line of the opening fence."""

    @property
    def file(self):
        """The name in a first line such as `# model.py`, which says where to save the block."""
        named = re.match(r"# (\w+\.(?:py|yaml))\n", self.code)
        return named and named[1]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    text = page.read_text()
    found = [
        Block(m[2], re.sub(f"(?m)^{m[1]}", "", m[3]), text.count("\n", 0, m.start()) + 1)
        for m in FENCE.finditer(text)
    ]
    assert 2 * len(found) == text.count("```"), f"{page} has a fence that is not closed."
    return found


def prose(page):
    return FENCE.sub("", page.read_text())
