"""What counts of other libraries' objects, where the state that they would pickle is too much."""

import sys
from typing import Any

KNOWN_BY_CLASS = ("mlflow.", "ray.", "rich.", "torch.utils.tensorboard.", "tqdm.", "wandb.")
"""Most objects of these libraries are outputs and connections, which every process makes anew."""

BACKEND_NAMES = {"backend_tokenizer", "_tokenizer"}
"""The attributes by which code reaches the tokenizer inside one of transformers."""

# These attributes of scikit-learn's vectorizers and Hugging Face's streams differ in each process.
_OF_THE_PROCESS = {"_stop_words_id", "_IterableDataset__hffs_cache"}
_OF_THE_LAST_CALL = {"deprecation_warnings", "cache", "_in_target_context_manager"}


def lasting_state(value: Any, state: Any) -> Any:
    """Return an object's pickled state, without what another process or mere use would change."""
    if type(state) is not dict:
        return state
    skipped = _OF_THE_PROCESS
    if _is_tokenizer(value):
        skipped = skipped | _OF_THE_LAST_CALL
        if (backend := backend_of(value)) is not None:
            state = state | {"_tokenizer": _without_last_call(backend)}
    if not any(name in state for name in skipped):
        return state
    return {key: state[key] for key in state if key not in skipped}


def backend_of(value: Any) -> Any:
    """Return the tokenizer inside a fast one of transformers, or None for any other value."""
    tokenizers = sys.modules.get("tokenizers")
    backend = vars(value).get("_tokenizer") if _is_tokenizer(value) else None
    return backend if tokenizers and isinstance(backend, tokenizers.Tokenizer) else None


def _is_tokenizer(value: Any) -> bool:
    base = sys.modules.get("transformers.tokenization_utils_base")
    return isinstance(value, getattr(base, "PreTrainedTokenizerBase", ()))


def _without_last_call(backend: Any) -> bytes:
    """Every call through transformers sets the truncation and the padding, which come first."""
    text: str = backend.to_str()
    return text[max(text.find('"added_tokens":'), 0) :].encode()
