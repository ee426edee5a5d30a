// Says which engines this processor can run. It is compiled for the baseline.
#include <pybind11/pybind11.h>

#include <xsimd/xsimd.hpp>

PYBIND11_MODULE(_cpu, module) {
  pybind11::list names;  // best first
#ifdef __x86_64__
  const auto found = xsimd::available_architectures();
  const bool avx2 = found.avx2 != 0 && found.fma3_avx2 != 0 && __builtin_cpu_supports("bmi2") != 0;
  if (avx2 && found.avx512bw != 0 && found.avx512dq != 0 &&
      __builtin_cpu_supports("avx512vl") != 0) {
    names.append("avx512");
  }
  if (avx2) names.append("avx2");
#endif
  names.append("baseline");
  module.attr("instruction_sets") = pybind11::tuple(names);
}
