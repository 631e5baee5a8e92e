"""What the user asked to sweep: a function from Python, from a file or from a run folder."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType
from typing import Any

from feedline.common.usercode import Code, signature_of
from feedline.errors import ArgumentError, FeedlineError, ModelError, RunError
from feedline.sweeps.function.jobs import Function
from feedline.sweeps.function.results import FunctionResults
from feedline.sweeps.function.settings import FunctionExperiment
from feedline.sweeps.runs.snapshot import NO_FILE, reference_to


@dataclass(frozen=True)
class FunctionRequest:
    experiment: FunctionExperiment
    code: Code
    """Its `objects` hold the function if that was given from Python."""
    file: Path | None = None
    """The experiment file, if there is one."""

    @classmethod
    def stored(cls, results: FunctionResults, function: Function | None) -> "FunctionRequest":
        """The request that began a run, with the folder's copy of the code."""
        if function is None and not results.has_file:
            path = str(results.folder.path)
            raise RunError(
                f"{path} swept a function of a script or a notebook, which a run folder cannot "
                "hold. To continue, call fl.sweep as before. To replay a trial, open the run in "
                f"Python: fl.Run({path!r}, function=...)."
            )
        manifest = results.manifest
        results.folder.require_intact_code(manifest.code_checksums)
        objects = {} if function is None else {manifest.experiment.function: function}
        return cls(manifest.experiment, Code(results.folder.code, manifest.places, objects))

    def with_overrides(self, **overrides: Any) -> "FunctionRequest":
        return replace(self, experiment=self.experiment.with_overrides(**overrides))

    def load(self) -> Function:
        """Return the function of one trial. For one from a file, this runs `setup`."""
        function: Function = self.code.load(self.experiment.function)
        if not self.code.objects and self.experiment.setup is not None:
            function = functools.partial(function, **self._set_up(self.experiment.setup))
        require_function_of_a_trial(function)
        return function

    def _set_up(self, reference: str) -> Mapping[str, Any]:
        try:
            keywords = self.code.load(reference)()
        except FeedlineError:
            raise
        except Exception as error:
            raise ModelError(
                f"{reference} failed with {type(error).__name__}: {error}. --debug shows where."
            ) from error
        if not isinstance(keywords, Mapping) or not all(isinstance(k, str) for k in keywords):
            raise ModelError(
                f"{reference} returned a {type(keywords).__name__}. Return a dict of the "
                "function's keywords, such as {'data': data}."
            )
        return keywords


def innermost(function: Any) -> Any:
    """The function inside any partials."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: Any) -> str:
    return str(getattr(innermost(function), "__name__", type(innermost(function)).__name__))


def reference_for(function: Any) -> str:
    """`file.py:name` for a plain function at the top of a module, which a run folder can hold."""
    is_plain = isinstance(function, FunctionType)
    return reference_to(function) if is_plain else f"{NO_FILE}:{name_of(function)}"


def require_function_of_a_trial(function: Any) -> None:
    if not callable(function):
        raise ArgumentError(
            f"The function to sweep is a {type(function).__name__}. Give one that takes a trial, "
            "as in fl.sweep(train, ...), without calling it."
        )
    name = name_of(function)
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise ArgumentError(
            f"{name} is a generator or a coroutine. Make it a plain function that calls "
            "trial.report(...)."
        )
    try:
        signature_of(function).bind(None)
    except TypeError as error:
        raise ArgumentError(
            f"{name} cannot be called with a trial alone: {error}. The trial comes first. Bind "
            f"the rest with fl.with_parameters({name}, ...), or return it from the file's setup."
        ) from None
