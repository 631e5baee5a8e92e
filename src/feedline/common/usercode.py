"""The user's own code, named as `file.py:name`: importing it, and finding what it imports."""

import ast
import functools
import importlib
import inspect
import itertools
import re
import sys
import sysconfig
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from feedline.errors import ModelError, suggest

_INSTALLED = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_imported: dict[tuple[Path, Path], tuple[dict[str, bytes], ModuleType]] = {}
_siblings: set[str] = set()


def is_reference(text: object) -> bool:
    """Return whether `text` has the form `file.py:name`."""
    return isinstance(text, str) and file_of(text).endswith(".py")


def file_of(reference: str) -> str:
    return reference.rpartition(":")[0]


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return a signature, even if an annotation names something that only a type checker sees."""
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    return inspect.signature(function, **options)


@dataclass(frozen=True)
class Code:
    """Finds and imports the files that an experiment names.

    They are relative to `root`, unless `places` gives another path under it, as it does for the
    copies in a run folder. `objects` holds what was passed from Python and has no file.
    """

    root: Path = field(default_factory=Path.cwd)
    places: Mapping[str, str] = field(default_factory=dict)
    objects: Mapping[str, Any] = field(default_factory=dict)

    def path(self, reference: str) -> Path:
        if not is_reference(reference):
            raise ModelError(f"{reference!r} does not name code. Write it as 'file.py:name'.")
        file = file_of(reference)
        path = (self.root / self.places.get(file, file)).resolve()
        if not path.is_file():
            raise ModelError(
                f"{reference!r} needs the file {path}, which does not exist. "
                "Paths are relative to the experiment file."
            )
        return path

    def home(self, reference: str) -> Path:
        """Return the outermost folder that the file imports from: the root, or else its own."""
        path, root = self.path(reference), self.root.resolve()
        was_outside = re.match(r"_\d+/", self.places.get(file_of(reference), ""))
        return root if path.is_relative_to(root) and not was_outside else path.parent

    def sources(self, reference: str) -> dict[str, bytes]:
        """Return the file and the local files that it imports, by their paths from its home."""
        path, home = self.path(reference), self.home(reference)
        return _with_imports([path], path.parent, home)

    def load(self, reference: str) -> Any:
        """Return the object that `reference` names. Its file runs once, and after each edit."""
        if reference in self.objects:
            return self.objects[reference]
        key = path, home = self.path(reference), self.home(reference)
        if key not in _imported or not _unchanged(home, _imported[key][0]):
            sources = self.sources(reference)
            _imported[key] = sources, _run(path, home, sources)
        module, name = _imported[key][1], reference.rpartition(":")[2]
        if not hasattr(module, name):
            defined = [key for key, value in vars(module).items() if callable(value)]
            raise ModelError(f"{path.name} defines no {name!r}. {suggest(name, defined)}")
        return getattr(module, name)


def _unchanged(folder: Path, sources: Mapping[str, bytes]) -> bool:
    files = {folder / name: source for name, source in sources.items()}
    return all(file.is_file() and file.read_bytes() == files[file] for file in files)


def _imported_files(file: Path, source: bytes, folder: Path, home: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Running the file reports this, with its line.
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        starts, package = {folder, home}, []
        if isinstance(node, ast.ImportFrom):
            if node.level:
                starts, package = {home}, list(file.relative_to(home).parts[: -node.level])
            package += node.module.split(".") if node.module else []
        for path, alias in itertools.product(starts, node.names):
            for part in [*package, *alias.name.split(".")]:
                path = path / part
                yield from filter(Path.is_file, [Path(f"{path}.py"), path / "__init__.py"])


def _run(path: Path, home: Path, sources: Mapping[str, bytes]) -> ModuleType:
    folders = dict.fromkeys([path.parent, home])
    # Two runs may each have a `layers.py`. The one imported last must not stand in for the other.
    tops = {
        (home / name).relative_to(folder).parts[0].removesuffix(".py")
        for name, folder in itertools.product(sources, folders)
        if (home / name).is_relative_to(folder)
    }
    for name in [name for name in sys.modules if name.split(".")[0] in tops & _siblings]:
        del sys.modules[name]
    _siblings.update(tops - sys.modules.keys())
    # The folders stay on the path, since a method may import a sibling when it is first called.
    sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    importlib.invalidate_caches()

    module = ModuleType(f"_feedline_user_{len(_imported)}_{path.stem}")
    inside = path.relative_to(home)
    module.__file__, module.__package__ = str(path), ".".join(inside.parent.parts)
    sys.modules[module.__name__] = module
    # Cached bytecode is matched by size and second, so it could hide a quick edit to a sibling.
    cached, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(sources[inside.as_posix()], path, "exec", dont_inherit=True), vars(module))
    except SystemExit as error:
        raise ModelError(
            f"{_location_of(error, path, home)}: importing the file ended the program with "
            f"{error!r}. Put what runs it as a script, such as reading the command line, under "
            "`if __name__ == '__main__':`."
        ) from error
    except Exception as error:
        where = _location_of(error, path, home)
        raise ModelError(
            f"{where}: importing the file failed with {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.dont_write_bytecode = cached
    return module


def _location_of(error: BaseException, path: Path, home: Path) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Path(error.filename).name}:{error.lineno}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_relative_to(home) and "site-packages" not in file.parts:
            return f"{file.name}:{frame.lineno}"
    return path.name


def is_installed(file: str) -> bool:
    """Whether `file` belongs to Python or to an installed package, and not to the user."""
    return "site-packages" in Path(file).parts or any(map(Path(file).is_relative_to, _INSTALLED))


def is_users(code: FunctionType | type | ModuleType) -> bool:
    """Whether it comes from the user's script, notebook or file, and not from a library."""
    if isinstance(code, FunctionType):
        file = code.__code__.co_filename
        if file.startswith("<"):  # It was typed at a prompt, or made by a library.
            return not file.startswith("<frozen") and _is_users_module(code.__module__)
        return _is_users_file(file)
    return _is_users_module(code.__name__ if isinstance(code, ModuleType) else code.__module__)


