"""What the user asked for, from a file, a mapping or a run folder, with its paths resolved."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline.common.usercode import Code, file_of, is_reference
from feedline.errors import ArgumentError, ExperimentError, FeedlineError, RunError
from feedline.sweeps.runs.folder import RunFolder, default_folder
from feedline.sweeps.runs.snapshot import NO_FILE, reference_to
from feedline.tabular.encoding.encoder_classes import by_reference, with_named_encoders
from feedline.tabular.encoding.reading.image_folder import LABEL, ImageFolder
from feedline.tabular.experiment.manifest import Manifest
from feedline.tabular.experiment.settings import Experiment, load, parse

if TYPE_CHECKING:
    from feedline.tabular.encoding.cache import Prepared

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    experiment: Experiment
    source: Any
    """An absolute path, or a data frame."""
    code: Code
    default_out: Path
    file: Path | None = None
    line_of: Callable[[str], int | None] = lambda key: None
    resumes: RunFolder | None = None
    """The run that has begun, whose data is encoded by the rules that it began with."""
    read_as: Callable[[int], Experiment] | None = None
    """Reads the experiment again, as a file of that version unless it states its own."""

    @classmethod
    def of(cls, experiment: Source, *, data: Any = None, model: Any = None) -> "Request":
        """`data` and `model` take the place of the experiment's `data.path` and `model.class`."""
        if not isinstance(experiment, str | os.PathLike | Mapping):
            raise ArgumentError(
                f"The experiment is a {type(experiment).__name__}. Give a path or a dict, such as "
                "{'data': {'labels': ['class']}}, and a data frame as data=."
            )
        reference = None if model is None else reference_to(model)
        objects = {reference: model} if reference and file_of(reference) == NO_FILE else {}
        if ImageFolder.at(experiment):
            experiment = {"data": {"path": experiment, "labels": [LABEL]}}
        if isinstance(experiment, Mapping):
            named, encoders = with_named_encoders(experiment)
            objects |= encoders
            settings = parse(named, model=reference)
            source = _source(data, settings.data.path, Path.cwd())
            stem = [source.name.split(".")[0]] if isinstance(source, Path) else []
            out = default_folder("-".join([*stem, *settings.data.labels]))
            request = cls(settings, source, Code(Path.cwd(), objects=objects), out)
            return replace(request, read_as=lambda v: parse(named, model=reference, version=v))

        path = Path(experiment)
        if (folder := RunFolder(path)).exists():
            return cls.stored(folder, data=data, model=model)
        loaded = load(path, model=reference)
        base = loaded.path.parent
        source = _source(data, loaded.experiment.data.path, base)
        code = Code(base, objects=objects)
        request = cls(
            loaded.experiment, source, code, default_folder(path.stem), path, loaded.line_of
        )
        return replace(request, read_as=lambda v: load(path, model=reference, version=v).experiment)

    @classmethod
    def stored(
        cls,
        folder: RunFolder,
        *,
        data: Any = None,
        model: Any = None,
        encoders: Sequence[type] = (),
    ) -> "Request":
        """The request that began a run, with the folder's copy of the code."""
        manifest = Manifest.read(folder)
        if data is None and manifest.source is None:
            raise RunError(f"{folder.path} was tuned on a data frame. Pass it again, as data=.")
        source = _source(data, manifest.source, Path.cwd())
        code = stored_code(folder, manifest, model, encoders)
        return cls(manifest.experiment, source, code, folder.path, resumes=folder)

    def with_overrides(self, **overrides: Any) -> "Request":
        """As in a file, `start_with` names points of the mlp's space unless a version is stated."""

        def read_as(version: int) -> Experiment:
            return self.with_defaults_of(version).experiment.with_overrides(**overrides)

        version = 1 if overrides.get("start_with") else self.experiment.version
        return replace(self, experiment=read_as(version), read_as=read_as)

    def with_defaults_of(self, version: int) -> "Request":
        """Return the request as it was meant when a run of that version began."""
        if self.read_as is None or version == self.experiment.version:
            return self
        return replace(self, experiment=self.read_as(version))

    def prepare(self, progress: Callable[[str, int, int | None], None] | None) -> "Prepared":
        """Encode the data, or find it in the cache."""
        from feedline.tabular.encoding.cache import (
            prepare,  # Slow to import: workers start meanwhile.
        )
        from feedline.tabular.encoding.encoders.saved import Saved

        data = self.experiment.data
        return prepare(
            data.under(Saved.load(self.resumes.encoders / "0").format) if self.resumes else data,
            source=self.source,
            code=self.code,
            seed=self.experiment.seed,
            folds=self.experiment.search.folds,
            progress=progress,
        )

    def located(self, error: FeedlineError) -> str:
        """The error's message, after the line of the setting at fault if the file has one."""
        key = error.key if isinstance(error, ExperimentError) else None
        line = self.line_of(key) if key else None
        return f"{self.file}, line {line}: {error}" if line else str(error)


def stored_code(
    folder: RunFolder, manifest: Manifest, model: Any, encoders: Sequence[type] = ()
) -> Code:
    reference = manifest.experiment.model.reference
    if model is None and manifest.class_digest is not None:
        name = str(reference).rpartition(":")[2]
        raise RunError(
            f"The model of {folder.path} is the class {name} from a notebook or a script, which "
            f"a run folder cannot hold. Open it in Python: fl.Run(path, model={name})."
        )
    if model is not None and not is_reference(reference):
        name = reference or "mlp"
        raise ArgumentError(f"{folder.path} was tuned with the built-in {name}. Leave model= out.")
    objects = {reference: model} if reference and model is not None else {}
    objects |= by_reference(encoders)
    needed = [ref for ref in manifest.experiment.data.references() if file_of(ref) == NO_FILE]
    if set(needed) - objects.keys():
        names = ", ".join(ref.rpartition(":")[2] for ref in needed)
        raise RunError(
            f"{folder.path} encodes with {names} from a notebook or a script, which a run folder "
            f"cannot hold. Open it in Python, as fl.Run(path, encoders=[{names}]), or resume it "
            "with the call that began it."
        )
    return Code(folder.code, manifest.places, objects)


def _source(data: Any, written: str | None, base: Path) -> Any:
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser().absolute()
    if data is not None:
        return data
    if written is None:
        raise ExperimentError("data.path is missing. Name the table there, or pass it as data=.")
    return base / Path(written).expanduser()
