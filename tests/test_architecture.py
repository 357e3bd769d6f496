"""The source keeps to ARCHITECTURE.md. import-linter checks the order of the packages."""

import ast
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import retinue.kernel

SOURCE = Path(retinue.__file__).parents[1]
# Public names of the standard library.
FOREIGN = {"_replace", "_asdict", "_fields", "_field_defaults", "_exit"}


def parse(root):
    """Each module's syntax tree, by its name."""
    trees = {}
    for path in root.glob("retinue/**/*.py"):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return trees


def package(module):
    return ".".join(module.split(".")[:2])


def imports(tree, modules):
    """Every import of our own, wherever it stands, as (module, name)."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Use an absolute import."
            for alias in node.names if node.module in modules else ():
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in modules else (node.module, alias.name)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def past_the_kernels_exports(trees, exports):
    return [
        f"{module} imports {name or ''} from {source}"
        for module, tree in trees.items()
        if package(module) != "retinue.kernel"
        for source, name in imports(tree, trees)
        if package(source) == "retinue.kernel"
        and not (source == "retinue.kernel" and name in exports)
    ]


def foreign_private_names(trees):
    """The underscore names that a package uses, and that none of its own code defines."""
    defined = {}
    for module, tree in trees.items():
        own = defined.setdefault(package(module), set())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                own.update([node.attr] if ast.unparse(node.value) == "self" else [])
    found = []
    for module, tree in trees.items():
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        used -= defined[package(module)] | FOREIGN
        used |= {n for m, n in imports(tree, trees) if n and package(m) != package(module)}
        found += [f"{module} uses {name}" for name in sorted(used) if is_private(name)]
    return found


def circle(trees):
    graph = {
        module: {source for source, _ in imports(tree, trees)} - {module}
        for module, tree in trees.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


@pytest.fixture(scope="module")
def trees():
    return parse(SOURCE)


def test_other_packages_use_only_what_the_kernel_exports(trees):
    assert past_the_kernels_exports(trees, retinue.kernel.__all__) == []


def test_no_package_uses_anothers_underscore_names(trees):
    assert foreign_private_names(trees) == []


def test_no_files_import_each_other_in_a_circle(trees):
    assert circle(trees) == []


def test_each_class_name_has_one_meaning(trees):
    names = Counter(
        node.name for tree in trees.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_these_checks_find_what_they_look_for():
    planted = {
        "retinue.kernel": "",
        "retinue.kernel.frame": "class Frame:\n    def __init__(self): self._key = 1",
        "retinue.a": "from retinue.kernel.frame import Frame\nimport retinue.b\nFrame()._key",
        "retinue.b": "from retinue.kernel import hid\nif TYPE_CHECKING: from retinue.a import _x",
    }
    trees = {name: ast.parse(text) for name, text in planted.items()}
    assert len(past_the_kernels_exports(trees, ["shown"])) == 2
    assert foreign_private_names(trees) == ["retinue.a uses _key", "retinue.b uses _x"]
    assert set(circle(trees)) == {"retinue.a", "retinue.b"}
