import importlib

import pytest

from fusemlp import _core, _cpu

# FUSEMLP_ISA may name one that the processor does not list, such as the emulated one.
INSTRUCTION_SETS = [
    name
    for name in dict.fromkeys([_core.instruction_set, *_cpu.instruction_sets])
    if importlib.util.find_spec(f"fusemlp._engine_{name}")
]


@pytest.fixture(params=INSTRUCTION_SETS)
def engine(request, monkeypatch):
    """Runs a test on each instruction set, with every thread that it asks for."""
    module = importlib.import_module(f"fusemlp._engine_{request.param}")
    monkeypatch.setattr(_core, "engine", module)
    module.set_exact_threads(True)
    yield module
    module.set_exact_threads(False)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param
