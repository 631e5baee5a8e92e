"""A pretrained model or tokenizer is a folder of plain files, of which saved encoders keep a copy.

Only safetensors, JSON and vocabularies are ever fetched, copied or loaded: no pickle and no code.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xxhash

from feedline.common import atomic, hub, permissions
from feedline.common.usercode import Code
from feedline.errors import DataError, FeedlineError, ModelError
from feedline.tabular.encoding.schema import UNSAVED

_SETTINGS = ("*.json", "vocab.txt", "merges.txt", "*.model", "1_Pooling/config.json")
_WEIGHTS = ("model.safetensors", "model-*.safetensors")
_TRUSTING_NOTHING = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Pretrained:
    name: str
    """The experiment names it so."""
    weights: bool
    """A tokenizer alone has none."""
    digest: str
    folder: Path = field(default=Path(), compare=False, metadata=UNSAVED)

    @classmethod
    def locate(cls, name: str, code: Code, *, weights: bool) -> "Pretrained":
        """Find a run's own copy, a folder relative to the experiment, or else the hub's model."""
        _require_extra(name)
        place = code.places.get(_place_key(name, weights), name)
        folder = (code.root / Path(place).expanduser()).resolve()
        if not folder.is_dir():
            folder = _download(name, folder, weights)
        if weights and not any(path.suffix == ".safetensors" for path in _files(folder, weights)):
            raise ModelError(
                f"{name} has no model.safetensors, and other weights are pickles that may run "
                "code. Give a model that transformers has saved with save_pretrained."
            )
        return cls(name, weights, _digest(folder, weights), folder)

    @property
    def place_key(self) -> str:
        """`Code.places` gives the place of a run's copy under this key."""
        return _place_key(self.name, self.weights)

    @property
    def copy_path(self) -> str:
        """The path of a copy, within the folder that was given to `copy_to`."""
        return f"pretrained/{self.digest}"

    def copy_to(self, parent: Path) -> None:
        for source in _files(self.folder, self.weights):
            target = parent / self.copy_path / source.relative_to(self.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            denied = ~source.stat().st_mode & permissions.PRIVATE
            with source.open("rb") as original, atomic.replacing(target, denied=denied) as copy:
                shutil.copyfileobj(original, copy)

    def copy_in(self, parents: Sequence[Path]) -> "Pretrained":
        """Return the first whole copy that `copy_to` made in one of these folders."""
        for parent in parents:
            folder = parent / self.copy_path
            if _digest(folder, self.weights) == self.digest:
                return replace(self, folder=folder)
        raise DataError(
            f"The copy of {self.name} for {parents[0]} is missing or damaged. Restore the folder "
            f"{self.copy_path} from a copy."
        )

    def settings(self, file: str) -> Any:
        """Return the content of a JSON file, which is empty if the model has no such file."""
        path = self.folder / file
        with self.running():
            return json.loads(path.read_bytes()) if path.is_file() else {}

    def tokenizer(self) -> Any:
        return _tokenizer(self)

    def image_processor(self) -> Any:
        with self._loading() as transformers:
            # Pillow's results do not depend on whether torchvision is installed.
            return transformers.AutoImageProcessor.from_pretrained(
                self.folder, backend="pil", **_TRUSTING_NOTHING
            )

    def model(self) -> Any:
        """Return the model without its head, in float32 on the CPU."""
        return _model(self)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Report a failure within transformers as one of this model."""
        try:
            yield
        except FeedlineError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"Cannot use {self.name} for this column ({type(error).__name__}: {reason}). Give "
                "a model for the column's type that transformers loads without code of its own."
            ) from error

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        """Provide transformers, without its bars and its reports on the heads that are left out."""
        _require_extra(self.name)
        import transformers

        logging: Any = transformers.logging
        level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            with self.running():
                yield transformers
        finally:
            logging.set_verbosity(level)
            if bars:
                logging.enable_progress_bar()


@lru_cache(maxsize=4)
def _tokenizer(files: Pretrained) -> Any:
    with files._loading() as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder, **_TRUSTING_NOTHING)
    # Without a vocabulary, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"{files.name} has no vocabulary. Save its tokenizer beside it.")
    return tokenizer


@lru_cache(maxsize=2)
def _model(files: Pretrained) -> Any:
    with files._loading() as transformers:
        import torch

        with torch.random.fork_rng([]):
            model, report = transformers.AutoModel.from_pretrained(
                files.folder,
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                **_TRUSTING_NOTHING,
            )
    # Weights that the files lack are random. Many a classifier was saved without its pooler.
    missing = sorted(report["missing_keys"])
    if needed := [key for key in missing if not key.startswith("pooler.")]:
        raise ModelError(f"{files.name} lacks the weights {needed[0]!r}. Give a whole model.")
    if missing:
        model.pooler = None
    return model.eval()


def _place_key(name: str, weights: bool) -> str:
    return f"{'embed' if weights else 'tokenizer'}: {name}"


def _require_extra(name: str) -> None:
    if find_spec("transformers") is None:
        raise ModelError(
            f"{name} needs an extra: pip install 'feedline[text]', or 'feedline[images]'."
        )


def _download(name: str, tried: Path, weights: bool) -> Path:
    def failure(reason: str) -> ModelError:
        return ModelError(
            f"Cannot find the model {name!r}. There is no folder {tried}, and the Hugging Face hub "
            f"did not give it ({reason}). Check the name and the connection, or give a folder."
        )

    return hub.download(name, _patterns(weights), failure)


def _patterns(weights: bool) -> list[str]:
    return [*_SETTINGS, *(_WEIGHTS if weights else ())]


def _files(folder: Path, weights: bool) -> list[Path]:
    found = {path for pattern in _patterns(weights) for path in folder.glob(pattern)}
    return sorted(filter(Path.is_file, found))


def _digest(folder: Path, weights: bool) -> str:
    digest = xxhash.xxh3_128()
    for path in _files(folder, weights):
        try:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from error
        digest.update(repr((path.relative_to(folder).as_posix(), content)).encode())
    return digest.hexdigest()
