"""Finding a command's reports in its output."""

import math
import re
from collections.abc import Iterator, Mapping

from feedline.common.formatting import without_escapes
from feedline.sweeps.events import Metrics

_LONGEST_LINE = 1 << 20
_LINE_END = re.compile(r"([\r\n])")


class Scanner:
    """A report is whole once it has every metric, or when one of its metrics is printed again."""

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._rest, self._report = "", Metrics()
        self._drawn: list[tuple[str, str]] = []
        """What was found on the present line, which a progress bar may draw many times."""
        self.last_line = ""
        self.mistake: str | None = None
        """Why a match was no number, if one was. No later match is reported."""

    def feed(self, text: str) -> Iterator[Metrics]:
        *parts, rest = _LINE_END.split(self._rest + text)
        self._rest = rest[-_LONGEST_LINE:]
        for line, end in zip(parts[::2], parts[1::2], strict=True):
            if (line := without_escapes(line)).strip():
                self.last_line = line.strip()
                yield from self._scan(line)
            if end == "\n":
                self._drawn = []

    def finish(self) -> Iterator[Metrics]:
        yield from self.feed("\n")
        if self._report:
            yield self._take()

    def _scan(self, line: str) -> Iterator[Metrics]:
        matches = [(m, name) for name, each in self._patterns.items() for m in each.finditer(line)]
        matches.sort(key=lambda pair: pair[0].start())
        found = [(name, match[1]) for match, name in matches if match[1] is not None]
        if self.mistake or not found or found == self._drawn:
            return
        self._drawn = found
        for name, text in found:
            try:
                number = float(text.rstrip(",;.%)]}|"))
            except ValueError:
                self.mistake = (
                    f"the pattern of {name!r} has found {text[:80]!r}, which is no number. "
                    "Make the pattern match only the metric's value."
                )
                return
            if name in self._report:
                yield self._take()
            self._report[name] = number if math.isfinite(number) else None
            if len(self._report) == len(self._patterns):
                yield self._take()

    def _take(self) -> Metrics:
        report, self._report = self._report, {}
        return report
