"""Digests of a run's inputs besides its configuration: code, data files and installed packages."""

import ast
import dataclasses
import hashlib
import importlib.util
import json
import platform
import re
import sys
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.resources import files
from os.path import isdir, isfile
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec
from torch.utils._pytree import tree_leaves

from recallrl.envs.registry import find_env

Provenance = dict[str, str]
"""Maps a source, such as "module my_env", "file maze.txt" or "package torch", to its digest."""

PACKAGES = ("torch", "gymnasium", "stable-baselines3", "sb3-contrib", "minigrid", "numpy", "numba")
RECALLRL_PACKAGES = (
    "common",
    "acceleration",
    "memory_cores",
    "optimizers",
    "envs",
    "agents",
    "sequence_bench",
    "experiments",
)
IGNORED_DIRECTORIES = ("report", "suites")  # recallrl directories that cannot affect a result
DOTTED_NAME = r"[A-Za-z_]\w*(?:\.\w+)*"
_get_distributions_by_module = cache(metadata.packages_distributions)


def compute_digest(contents: Any) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:12]


def compute_provenance(config: Any, *extra_options: Any) -> Provenance:
    """Digest the modules that `config` references, their transitive imports, and the files that its options name."""
    fields = dataclasses.asdict(config)
    options = [*extra_options, *(value for value in fields.values() if isinstance(value, dict))]
    modules = []
    if "env" in fields and isinstance(spec := find_env(fields["env"]), EnvSpec):
        options += [spec.kwargs, *(wrapper.kwargs for wrapper in spec.additional_wrappers)]
        for entry_point in [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]:
            function = getattr(entry_point, "func", entry_point)  # unwrap a partial
            modules.append(function.partition(":")[0] if isinstance(function, str) else function.__module__)
    modules += [name.partition(":")[0] for name in fields.get("wrappers", ())]  # module.Class is valid too
    modules += [name for text in _list_strings([fields, options]) if (name := _parse_module_name(text))]

    provenance = {"Python": platform.python_version(), "recallrl": _hash_recallrl_source()}
    for name in PACKAGES:
        _add_package(name, provenance)
    for name in modules:
        _add_module(name, provenance)
    for text in _list_strings(options):
        for file in _list_data_files(Path(text)):
            provenance[f"file {file.as_posix()}"] = _hash_file(file)
    if start_from := fields.get("start_from"):
        models = map(Path, [start_from, f"{start_from}.zip", f"{start_from}/model.zip", f"{start_from}/checkpoint.zip"])
        provenance["the starting model"] = compute_digest([_hash_file(file) for file in filter(isfile, models)])
    return dict(sorted(provenance.items()))


def compute_data_provenance(label: str, fingerprint: str | None) -> Provenance:
    """Return the provenance of a benchmark's data, whose path may appear in no option."""
    return {"the data": compute_digest([label, fingerprint])}


def find_changes(before: Provenance, after: Provenance) -> list[str]:
    return [name for name in before | after if before.get(name) != after.get(name)]


def select_code(provenance: Provenance) -> Provenance:
    """Return the source code entries, which are equal on every machine of a cluster and which no run modifies."""
    return {name: value for name, value in provenance.items() if name == "recallrl" or name.startswith("module ")}


def _list_strings(nested: Any) -> list[str]:
    return [str(leaf) for leaf in tree_leaves(nested) if isinstance(leaf, str | Path)]


def _parse_module_name(text: str) -> str | None:
    """Return the module of a 'module:name' reference, or None for other text."""
    match = re.fullmatch(rf"({DOTTED_NAME}):[\w./-]+", text)
    return match and match[1]


def _list_data_files(path: Path) -> list[Path]:
    # Most strings are not valid paths, for which `Path.is_file` can raise but `isfile` returns False.
    if not isdir(path):  # noqa: PTH112
        return [path] if isfile(path) else []  # noqa: PTH113
    # Skip runs and sweeps, which have a lock, and ancestors of the working directory ("." and "/"), which contain them.
    if (path / ".lock").exists() or Path.cwd().is_relative_to(path.resolve()) or path.name == "__pycache__":
        return []
    children = [child for child in path.iterdir() if not (child.is_dir() and child.is_symlink())]
    return [file for child in children for file in _list_data_files(child)]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


