"""What keeps the source easy to carry on, beside the import lint."""

import ast
import graphlib
import tomllib
from collections import Counter
from pathlib import Path

from eopt.ir.ops.records import RECORDS

ROOT = Path(__file__).parent.parent
FOLDERS = "eopt", "ir", "rules", "extract", "cost_models", "executor"


def module_of(path):
    parts = [
        part for part in path.relative_to(ROOT).with_suffix("").parts if part not in ("eopt", "__init__")
    ]
    return ".".join(["eopt", *parts])


TREES = {
    module_of(path): ast.parse(path.read_text(encoding="utf-8"))
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def nodes(kind):
    return [
        (module, node) for module, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)
    ]


def test_a_name_means_one_class():
    counts = Counter(node.name.lstrip("_") for _, node in nodes(ast.ClassDef))
    assert len(counts) > 100
    assert not [name for name, count in counts.items() if count > 1]


def test_no_modules_import_each_other_even_lazily():
    imported = {module: set() for module in TREES}
    for module, node in nodes(ast.ImportFrom):
        for alias in node.names:
            whole = f"{node.module}.{alias.name}"
            imported[module].add(whole if whole in TREES else node.module)
    assert len(list(graphlib.TopologicalSorter(imported).static_order())) > len(TREES)


def test_nothing_goes_by_a_part_of_an_operators_name():
    def is_name(node):
        return isinstance(node, ast.Attribute) and ast.unparse(node).endswith(
            ("op.name", "op.kind", "op_type")
        )

    by_part = [
        (m, n)
        for m, n in nodes(ast.Compare)
        if isinstance(n.ops[0], ast.In | ast.NotIn) and is_name(n.comparators[0])
    ]
    by_end = [
        (m, n) for m, n in nodes(ast.Attribute) if n.attr in ("startswith", "endswith") and is_name(n.value)
    ]
    assert not [(module, node.lineno) for module, node in by_part + by_end]


def test_no_list_of_operators_stands_twice():
    lists = Counter(
        names
        for _, node in nodes(ast.Tuple | ast.Set | ast.List)
        if len(names := frozenset(getattr(item, "value", None) for item in node.elts)) > 1
        and all(name in RECORDS for name in names)
    )
    assert lists and not [sorted(names) for names, count in lists.items() if count > 1]


def test_the_wheel_has_every_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = {module_of(path) for folder in FOLDERS for path in (ROOT / folder).rglob("__init__.py")}
    assert set(settings["tool"]["setuptools"]["packages"]) == packages
