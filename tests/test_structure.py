"""Imports and includes point one way, and the estimators stand on little that is private."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "fusemlp"
# Each may import only those before it.
PYTHON_LAYERS = """
    errors _checks _data _engine config initializers activations layers embeddings distributions
    outputs schedules optimizers metrics history parameters _io callbacks _train network trainer
    files importing reference sklearn
""".split()  # noqa: SIM905
CPP_LAYERS = ["base", "kernels", "parallel", "optim", "layers", "engine", "bindings"]

MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports_of(module):
    """Every import of fusemlp's own, including those in functions and those for types alone."""
    path = MODULES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [
                f"{source}.{x.name}" if f"{source}.{x.name}" in MODULES else source
                for x in node.names
            ]
        else:
            names = [x.name for x in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name in MODULES)


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES})
    assert len(list(order.static_order())) == len(MODULES)


def test_imports_point_downwards():
    for module in MODULES.keys() - {"fusemlp"}:
        for imported in imports_of(module):
            own, theirs = (PYTHON_LAYERS.index(x.split(".")[1]) for x in (module, imported))
            assert theirs <= own, f"{module} imports {imported}"


def test_there_are_few_top_level_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 20


def test_the_estimators_use_at_most_five_private_modules():
    used = {
        x for module in MODULES if module.startswith("fusemlp.sklearn") for x in imports_of(module)
    }
    private = {x for x in used if x.startswith("fusemlp._")}
    assert len(private) <= 5, private


def test_only_the_loader_imports_compiled_code():
    compiled = {"fusemlp._engine.cpu", "fusemlp._engine.native"}
    assert [x for x in MODULES if compiled & set(imports_of(x))] == ["fusemlp._engine.loader"]


def test_includes_point_downwards():
    for path in (ROOT / "csrc").glob("*/*.?pp"):
        text = path.read_text()
        for folder in re.findall(r'#include "(\w+)/', text):
            assert CPP_LAYERS.index(folder) <= CPP_LAYERS.index(path.parent.name), path
        assert path.parent.name == "bindings" or not re.search("#include <(pybind11|Python)", text)
