"""What is public stays as docs/api.md has it, and the manual uses nothing else."""

import ast
import difflib
import importlib
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "api.py"))
MODULES = SCRIPT["MODULES"]

CHANGED = """\
The public surface differs from docs/api.md. If you meant that, run `make api` and commit the page.

These are safe: a new name, member, command, flag or route; a new keyword option or last field with
a default; a parameter that takes more; a reworded docstring. What is new is then public for ever,
so give plumbing an underscore, or list it under INTERNAL in scripts/api.py.

These break programs written against a release, so undo them: removing or renaming anything; a new
required parameter or abstract method; another order, default, base class or exit code; a parameter
that takes less; a result of another type; a change between sync and async.
"""


def test_the_surface_is_that_of_the_reference():
    old, new = SCRIPT["PAGE"].read_text(encoding="utf-8"), SCRIPT["page"]()
    if old != new:
        lines = difflib.unified_diff(
            old.splitlines(), new.splitlines(), "docs/api.md", "the source", n=0, lineterm=""
        )
        pytest.fail("\n".join([CHANGED, *lines]), pytrace=False)


@pytest.mark.parametrize("name", MODULES)
def test_every_listed_name_imports(name):
    module = importlib.import_module(name)
    assert module.__all__
    assert [listed for listed in module.__all__ if not hasattr(module, listed)] == []


def test_no_other_module_looks_public():
    listing = [
        ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
        for path in ROOT.glob("src/**/*.py")
        if re.search(rb"^__all__\b", path.read_bytes(), re.MULTILINE)
    ]
    assert sorted(listing) == sorted([*MODULES, "retinue.kernel"])


def code_for_users():
    for pattern in (
        "examples/**/*.py",
        "src/retinue/cli/template/**/*.py.in",
        "tests/samples/*/*.py",
    ):
        for path in ROOT.glob(pattern):
            yield path, path.read_text(encoding="utf-8")
    for path in *ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"):
        for block in re.findall(r"(?ms)^```(?:python|py)\n(.*?)^```", path.read_text("utf-8")):
            yield path, block


def private_imports(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names if alias.name.startswith("retinue.")]
            yield from (name for name in names if name not in MODULES)
        elif isinstance(node, ast.ImportFrom) and re.match(r"retinue\b", node.module or ""):
            public = SCRIPT["exports"](node.module) if node.module in MODULES else []
            for alias in node.names:
                if alias.name not in public and f"{node.module}.{alias.name}" not in MODULES:
                    yield f"{node.module}.{alias.name}"


def test_the_manual_and_the_examples_import_only_public_names():
    found = [(path.name, name) for path, code in code_for_users() for name in private_imports(code)]
    assert found == []
    assert list(private_imports("from retinue.models import resolve\nimport retinue.kernel")) == [
        "retinue.models.resolve",
        "retinue.kernel",
    ]
