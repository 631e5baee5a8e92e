"""A folder of images is a table: `image` has each file's path, and `label` its sub-folder."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedline.errors import DataError
from feedline.tabular.encoding.reading.listing import is_table_name
from feedline.tabular.encoding.spec import DataSpec, InputSpec, LabelSpec

IMAGE, LABEL = "image", "label"
DEFAULT_MODEL = "facebook/dinov2-small"
"""Stored experiments leave the model open, so their runs resume only while it stays this one."""
IMAGE_NAME = r"(?i)\.(jpe?g|jfif|png|webp|avif|gif|bmp|tiff?|p[pgbn]m)$"
_CLUTTER = r"(?i)\.|__MACOSX$|Thumbs\.db$|desktop\.ini$"
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True)
class ImageFolder:
    root: Path
    images: list[str]
    """The paths are relative to the root, and sorted."""
    skipped: list[str]

    @classmethod
    def at(cls, source: Any) -> "ImageFolder | None":
        """List an image, or a folder that has images and no table. Any other source gives None."""
        if not isinstance(source, str | os.PathLike):
            return None
        path = Path(source).absolute()
        if re.search(IMAGE_NAME, path.name) and path.is_file():
            return cls(path.parent, [path.name], [])
        images: list[str] = []
        skipped: list[str] = []
        for file in _walk(path, "", frozenset()) if path.is_dir() else ():
            if re.search(IMAGE_NAME, file):
                images.append(file)
            elif is_table_name(Path(file).name):
                return None
            else:
                skipped.append(file)
        return cls(path, sorted(images), sorted(skipped)) if images else None

    def columns(self) -> dict[str, list[str]]:
        """An image outside the sub-folders has no label."""
        for image in self.images:
            if image != image.encode(errors="replace").decode():
                raise DataError(f"The name {image!r} in {self.root} is not UTF-8. Rename the file.")
        labels = [image.partition("/")[0] if "/" in image else "" for image in self.images]
        return {IMAGE: self.images, LABEL: labels}


def with_folder_defaults(spec: DataSpec, source: Any) -> tuple[DataSpec, list[str]]:
    """Give a folder of images the types that its settings leave open, and say which model."""
    if (folder := ImageFolder.at(source)) is None:
        return spec, []
    tops = {image.partition("/")[0] for image in folder.images if image.count("/") > 1}
    if len(tops) > 1 and {top.lower() for top in tops} <= _SPLITS:
        raise DataError(
            f"The sub-folders of {folder.root} are {' and '.join(sorted(tops))}, which are splits "
            "and not classes. Give the one that holds the classes of the training images."
        )
    labels, inputs, notices = dict(spec.labels), dict(spec.inputs or {IMAGE: InputSpec()}), []
    if labels.get(LABEL) == LabelSpec():
        labels[LABEL] = LabelSpec(type="category")
    if inputs.get(IMAGE) == InputSpec():
        inputs[IMAGE] = InputSpec(type="image", embed=DEFAULT_MODEL)
        notices.append(
            f"The images are embedded by the frozen model {DEFAULT_MODEL}. To take another, or to "
            f"train on pixels, set embed or size under data.inputs.{IMAGE}, with type: image."
        )
    return spec.model_copy(update={"inputs": inputs, "labels": labels}), notices


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """Yield the files, through links but not in circles, without hidden ones and run folders."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        yield prefix  # It is reported as skipped.
        return
    if (real := folder.resolve()) in above or any(entry.name == "run.json" for entry in entries):
        return
    for entry in entries:
        if re.match(_CLUTTER, entry.name):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
