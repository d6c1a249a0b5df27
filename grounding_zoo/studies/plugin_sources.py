"""Finds the user's source files on which a plugin component depends."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import grounding_zoo
from grounding_zoo.plugins import ENTRY_POINT_GROUP


class SourceFile(NamedTuple):
    """A module's file, and the directory that contains its top-level package."""

    path: Path
    import_root: Path


class PluginSources:
    """Follows import statements without executing them, so an import inside a function counts too.

    Installed libraries and this package are not followed. A plugin's own package is, even if it is installed.

    Args:
        plugins: The loaded plugins, as given to ``--plugin``.
    """

    def __init__(self, plugins: Sequence[str] = ()) -> None:
        module_names = [name for name in plugins if not name.endswith(".py")]
        module_names += [entry_point.module for entry_point in entry_points(group=ENTRY_POINT_GROUP)]
        paths = [Path(name).resolve() for name in plugins if name.endswith(".py")]
        modules = [source for name in module_names if (source := _get_module_source(name))]
        self._plugins = [*(SourceFile(path, path.parent) for path in paths), *modules]
        packages = [sys.modules.get(name.partition(".")[0]) for name in module_names]
        self._plugin_paths = [source.path for source in self._plugins]
        self._plugin_paths += [Path(path).resolve() for module in packages for path in getattr(module, "__path__", ())]
        libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
        self._library_paths = [Path(path).resolve() for path in (*libraries, *grounding_zoo.__path__)]
        self._imports: dict[SourceFile, list[SourceFile]] = {}

    def find_files(self, component: Any) -> set[Path]:
        """Return the user's files that define, register or are imported by ``component``, a class or function."""
        source = _get_module_source(getattr(component, "__module__", ""))
        if source is None or not self._is_user_file(source.path):
            return set()
        files = self._find_closure(source)
        if source.path not in {plugin.path for plugin in self._plugins}:
            # The plugin that imports the module may configure or register the component.
            files = files.union(*(paths for paths in map(self._find_closure, self._plugins) if source.path in paths))
        return files

    def _is_user_file(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._plugin_paths)) or not any(
            map(path.is_relative_to, self._library_paths)
        )

    def _find_closure(self, start: SourceFile) -> set[Path]:
        paths, pending = {start.path}, [start]
        while pending:
            source = pending.pop()
            if source not in self._imports:
                self._imports[source] = [
                    imported for imported in _find_imports(source) if self._is_user_file(imported.path)
                ]
            pending += [imported for imported in self._imports[source] if imported.path not in paths]
            paths.update(imported.path for imported in self._imports[source])
        return paths


def _get_module_source(name: str) -> SourceFile | None:
    """Return the file of the imported module ``name``, or None if it has none."""
    file_name = getattr(sys.modules.get(name), "__file__", None)
    if not file_name or not Path(file_name).is_file():
        return None
    path = Path(file_name).absolute()
    package_depth = (sys.modules[name].__package__ or "").count(".") + bool(sys.modules[name].__package__)
    return SourceFile(path.resolve(), path.parents[package_depth])


def _find_imports(source: SourceFile) -> Iterator[SourceFile]:
    """Yield the file of each module and package that ``source`` imports directly."""
    for name, level in _parse_imports(source.path):
        package, *submodules = name.split(".")
        if level:
            directory = source.path.parents[min(level, len(source.path.parents)) - 1]
            specs = [*_find_submodules([str(directory)], ["__init__"])]
            specs += _find_submodules([str(directory)], name.split("."))
        elif spec := _find_top_level_module(package, source.import_root):
            specs = [spec, *_find_submodules(spec.submodule_search_locations, submodules)]
        else:
            continue
        paths = [Path(spec.origin).resolve() for spec in specs if spec.has_location and spec.origin]
        yield from (SourceFile(path, source.import_root) for path in paths if path.is_file())


def _parse_imports(path: Path) -> Iterator[tuple[str, int]]:
    """Yield the dotted name and relative level of each import, and of each ``import_module`` call with a literal."""
    if path.suffix != ".py":
        return
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # a module that is imported lazily reports this when it runs
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.name, 0) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield from ((f"{module}.{alias.name}" if module else alias.name, level) for alias in aliases)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield name.lstrip("."), len(name) - len(name.lstrip("."))


def _find_top_level_module(name: str, import_root: Path) -> ModuleSpec | None:
    """Search in the order of a plugin's import: ``sys.path`` first, then the plugin's directory."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    return find_spec(name) or PathFinder.find_spec(name, [str(import_root)])


def _find_submodules(directories: Iterable[str] | None, names: Sequence[str]) -> Iterator[ModuleSpec]:
    """Yield the specs along a dotted name, up to the first name that is not a module."""
    for name in names:
        spec = PathFinder.find_spec(name, list(directories or ()))
        if spec is None:
            return
        yield spec
        directories = spec.submodule_search_locations