def _is_users_module(name: str | None) -> bool:
    if name == "__main__" or name not in sys.modules:
        return True
    module = sys.modules[name]
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", [])), None)
    return file is not None and _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    return not (is_installed(file) or Path(file).is_relative_to(Path(__file__).parents[1]))


@contextmanager
def pickled_by_value(modules: Iterable[str]) -> Iterator[None]:
    """Have cloudpickle send the code of these modules, unless they are installed."""
    import cloudpickle

    names = set(modules) - cloudpickle.list_registry_pickle_by_value()
    loaded = [sys.modules[name] for name in names if name in sys.modules]
    own = [module for module in loaded if not is_installed(getattr(module, "__file__", "") or "")]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def own_path() -> list[Path]:
    """The entries of `sys.path` that hold the user's modules."""
    folders = [Path(entry).absolute() for entry in sys.path]
    return [folder for folder in folders if folder.is_dir() and not is_installed(str(folder))]


def module_sources(name: str) -> dict[str, bytes]:
    """The files of a module of the user's and all that it imports from there, by import path."""
    if name.partition(".")[0] in ("feedline", "__main__", ""):
        return {}
    for folder in own_path():
        stem = folder.joinpath(*name.split("."))
        if Path(f"{stem}.py").is_file() or (stem / "__init__.py").is_file():
            files = _imported_files(folder, f"import {name}".encode(), folder, folder)
            return _with_imports(list(files), folder, folder)
    return {}


def assigned_since_import(module: str, names: Iterable[str]) -> dict[str, Any]:
    """Return those of a module's globals that no longer have the literal value that its file gives.

    A module that is not loaded has none, so merely importing it changes nothing.
    """
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    file = namespace.get("__file__") or ""
    if not (file.endswith(".py") and _is_users_file(file) and Path(file).is_file()):
        return {}
    literals = _literals_in(Path(file).read_bytes())
    return {
        f"{module}.{name}": namespace.get(name)
        for name in names
        if name in literals and not _is_written_as(namespace.get(name), literals[name])
    }


def _is_written_as(value: Any, literal: Any) -> bool:
    if "{" in (text := repr(literal)) and type(value) is type(literal):
        with suppress(Exception):  # The order of a set differs between processes.
            return bool(value == literal)
    return repr(value) == text


@functools.lru_cache(maxsize=256)
def _literals_in(source: bytes) -> dict[str, Any]:
    """Return the value of each global that the source assigns only once, and with a literal."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    stores = Counter(
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
    )
    literals = {}
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                with suppress(ValueError, TypeError):
                    literal = ast.literal_eval(value or ast.Name(name))
                    # An empty container is a cache or a registry, which use alone fills.
                    if stores[name] == 1 and literal not in ({}, [], set()):
                        literals[name] = literal
    return literals


def _with_imports(waiting: list[Path], folder: Path, home: Path) -> dict[str, bytes]:
    found: dict[Path, bytes] = {}
    while waiting:
        if (file := waiting.pop()) not in found:
            found[file] = file.read_bytes()
            waiting.extend(_imported_files(file, found[file], folder, home))
    return {file.relative_to(home).as_posix(): found[file] for file in sorted(found)}
