"""Whether a request continues the run that a folder holds."""

from typing import TYPE_CHECKING

from feedline.errors import RunError
from feedline.experiment.manifest import Manifest
from feedline.experiment.request import Request
from feedline.experiment.settings import differences
from feedline.search.folder import RunFolder
from feedline.search.snapshot import Snapshot, class_digest, take_snapshot
from feedline.usercode import Code

if TYPE_CHECKING:
    from feedline.encoding.cache import Prepared


def digest_of_class(request: Request) -> str | None:
    model = request.code.objects.get(request.experiment.model.reference or "")
    return None if model is None else class_digest(model)


def require_same_experiment(folder: RunFolder, manifest: Manifest, request: Request) -> None:
    changes = differences(manifest.experiment, request.experiment)
    if not changes:
        references = request.experiment.references()
        kept = Code(folder.code, manifest.places, request.code.objects)
        changes = _edits(take_snapshot(kept, references), take_snapshot(request.code, references))
    if not changes and manifest.class_digest not in (None, digest_of_class(request)):
        changes = ["the code of the model class"]
    if changes:
        raise _refusal(folder, changes)


def require_same_data(folder: RunFolder, manifest: Manifest, prepared: "Prepared") -> None:
    if prepared.fingerprint == manifest.fingerprint:
        return
    if prepared.source_digest == manifest.source_digest:
        began = manifest.versions["feedline"]
        raise _refusal(folder, [f"the encoding of the same data, since feedline {began}"])
    raise _refusal(folder, [f"the data: it is not what {manifest.source or 'the frame'} held"])


def _edits(before: Snapshot, now: Snapshot) -> list[str]:
    def by_name(snapshot: Snapshot) -> set[tuple[str, bytes]]:
        # The folders of copies are numbered, and the same file may get another number.
        return {(path.rpartition("/")[2], source) for path, source in snapshot.files.items()}

    return [f"the code in {name}" for name in sorted(dict(by_name(before) ^ by_name(now)))]


def _refusal(folder: RunFolder, changes: list[str]) -> RunError:
    listing = "".join(f"\n  {change}" for change in changes)
    return RunError(
        f"{folder.path} holds a sweep that began with other settings. What changed:{listing}\n"
        "Nothing was overwritten. Undo the change, or give another --out for a new sweep."
    )
