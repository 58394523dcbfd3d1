"""Private names of other libraries: all are in `compat`, and the one that is gone gets named."""

import ast
import pkgutil
from pathlib import Path

import pytest
from support import run_python

from fastmlr._core import compat

ROOT = Path(__file__).parents[1]
COMPAT = ROOT / "fastmlr" / "_core" / "compat.py"
SOURCES = [*sorted((ROOT / "fastmlr").rglob("*.py")), *sorted((ROOT / "kernels").glob("*.py"))]
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}  # public, in spite of their spelling

# A class may inherit a name from a C type, which cannot lose it, so there it is hidden instead.
IMPORT_WITHOUT_THEM = """
import importlib, pkgutil

class Gone:
    def __get__(self, instance, owner):
        raise AttributeError

places = []
for name in {names}:
    module, _, path = name.partition(":")
    *parents, last = path.split(".")
    places.append((pkgutil.resolve_name(module + ":" + ".".join(parents)), last))
for owner, last in places:
    setattr(owner, last, Gone()) if isinstance(owner, type) else delattr(owner, last)
    assert not hasattr(owner, last)
import fastmlr, fastmlr.cli
print(fastmlr.DCSPE.__name__)
"""


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_in(trees):
    """Every name that these sources give to a function, a class, a variable or an attribute."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    return names


def foreign_private_names(tree, ours):
    """Those imported from a library, reached through one, or not among `ours` on any object."""
    found, libraries = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                if not ("fastmlr" in path or getattr(node, "level", 0)):
                    found |= set(path)
                    libraries.add(alias.asname or alias.name.split(".")[0])
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name("getattr" | "hasattr" | "setattr" | "delattr"),
                    args=[owner, ast.Constant(str(name)), *_],
                )
            ):
                if ast.unparse(owner).split(".")[0] in libraries or name not in ours:
                    found.add(name)
    return set(filter(is_private, found))


@pytest.fixture(scope="module")
def uses():
    """Each source file's private names of other libraries."""
    trees = {path: ast.parse(path.read_text("utf-8")) for path in SOURCES}
    modules = {
        part.removesuffix(".py") for path in SOURCES for part in path.relative_to(ROOT).parts
    }
    ours = defined_in(trees.values()) | modules | NAMED_TUPLES
    return {path: foreign_private_names(tree, ours) for path, tree in trees.items()}


@pytest.mark.parametrize("name", compat.PRIVATE_NAMES)
def test_a_listed_name_still_exists(name):
    pytest.importorskip(name.partition(":")[0].partition(".")[0])
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"{name} is gone; mend its use in {COMPAT.relative_to(ROOT)}")


def test_fastmlr_imports_without_them():
    pytest.importorskip("triton")
    needed_by_torch = "torch._C:_dispatch_has_kernel_for_dispatch_key"  # to register any operator
    names = [name for name in compat.PRIVATE_NAMES if name != needed_by_torch]
    assert run_python(IMPORT_WITHOUT_THEM.format(names=names)) == "DCSPE\n"


def test_only_compat_uses_them(uses):
    assert {str(path): names for path, names in uses.items() if names and path != COMPAT} == {}


def test_the_list_is_what_compat_uses():
    tree = ast.parse(COMPAT.read_text("utf-8"))
    parts = {part for name in compat.PRIVATE_NAMES for part in name.replace(":", ".").split(".")}
    assert foreign_private_names(tree, defined_in([tree])) == set(filter(is_private, parts))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import torch; torch._C._own()", {"_C", "_own"}),
        ("import torch._dynamo.config", {"_dynamo"}),
        ("from triton._C import _libtriton as lib", {"_C", "_libtriton"}),
        ("from accelerate.state import State as S; S._own()", {"_own"}),
        ("x.grad._version", {"_version"}),
        ("getattr(x, '_base', None)", {"_base"}),
        ("from fastmlr._core import checks; checks._own; self._own; x.__class__", set()),
    ],
)
def test_the_scan_sees_each_way_of_using_one(code, expected):
    assert foreign_private_names(ast.parse(code), ours={"_own"}) == expected
