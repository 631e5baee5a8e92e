"""Loading a tokenizer from the hub, a folder or an object. Importing transformers is avoided."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from feedline.common import hub
from feedline.errors import ArgumentError, DataError

_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")
_FILES = ("tokenizer.json", "config.json", "chat_template.jinja", "chat_template.json", *_SETTINGS)
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")


class Encoder(NamedTuple):
    """A `tokenizer` that adds, cuts and pads nothing, and the ids that belong around a text."""

    tokenizer: Any
    before: list[int]
    after: list[int]
    vocabulary: str
    """A digest of the tokens and their ids."""


@dataclass(frozen=True)
class TokenizerFiles:
    """All that decides a tokenizer's output, as plain values."""

    definition: str
    """The content of a tokenizer.json."""
    special_tokens: dict[str, str]
    """Tokens by the names that chat templates use, such as `eos_token`."""
    chat_templates: dict[str, str]
    splits_special_tokens: bool = False

    @property
    def encoder(self) -> Encoder:
        return _encoder(self.definition, self.splits_special_tokens)

    def end_of_text(self) -> int | None:
        """Return the token that the settings name, or that ends each text, or has a usual name."""
        tokenizer, _, after, _ = self.encoder
        if (token := self.special_tokens.get("eos_token")) is None and after:
            return after[-1]
        found = map(tokenizer.token_to_id, [token] if token else _USUAL_ENDS)
        return next((int(number) for number in found if number is not None), None)


def load(source: Any) -> TokenizerFiles:
    """Read a tokenizer from a name or a path, or take a copy of an object."""
    if not isinstance(source, str | Path):
        return _from_object(source)
    if (path := Path(source)).is_file():
        return _from_folder(path.parent, path)
    if path.is_dir():
        return _from_folder(path, path / "tokenizer.json")
    if isinstance(source, Path):
        raise ArgumentError(f"Cannot find the tokenizer {source}: there is no such file or folder.")
    return _from_hub(source)


def _from_object(source: Any) -> TokenizerFiles:
    backend = getattr(source, "backend_tokenizer", source)
    named = getattr(source, "special_tokens_map", {})
    splits = getattr(source, "split_special_tokens", getattr(backend, "encode_special_tokens", 0))
    templates = _templates(getattr(source, "chat_template", None))
    return TokenizerFiles(backend.to_str(), _special_tokens(named), templates, bool(splits))


@lru_cache(maxsize=8)
def _from_hub(name: str) -> TokenizerFiles:
    def failure(reason: str) -> ArgumentError:
        return ArgumentError(
            f"Cannot find the tokenizer {name!r}. There is no such file or folder, and the Hugging "
            f"Face hub did not give it ({reason}). Check the name and the connection."
        )

    folder = hub.download(name, _FILES, failure)
    return _from_folder(folder, folder / "tokenizer.json", name)


def _from_folder(folder: Path, file: Path, name: str | None = None) -> TokenizerFiles:
    if not file.is_file():
        return _through_transformers(name or str(folder))
    settings = {key: value for each in _SETTINGS for key, value in _json(folder / each).items()}
    template = settings.get("chat_template") or _json(folder / "chat_template.json").get(
        "chat_template"
    )
    with suppress(FileNotFoundError):
        template = (folder / "chat_template.jinja").read_text("utf-8")
    named, splits = _special_tokens(settings), bool(settings.get("split_special_tokens"))
    try:
        files = TokenizerFiles(file.read_text("utf-8"), named, _templates(template), splits)
        tokenizer, before, _, _ = files.encoder
    except Exception as error:  # tokenizers raises the base class.
        raise DataError(f"Cannot read {file} as a tokenizer.json: {error}") from error
    added = [token["content"] for token in settings.get("added_tokens_decoder", {}).values()]
    lacks_tokens = any(tokenizer.token_to_id(token) is None for token in [*added, *named.values()])
    if lacks_tokens or settings.get("add_bos_token") not in (None, bool(before)):
        return _through_transformers(name or str(folder))  # It knows which of the files is right.
    end = _json(folder / "config.json").get("eos_token_id")
    if "eos_token" not in named and isinstance(end, int) and end >= 0:
        named = _special_tokens({**named, "eos_token": tokenizer.id_to_token(end)})
    return replace(files, special_tokens=named)


def _through_transformers(name: str) -> TokenizerFiles:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer.get_vocab()) <= len(tokenizer.all_special_tokens):
            raise ValueError("it has no vocabulary")
        return _from_object(tokenizer)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise DataError(
            f"Cannot load a fast tokenizer from {name} ({reason}). Give a folder with a "
            "tokenizer.json, or call the tokenizer in a function that you pass to map."
        ) from error


@lru_cache(maxsize=8)
def _encoder(definition: str, splits_special_tokens: bool) -> Encoder:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = splits_special_tokens
    vocabulary = sorted(tokenizer.get_vocab().items())
    # A vocabulary of whole words may have neither this letter nor a token for unknown words.
    letter = "" if tokenizer.token_to_id("a") is None else "a "
    probe = tokenizer.encode(letter + vocabulary[-1][0])
    own = [place for place, added in enumerate(probe.special_tokens_mask) if not added] or [-1]
    tokenizer.post_processor = None  # It also trims offsets, which a chat's labels depend on.
    digest = xxh3_64_hexdigest(json.dumps(vocabulary).encode())
    return Encoder(tokenizer, probe.ids[: max(own[0], 0)], probe.ids[own[-1] + 1 :], digest)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise DataError(f"Cannot read {path} as a tokenizer's settings: {error}") from error


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {n: v.get("content") if isinstance(v, dict) else v for n, v in settings.items()}
    return {
        n: v for n, v in sorted(tokens.items()) if n.endswith("_token") and isinstance(v, str) and v
    }


def _templates(stored: Any) -> dict[str, str]:
    if isinstance(stored, list):
        return {each["name"]: each["template"] for each in stored}
    return {"default": stored} if isinstance(stored, str) else dict(stored or {})
