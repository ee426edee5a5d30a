// The extension module of one instruction set. CMake names it.
#include "bindings/engine.hpp"

PYBIND11_MODULE(FUSEMLP_MODULE, module) {
  using namespace fusemlp;
  bind_engine<float>(module.def_submodule("float32"));
  bind_engine<double>(module.def_submodule("float64"));

  module.attr("activations") = Activations::names();
  module.attr("costs") = Costs::names();
  module.attr("optimizers") = Optimizers::names();
  module.attr("vector_bytes") = kVectorBytes;
#ifdef _OPENMP
  module.attr("has_openmp") = true;
#else
  module.attr("has_openmp") = false;
#endif

  // NumPy lacks these two, and the predicted distributions need them.
  module.def("erfc", py::vectorize([](double x) { return std::erfc(x); }));
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the GIL is held
  module.def("lgamma", py::vectorize([](double x) { return std::lgamma(x); }));

  module.def("available_threads", &available_threads);
  module.def("set_exact_threads", [](bool exact) { exact_threads = exact; });
  module.def("permutation", [](Index size, std::uint64_t seed, std::uint64_t counter) {
    py::array_t<std::int64_t> order(size);
    const std::span items(order.mutable_data(), size);
    {
      const NoGil no_gil;
      permute(items, draw(seed, counter));
    }
    return order;
  });
}