@cache
def _hash_recallrl_source() -> str:
    """Digest recallrl's source. Cached, because a process keeps running the code that it imported."""
    sources = {}
    for package in RECALLRL_PACKAGES:
        root = Path(str(files(f"recallrl.{package}")))
        for file in [*root.rglob("*.py"), *root.rglob("*.toml")]:
            if file.parent.name not in IGNORED_DIRECTORIES:
                sources[f"{package}/{file.relative_to(root).as_posix()}"] = _hash_file(file)
    return compute_digest(sources)


def _add_package(name: str, provenance: Provenance) -> None:
    """Add an installed distribution and its transitive requirements to `provenance`."""
    name = re.sub(r"[-_.]+", "-", name).lower()
    if name == "recallrl" or f"package {name}" in provenance:
        return
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:  # required on another platform
        return
    # RECORD hashes each file, so it detects a rebuild of the same version. Scripts are skipped: they embed local paths.
    record = (distribution.read_text("RECORD") or "").splitlines()
    installed = [line for line in record if "sha256=" in line and not line.startswith("..")]
    provenance[f"package {name}"] = f"{distribution.version} {compute_digest(installed)}"
    for requirement in distribution.requires or []:
        if "extra ==" not in requirement:
            _add_package(re.split(r"[^\w.-]", requirement)[0], provenance)


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Return the spec of module `name` without executing it or its parents."""
    parent, _, _ = name.rpartition(".")
    if not parent:
        try:
            return importlib.util.find_spec(name)
        except ValueError:  # a script or a notebook
            return None
    parent_spec = _find_module_spec(parent)
    if parent_spec is None or parent_spec.submodule_search_locations is None:
        return None
    return PathFinder.find_spec(name.rpartition(".")[2], list(parent_spec.submodule_search_locations))


def _add_module(name: str, provenance: Provenance) -> None:
    """Add a user module and its transitive imports to `provenance`, or the installed package that contains it."""
    top_level = name.partition(".")[0]
    if top_level in ("recallrl", *sys.stdlib_module_names) or f"module {name}" in provenance:
        return
    if "." in name:
        _add_module(name.rpartition(".")[0], provenance)
    spec = _find_module_spec(name)
    if spec is None or spec.origin is None or not spec.has_location:
        return
    path = Path(spec.origin)
    if {"site-packages", "dist-packages"} & set(path.parts) and top_level in _get_distributions_by_module():
        for distribution in _get_distributions_by_module()[top_level]:
            _add_package(distribution, provenance)
        return
    if not path.is_file():  # in a zip file
        path = Path(getattr(spec.loader, "archive", path))
    provenance[f"module {name}"] = _hash_file(path)
    try:
        tree = ast.parse(path.read_bytes() if path.suffix == ".py" else "")
    except SyntaxError:  # then no run can import it either
        return
    package = name if spec.submodule_search_locations is not None else name.rpartition(".")[0]
    for node in ast.walk(tree):
        for imported in _list_imports(node, package):
            _add_module(imported, provenance)
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            for file in filter(isfile, [path.parent / node.value, Path(node.value)]):
                key = f"file {node.value}"
                provenance[key] = compute_digest([provenance.get(key), _hash_file(file)])


def _list_imports(node: ast.AST, package: str) -> list[str]:
    """Return the candidate module names in `node`: an import, an `import_module` call or a 'module:name' string."""
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level) if package or not level:
            parents = package.rsplit(".", level - 1)[:1] if level else []
            base = ".".join([*parents, *filter(None, [module])])
            return [f"{base}.{alias.name}" for alias in aliases]
        case ast.Call(func=function, args=[ast.Constant(value=str(text)), *_]):
            is_import = ast.unparse(function).endswith(("import_module", "__import__"))
            name = package + text if text.startswith(".") else text
            return [name] if is_import and re.fullmatch(DOTTED_NAME, name) else []
        case ast.Constant(value=str(text)) if module_name := _parse_module_name(text):
            return [module_name]
    return []
