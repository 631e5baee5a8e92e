"""The experiment of a command: the program, the patterns of its metrics, and its search."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator

from feedline.errors import suggest
from feedline.sweeps.command import template
from feedline.sweeps.function import settings as function_settings
from feedline.sweeps.function.settings import ParamsExperiment
from feedline.sweeps.settings.document import Document, from_python
from feedline.sweeps.settings.mistakes import KeyPath, Mistake, refusal, shown
from feedline.sweeps.settings.sections import ScalarOr
from feedline.sweeps.settings.validation import given, mapping_at

_OF_A_SHELL = re.compile(r"\|\|?|&&?|;|<|[12&]?>>?(&[12])?")


def _checked_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"{shown(pattern)} is no regular expression: {error}.") from None
    if groups != 1:
        raise ValueError(
            f"The pattern has {groups} groups. Put one around the number, as in 'loss=(\\S+)'."
        )
    return pattern


class CommandExperiment(ParamsExperiment):
    """A sweep of a program that prints its metrics."""

    command: ScalarOr[str, list[str]]
    """The program and its arguments, with {name} for a parameter. No shell runs it."""
    metrics: dict[str, Annotated[str, AfterValidator(_checked_pattern)]] = Field(min_length=1)
    """For each metric, a regular expression with one group, which finds it in the output."""

    @field_validator("command")
    @classmethod
    def _check_command(cls, command: str | list[str]) -> str | list[str]:
        try:
            arguments = template.split(command)
        except ValueError as error:
            raise ValueError(f"{error}. Fix its quotes, or list its arguments.") from None
        if not arguments:
            raise ValueError("It is empty. Name a program, as in 'python train.py --lr {lr}'.")
        if re.match(r"\w+=", arguments[0]):
            raise ValueError(f"No shell runs it. Write 'env {arguments[0]} ...' to set that.")
        if isinstance(command, str) and (sign := next(filter(_OF_A_SHELL.fullmatch, arguments), 0)):
            raise ValueError(
                f"No shell runs it, so {sign!r} would reach the program as an argument. If that "
                "is meant, list the arguments. Otherwise put the steps into a script."
            )
        return command

    @property
    def arguments(self) -> list[str]:
        return template.split(self.command)

    @property
    def title(self) -> str:
        return " ".join(self.arguments)

    def search_keys(self) -> list[str]:
        return [*super().search_keys(), "command", "metrics"]

    @classmethod
    def checked(cls, document: Document) -> Self:
        """Return the document's experiment, or raise an ExperimentError that lists its mistakes."""
        settings = given(document, cls)
        if len(names := list(mapping_at(settings, "metrics"))) == 1:
            mapping_at(settings, "search").setdefault("metric", names[0])
        experiment = super().checked(replace(document, value=settings))
        if mistakes := [*_mistakes(experiment), *_placeholder_mistakes(experiment)]:
            raise refusal(mistakes, document.source, document.lines)
        return experiment


def parse(mapping: Mapping[str, Any]) -> CommandExperiment:
    return CommandExperiment.checked(from_python(mapping, keeps_spelling))


def keeps_spelling(path: KeyPath) -> bool:
    """An argument such as 007 or 1e-3 is text."""
    return path[:1] == ("command",)


def _mistakes(experiment: CommandExperiment) -> Iterator[Mistake]:
    search, patterns = experiment.search, experiment.metrics
    for name in experiment.objective.names:
        if name not in patterns:
            text = f"metrics has no pattern for {name!r}. {suggest(name, patterns)}"
            yield Mistake(("search", "metric" if name in search.metrics else "constraints"), text)
    if experiment.resources.workers > 1:
        text = "A command runs once for each trial. Leave this out, and let it start its own ranks."
        yield Mistake(("resources", "workers"), text)
    if search.keep is not None:
        text = "A command has no weights in the run, and its files are never deleted. Remove this."
        yield Mistake(("search", "keep"), text)
    if search.start_with and not experiment.params:
        yield Mistake(("search", "start_with"), "Nothing is searched. Leave this out.")


def _placeholder_mistakes(experiment: CommandExperiment) -> Iterator[Mistake]:
    arguments, points = experiment.arguments, experiment.space.corner_points()
    used = template.placeholders(arguments)
    names = [dict(template.named_values(point.values["params"])) for point in points]
    known = [*dict.fromkeys(name for own in names for name in own), *template.OF_THE_TRIAL]
    for name in used:
        if name not in known:
            fix = f"{suggest(name, known)} To pass the braces on, write {{{{{name}}}}}."
            yield Mistake(("command",), f"There is no parameter {name!r}. {fix}")
        elif f"{{{name}}}" in arguments and len({name in own for own in names}) > 1:
            fix = f"Write its option as one argument, as in --option={{{name}}}, to drop both."
            yield Mistake(("command",), f"Only some trials have {name!r}. {fix}")
    for name in dict.fromkeys(name for point in points for name in point.params):
        if not any(f"{a}.".startswith(f"{b}.") for u in used for a, b in ((u, name), (name, u))):
            text = f"It is searched, but the command never gets it. Add {{{name}}} to the command."
            yield Mistake(("params", *name.split(".")), text)


def json_schema() -> dict[str, Any]:
    return function_settings.json_schema(CommandExperiment)
