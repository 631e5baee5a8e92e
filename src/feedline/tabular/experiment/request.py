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
from feedline.tabular.experiment.manifest import TableManifest, encoders_in
from feedline.tabular.experiment.settings import Experiment, load, parse, parse_data
from feedline.tabular.experiment.thresholds import chooses_threshold
from feedline.tabular.training.config import TABULAR

if TYPE_CHECKING:
    from feedline.tabular.encoding.cache import Prepared
    from feedline.tabular.encoding.spec import DataSpec

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    experiment: Experiment
    source: Any
    """An absolute path, or a data frame."""
    code: Code
    out: Path
    """The run folder."""
    file: Path | None = None
    line_of: Callable[[str], int | None] = lambda key: None
    resumes: RunFolder | None = None
    """The run that has begun, whose data is encoded by the rules that it began with."""

    @classmethod
    def of(
        cls,
        experiment: Source,
        *,
        data: Any = None,
        model: Any = None,
        out: Path | None = None,
        may_resume: bool = False,
    ) -> "Request":
        """`data` and `model` take the place of the experiment's `data.path` and `model.class`.

        With `may_resume`, a run that an earlier release began in `out` keeps its built-in model.
        """

        def begun(path: Path) -> Experiment | None:
            folder = RunFolder(path)
            stored = TableManifest.read(folder) if may_resume and folder.exists() else None
            return stored.experiment if stored and stored.first_format < 3 else None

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
            spec = parse_data(named, model=reference)
            source = _source(data, spec.path, Path.cwd())
            stem = [source.name.split(".")[0]] if isinstance(source, Path) else []
            out = out or default_folder("-".join([*stem, *spec.labels]))
            settings = parse(named, model=reference, begun=begun(out))
            return cls(settings, source, Code(Path.cwd(), objects=objects), out)

        path = Path(experiment)
        if (folder := RunFolder(path)).exists():
            return replace(cls.stored(folder, data=data, model=model), out=out or path)
        out = out or default_folder(path.stem)
        loaded = load(path, model=reference, begun=begun(out))
        base = loaded.path.parent
        source = _source(data, loaded.experiment.data.path, base)
        return cls(
            loaded.experiment, source, Code(base, objects=objects), out, path, loaded.line_of
        )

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
        manifest = TableManifest.read(folder)
        if data is None and manifest.source is None:
            raise RunError(f"{folder.path} was tuned on a data frame. Pass it again, as data=.")
        source = _source(data, manifest.source, Path.cwd())
        code = stored_code(folder, manifest, model, encoders)
        return cls(manifest.experiment, source, code, folder.path, resumes=folder)

    def with_overrides(self, **overrides: Any) -> "Request":
        return replace(self, experiment=self.experiment.with_overrides(**overrides))

    def files(self) -> list[Path]:
        """List the experiment file and the data's files, as far as there are any."""
        from feedline.tabular.encoding.reading.source import files_of
        from feedline.tabular.encoding.reading.windows import windows_of

        data = files_of(self.source, self._data().read) if isinstance(self.source, Path) else []
        data += [Path(each.genome.path) for each in windows_of(self._data(), self.code).values()]
        return [self.file, *data] if self.file else data

    def prepare(self, progress: Callable[[str, int, int | None], None] | None) -> "Prepared":
        """Encode the data, or find it in the cache."""
        from feedline.tabular.encoding.cache import (
            prepare,  # Slow to import: workers start meanwhile.
        )
        from feedline.tabular.encoding.cache.entry import fingerprint_of

        prepared = prepare(
            self._data(),
            source=self.source,
            code=self.code,
            seed=self.experiment.seed,
            folds=self.experiment.search.folds,
            progress=progress,
            final=self._wants_final_fit(),
        )
        is_new, schema = self.resumes is None, prepared.folds[0].schema
        if is_new and prepared.final and chooses_threshold(self.experiment, schema):
            # A threshold suits only the networks on whose probabilities it was chosen.
            prepared = replace(prepared, final=None)
            return replace(prepared, fingerprint=fingerprint_of(prepared))
        return prepared

    def _wants_final_fit(self) -> bool:
        if self.resumes is not None and not TableManifest.read(self.resumes).final_fit:
            return False
        return self.experiment.model.reference == TABULAR and self.experiment.search.ensemble

    def _data(self) -> "DataSpec":
        """Return the `data` section, under the rules that the run began with."""
        from feedline.tabular.encoding.encoders.saved import Saved

        data = self.experiment.data
        if self.resumes is None:
            return data
        saved = Saved.load(encoders_in(self.resumes) / "0")
        return data.under(saved.format)

    def located(self, error: FeedlineError) -> str:
        """The error's message, after the line of the setting at fault if the file has one."""
        key = error.key if isinstance(error, ExperimentError) else None
        line = self.line_of(key) if key else None
        return f"{self.file}, line {line}: {error}" if line else str(error)


def stored_code(
    folder: RunFolder, manifest: TableManifest, model: Any, encoders: Sequence[type] = ()
) -> Code:
    reference = manifest.experiment.model.reference
    if model is None and manifest.lacks_model_file:
        name = reference.rpartition(":")[2]
        raise RunError(
            f"The model of {folder.path} is the class {name} from a notebook or a script, which "
            f"a run folder cannot hold. Open it in Python: fl.Run(path, model={name})."
        )
    if model is not None and not is_reference(reference):
        raise ArgumentError(
            f"{folder.path} was tuned with the built-in {reference}. Leave model= out."
        )
    objects = {reference: model} if model is not None else {}
    objects |= by_reference(encoders)
    needed = [ref for ref in manifest.experiment.data.references() if file_of(ref) == NO_FILE]
    if set(needed) - objects.keys():
        names = ", ".join(ref.rpartition(":")[2] for ref in needed)
        raise RunError(
            f"{folder.path} encodes with {names} from a notebook or a script, which a run folder "
            f"cannot hold. Open it in Python, as fl.Run(path, encoders=[{names}]), or resume it "
            "with the call that began it."
        )
    folder.require_intact_code(manifest.code_checksums)
    return Code(folder.code, manifest.places, objects)


def _source(data: Any, written: str | None, base: Path) -> Any:
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser().absolute()
    if data is not None:
        return data
    if written is None:
        raise ExperimentError("data.path is missing. Name the table there, or pass it as data=.")
    return base / Path(written).expanduser()
