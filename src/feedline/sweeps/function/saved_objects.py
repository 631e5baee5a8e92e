"""Saved copies and digests of the objects in the user's modules, each with how it is put back."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from feedline.common.reach import are_same_objects
from feedline.sweeps.function.tracked_generators import generator_state, set_generator_state
from feedline.sweeps.script.module_values import is_unfilled_cache

_BYTES_AT_ONCE = 1 << 26


class SavedObject(ABC):
    """An object's own content. `parts` are the objects in it, which are saved separately."""

    parts: Sequence[Any] = ()

    @abstractmethod
    def has_changed(self) -> bool: ...

    @abstractmethod
    def restore(self) -> None: ...

    def can_restore(self) -> bool:
        return True

    def is_filled_cache(self) -> bool:
        """Whether that is all that has changed."""
        return False


class SavedCachedFunction(SavedObject):
    def __init__(self, function: Any) -> None:
        self._function, self._misses = function, function.cache_info().misses

    def has_changed(self) -> bool:
        return bool(self._function.cache_info().misses != self._misses)

    def restore(self) -> None:
        self._function.cache_clear()
        self._misses = 0

    def is_filled_cache(self) -> bool:
        return True


class SavedGenerator(SavedObject):
    def __init__(self, generator: Any) -> None:
        self._generator, self._state = generator, generator_state(generator)

    def has_changed(self) -> bool:
        before, now = self._state["state"], generator_state(self._generator)["state"]
        if isinstance(before, torch.Tensor):
            return not before.equal(now)
        return pickle.dumps(before) != pickle.dumps(now)

    def restore(self) -> None:
        set_generator_state(self._generator, self._state)


class SavedTensor(SavedObject):
    """Which memory a tensor uses, and how. The content is saved as its part."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._data, self._layout = tensor, tensor.detach(), _layout_of(tensor)
        self._requires_grad = tensor.requires_grad
        self.parts = [] if tensor.is_meta else [tensor.untyped_storage()]

    def has_changed(self) -> bool:
        tensor = self._tensor
        is_same = tensor.requires_grad == self._requires_grad and _layout_of(tensor) == self._layout
        return not (is_same and tensor.is_leaf and tensor.grad is None)

    def can_restore(self) -> bool:
        tensor = self._tensor
        return tensor.is_leaf and not (
            tensor.is_meta or self._data.is_meta or tensor.is_inference()
        )

    def restore(self) -> None:
        self._tensor.grad, self._tensor.data = None, self._data.detach()
        self._tensor.requires_grad_(self._requires_grad)


def _layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class SavedBytes(SavedObject):
    """The content of a tensor's storage, or of a contiguous array."""

    def __init__(self, owner: torch.UntypedStorage | np.ndarray, *, keeps_copy: bool) -> None:
        self._owner = owner
        self._digest = self._current_digest()
        self._copy = self._bytes().to("cpu", copy=True) if keeps_copy else None

    def _bytes(self) -> torch.Tensor:
        if isinstance(owner := self._owner, np.ndarray):
            return torch.from_numpy(np.asarray(owner).ravel("K").view(np.uint8))
        return torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner)

    def _current_digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for part in torch.split(self._bytes(), _BYTES_AT_ONCE):
            digest.update(part.cpu().numpy().data)
        return digest.digest()

    def has_changed(self) -> bool:
        return self._current_digest() != self._digest

    def can_restore(self) -> bool:
        return self._copy is not None and len(self._copy) == len(self._bytes())

    def restore(self) -> None:
        assert self._copy is not None
        self._bytes().copy_(self._copy)


class SavedDigest(SavedObject):
    """Something that is too large or too intricate to put back."""

    def __init__(self, value: Any, digest_of: Callable[[Any], object]) -> None:
        self._value, self._digest_of, self._digest = value, digest_of, digest_of(value)

    def has_changed(self) -> bool:
        return self._digest_of(self._value) != self._digest

    def can_restore(self) -> bool:
        return False

    def restore(self) -> None:
        """Only a fresh worker has the earlier value."""


def items_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


class SavedItems(SavedObject):
    def __init__(self, container: Any) -> None:
        self._container, self.parts = container, items_of(container)
        self._keys = list(container) if isinstance(container, dict) else None

    def has_changed(self) -> bool:
        is_renamed = self._keys is not None and self._keys != list(self._container)
        return is_renamed or not are_same_objects(self.parts, items_of(self._container))

    def restore(self) -> None:
        self._container.clear()
        if self._keys is not None:
            self._container.update(dict(zip(self._keys, self.parts, strict=True)))
        elif isinstance(self._container, set):
            self._container.update(self.parts)
        else:
            self._container.extend(self.parts)


class SavedAttributes(SavedObject):
    """Leaves out modules, which an import may add."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._values = self._current()
        self.caches = {k: v for k, v in self._values.items() if is_unfilled_cache((k,), v)}
        self.parts = list(self._values.values())

    def _current(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._owner).items()
            if not (name.startswith("__") or type(value) is ModuleType)
        }

    def has_changed(self) -> bool:
        return not are_same_objects(self.parts, list(self._current().values()))

    def is_filled_cache(self) -> bool:
        return are_same_objects(self.parts, list((self._current() | self.caches).values()))

    def restore(self) -> None:
        owner, now = self._owner, self._current()
        is_class = isinstance(owner, type)
        for name in now.keys() - self._values.keys():
            type.__delattr__(owner, name) if is_class else vars(owner).pop(name)
        if not is_class:
            vars(owner).update(self._values)
            return
        for name, value in self._values.items():
            if name not in now or now[name] is not value:
                type.__setattr__(owner, name, value)
