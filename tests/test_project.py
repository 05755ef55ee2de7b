"""Project-wide checks: import layers, the wheel, released formats and the documentation."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

from recallrl.experiments.sequence_run import load_sequence_model
from recallrl.scripts.cli import main

ROOT = Path(__file__).parent.parent
CORE_LAYERS = ["common", "acceleration", "memory_cores", "optimizers"]
ALLOWED_IMPORTS = {
    "common": [],
    "acceleration": ["common"],
    "memory_cores": ["common", "acceleration"],
    "optimizers": ["common", "acceleration"],
    "envs": ["common"],
    "agents": [*CORE_LAYERS, "envs"],
    "sequence_bench": CORE_LAYERS,
    "experiments": [*CORE_LAYERS, "envs", "agents", "sequence_bench"],
    "scripts": [*CORE_LAYERS, "envs", "agents", "sequence_bench", "experiments"],
}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_imports(package):
    """Return the absolute dotted names that the modules of `package` import."""
    imported = set()
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
    return imported


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_imports_follow_layer_order(package):
    imported = {name.split(".")[1] for name in find_imports(package) if name.startswith("recallrl.")}
    assert imported <= {package, *ALLOWED_IMPORTS[package]}


def test_memory_cores_do_not_import_cpu_jit():
    assert [name for name in find_imports("memory_cores") if "acceleration.cpu_jit" in name] == []


def test_wheel_is_complete_and_not_shadowed_by_user_packages(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    for package in ALLOWED_IMPORTS:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    files = {f"recallrl/{file.relative_to(source).as_posix()}" for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        wheel.extractall(site)
    for package in ("envs", "agents"):
        (work / package).mkdir(parents=True)
        (work / package / "__init__.py").write_text("raise SystemExit('the wrong package')")
    code = "from recallrl.scripts import cli; assert 'site' in cli.__file__; cli.main()"
    command = ["train", "--env", "CartPole-v1", "--core", "none", "--steps", "1", "--eval-episodes", "1"]
    subprocess.run(
        [sys.executable, "-c", code, *command], cwd=work, env={**os.environ, "PYTHONPATH": str(site)}, check=True
    )
    assert (work / "runs" / "CartPole-v1-none-0" / "model.zip").exists()


@pytest.mark.parametrize("fixture", sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda path: path.name)
def test_released_run_directory_loads_and_resumes(fixture, tmp_path, capsys):
    """The fixture is an interrupted run that has already learned its task."""
    run = str(shutil.copytree(fixture, tmp_path / "run"))
    main(["eval", run])
    main(["train", "--resume", "--out", run])
    main(["compare", "--rebuild", run, "--out", str(tmp_path / "report")])
    assert capsys.readouterr().out.count("success 100.0%") == 2


@pytest.mark.parametrize("fixture", sorted(ROOT.glob("tests/fixtures/sequence-format-*")), ids=lambda path: path.name)
def test_released_sequence_run_resumes_and_loads(fixture, tmp_path, monkeypatch):
    """The fixture has already learned its text; its one remaining update could not achieve that."""
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    main(["sequence", "--resume", "--out", "run"])
    model, text = load_sequence_model("run")
    assert text.score(model, "test") < 1.3


@parametrize_pages
def test_documentation_samples_run(page, tmp_path, monkeypatch, in_process_workers):
    """A `console` block is a long benchmark or a setup command, so only its options are parsed."""
    from recallrl.scripts.cli import parse_command

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "sample"}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        if language == "python":
            if module := re.match(r"# (\w+\.py)\n", code):  # a module that the reader saves
                Path(module[1]).write_text(code, encoding="utf-8")
            exec(code, names)
            continue
        assert language in ("sh", "console")
        for arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            if language == "sh":
                main(arguments[1:])
            elif arguments[0] == "recallrl":
                parse_command(arguments[1:])


@parametrize_pages
def test_documentation_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", ["agents", "envs", "memory_cores", "experiments", "sequence_bench"])
def test_reference_lists_every_public_name(package):
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in import_module(f"recallrl.{package}").__all__ if f"`{name}`" not in page] == []
