// Says which instruction sets this processor can run. It must load before any engine does.
#include <Python.h>

#include "base/platform.hpp"

namespace {

// Returns the names of the instruction sets, with the best first.
PyObject* instruction_sets(PyObject* /*module*/, PyObject* /*unused*/) {
  using fusemlp::platform::Vectors;
  const Vectors widest = fusemlp::platform::widest_vectors();
  if (widest == Vectors::kAvx512) return Py_BuildValue("(sss)", "avx512", "avx2", "baseline");
  if (widest == Vectors::kAvx2) return Py_BuildValue("(ss)", "avx2", "baseline");
  return Py_BuildValue("(s)", "baseline");
}

PyMethodDef methods[] = {{"instruction_sets", instruction_sets, METH_NOARGS, nullptr}, {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit_cpu() { return PyModuleDef_Init(&definition); }
