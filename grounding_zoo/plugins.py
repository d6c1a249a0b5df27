"""Loads the modules in which users register their own components."""

import ast
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from grounding_zoo.errors import ZooError, describe_exception

ENTRY_POINT_GROUP = "grounding_zoo.plugins"


class _SiblingFinder:
    """Resolves a plugin's imports in the plugin's directory, without changing ``sys.path``.

    It is last in ``sys.meta_path`` and serves only imports that plugin code makes. So a file beside a plugin never
    shadows an installed package, and other code cannot import it by accident.

    Attributes:
        directories: The search directory for each top-level module that is a plugin or that a plugin imported.
    """

    def __init__(self) -> None:
        self.directories: dict[str, Path] = {}
        self._siblings: dict[str, dict[str, str]] = {}

    def add_module(self, spec: ModuleSpec, directory: Path) -> None:
        """Let the module import from ``directory``. Raises ``ZooError`` if two plugins need one module name."""
        siblings = _find_imported_siblings(spec, directory)
        for importer in self._siblings.keys() & sys.modules.keys() - {spec.name}:
            for name, path in self._siblings[importer].items():
                if siblings.get(name, path) != path:
                    raise ZooError(f"{path} and {siblings[name]} would both be imported as '{name}'. Rename one.")
        self.directories[spec.name] = directory
        self._siblings[spec.name] = siblings
        if self not in sys.meta_path:
            sys.meta_path.append(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        directory = self.directories.get(_get_importer_name()) if path is None else None
        spec = PathFinder.find_spec(name, [str(directory)]) if directory else None
        if directory and spec:
            self.add_module(spec, directory)
        return spec


_finder = _SiblingFinder()
_loaded_plugins: dict[str, str] = {}


def load_plugins(names: Iterable[str] = ()) -> None:
    """Import every installed plugin and the named ones. Loading a plugin again does nothing.

    Args:
        names: Module names or paths of ``.py`` files. A module may also be in the working directory.
    """
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        with _report_import_errors(entry_point.value):
            entry_point.load()
    for name in names:
        invalidate_caches()
        is_file = name.endswith(".py") or not all(map(str.isidentifier, name.split(".")))
        if is_file and not (Path(name).is_file() and name.endswith(".py")):
            raise ZooError(f"The plugin '{name}' is neither an existing .py file nor a module name.")
        with _report_import_errors(name):
            if is_file:
                path = Path(name).resolve()
                _loaded_plugins[_import_file(path)] = str(path)
            else:
                _import_module(name)
                _loaded_plugins[name] = name


class PluginAwareCallable:
    """Wraps a function for a spawned worker, which loads the current plugins before it unpickles the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # Attributes are unpickled in this order, and the function's state may hold instances of plugin classes.
        self._plugin_loader = _PluginLoader()
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


class _PluginLoader:
    def __reduce__(self) -> tuple[Any, ...]:
        return load_plugins, ([name for module_name, name in _loaded_plugins.items() if module_name in sys.modules],)


@contextmanager
def _report_import_errors(name: str) -> Iterator[None]:
    registry_module = import_module("grounding_zoo.registry")  # a plugin may import mmdet first, which needs compat
    previous_modules = set(sys.modules)
    try:
        yield
    except Exception as error:  # a plugin can raise any type
        # Unregister the components of the modules that failed, so that the corrected plugin can be loaded.
        loaded_modules = previous_modules | sys.modules.keys()
        for registry in (*registry_module.REGISTRIES, registry_module.LAYERS):
            for key, component in list(registry.module_dict.items()):
                if component.__module__ not in loaded_modules:
                    del registry.module_dict[key]
        cause = describe_exception(error, _finder.directories.values())
        raise ZooError(f"Cannot load the plugin '{name}': {cause}") from error


def _import_module(name: str) -> None:
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = find_spec(package) or PathFinder.find_spec(package, [str(Path.cwd())])
        if spec is None:
            raise ZooError(f"no module '{package}' is installed or in {Path.cwd()}. Give a module or a .py file.")
        _execute_module(spec, Path.cwd())
    import_module(name)


def _import_file(path: Path) -> str:
    """Import the file under its stem, with underscores appended if another module has that name, and return it."""
    name = path.stem
    while (origin := _find_origin(name)) not in (None, path):
        name += "_"
    if origin is None or name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None
        _execute_module(spec, path.parent)
    return name


def _find_origin(name: str) -> Path | None:
    """Return the file of the module that is imported or importable as ``name``, or None if the name is free."""
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    spec = find_spec(name) if name.isidentifier() else None
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _execute_module(spec: ModuleSpec, directory: Path) -> None:
    _finder.add_module(spec, directory)
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    try:
        assert spec.loader is not None
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(spec.name, None)
        raise


def _get_importer_name() -> str:
    """Return the top-level package of the code that is executing the current import."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""


def _find_imported_siblings(spec: ModuleSpec, directory: Path) -> dict[str, str]:
    """Return the file, by module name, of the module itself and of each module in ``directory`` that it imports."""
    if not (spec.origin and spec.origin.endswith(".py")):
        return {}
    names: list[str] = []
    for node in ast.walk(ast.parse(Path(spec.origin).read_bytes(), spec.origin)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    specs = [PathFinder.find_spec(name.partition(".")[0], [str(directory)]) for name in names]
    return {sibling.name: sibling.origin for sibling in (*specs, spec) if sibling and sibling.origin}
