#include "bindings/engine.hpp"

template void fusemlp::bind_engine<double>(pybind11::module_);
