import pytest

from fusemlp._engine import loader
from fusemlp._engine.specs import ThreadPolicy

# FUSEMLP_ISA may name an instruction set that the processor does not list, as in emulation.
INSTRUCTION_SETS = [
    *filter(loader.is_built, dict.fromkeys([loader.instruction_set, *loader.runnable]))
]


@pytest.fixture(params=INSTRUCTION_SETS)
def engine(request, monkeypatch):
    """Runs a test on each instruction set, with every thread that it asks for."""
    module = loader.import_engine(request.param)
    monkeypatch.setattr(loader, "native", module)
    module.set_thread_policy(ThreadPolicy.ALL)
    yield module
    module.set_thread_policy(ThreadPolicy.TUNED)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param
