"""Imports and includes point one way, and the estimators use few private names of the core."""

import ast
import graphlib
import importlib.util
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "fusemlp"
# Each may import only those before it.
PYTHON_LAYERS = """
    errors _checks _data _engine config initializers activations layers embeddings distributions
    outputs schedules optimizers metrics history parameters _io callbacks _train serving network
    trainer least_squares ensemble files importing reference pde sklearn
""".split()  # noqa: SIM905
CPP_LAYERS = ["base", "kernels", "parallel", "optim", "layers", "engine", "bindings"]

MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def tree_of(module):
    return ast.parse(MODULES[module].read_text("utf-8"))


def imported_names(module):
    """Yields each import's local name and full name, even in functions or for types alone."""
    package = module if MODULES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((x.asname or x.name, f"{source}.{x.name}") for x in node.names)
        elif isinstance(node, ast.Import):
            yield from ((x.asname or x.name, x.name) for x in node.names)


def imports_of(module):
    """Returns the modules of fusemlp that a module imports, or imports names from."""
    names = (name for _, name in imported_names(module))
    return {x if x in MODULES else x.rpartition(".")[0] for x in names} & MODULES.keys()


def names_used_by(module):
    """Returns the names that a module imports from fusemlp, or reads from its imported modules."""
    bound = {local: name for local, name in imported_names(module) if name.startswith("fusemlp")}

    def full_name(node):
        if isinstance(node, ast.Attribute):
            owner = full_name(node.value)
            return f"{owner}.{node.attr}" if owner in MODULES else None
        if isinstance(node, ast.Name):
            return bound.get(node.id, "fusemlp" if node.id == "fusemlp" else None)
        return None

    return {*bound.values(), *map(full_name, ast.walk(tree_of(module)))} - {None, *MODULES}


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES})
    assert len(list(order.static_order())) == len(MODULES)


def test_imports_point_downwards():
    for module in MODULES.keys() - {"fusemlp"}:
        for imported in imports_of(module):
            own, theirs = (PYTHON_LAYERS.index(x.split(".")[1]) for x in (module, imported))
            assert theirs <= own, f"{module} imports {imported}"


def test_no_folder_has_over_twenty_modules():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_no_class_name_is_defined_twice():
    """The stubs are left out, since they describe classes that C++ defines."""
    modules = (module for module, path in MODULES.items() if path.suffix == ".py")
    nodes = (node for module in modules for node in ast.walk(tree_of(module)))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_estimators_use_at_most_twenty_private_names_of_the_core():
    used = set().union(*(names_used_by(x) for x in MODULES if x.startswith("fusemlp.sklearn")))
    private = {x for x in used if re.search(r"\._(?!_)", x) and not x.startswith("fusemlp.sklearn")}
    # The first is imported by name, and the second is read from an imported module.
    assert {"fusemlp._io.Codec", "fusemlp._checks.number"} <= private
    assert len(private) <= 20, sorted(private)


def test_the_equation_solver_uses_public_names_alone():
    modules = [x for x in MODULES if x.startswith("fusemlp.pde")]
    used = {x for x in set().union(*map(names_used_by, modules)) if not x.startswith("fusemlp.pde")}
    public = {local for local, _ in imported_names("fusemlp") if not local.startswith("_")}
    assert "fusemlp.least_squares.LeastSquares" in used
    assert {x.rpartition(".")[2] for x in used} <= public
    # A private attribute is read only from the object whose method reads it.
    for node in (node for module in modules for node in ast.walk(tree_of(module))):
        if isinstance(node, ast.Attribute) and re.match(r"_(?!_)", node.attr):
            assert ast.unparse(node.value) == "self", ast.unparse(node)


def test_only_the_loader_imports_compiled_code():
    compiled = {"fusemlp._engine.cpu", "fusemlp._engine.native"}
    assert [x for x in MODULES if compiled & imports_of(x)] == ["fusemlp._engine.loader"]


def test_includes_point_downwards():
    for path in (ROOT / "csrc").glob("*/*.?pp"):
        text = path.read_text("utf-8")
        for folder in re.findall(r'#include "(\w+)/', text):
            assert CPP_LAYERS.index(folder) <= CPP_LAYERS.index(path.parent.name), path
        assert path.parent.name == "bindings" or not re.search("#include <(pybind11|Python)", text)
