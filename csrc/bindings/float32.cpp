#include "bindings/engine.hpp"

template void fusemlp::bind_engine<float>(pybind11::module_);
