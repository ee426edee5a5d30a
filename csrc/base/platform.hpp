// All that depends on the operating system or on the kind of processor.
//
// The compilers are GCC and Clang, clang-cl included. They share their attributes, their pragmas
// and __builtin_prefetch, so the other files use those freely.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#if !defined(__GNUC__) && !defined(__clang__)
#error "fusemlp needs GCC or Clang. With Visual Studio, install its C++ Clang tools."
#endif

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#ifdef _WIN32
// <windows.h> would bring macros such as `near` and `small`.
extern "C" __declspec(dllimport) void* GetCurrentProcess();
extern "C" __declspec(dllimport) int GetProcessAffinityMask(void*, unsigned long long*,
                                                            unsigned long long*);
#else
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <link.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

namespace fusemlp {
namespace platform {

// The operating system.

using ForkHandler = void (*)();

#ifdef _WIN32
inline int on_fork(ForkHandler /*before*/, ForkHandler /*parent*/, ForkHandler /*child*/) {
  return 0;
}
// The mask covers one group of up to 64 cores, and is empty for a process that spans several.
inline int cores() {
  unsigned long long own = 0;
  unsigned long long all = 0;
  const bool is_limited = GetProcessAffinityMask(GetCurrentProcess(), &own, &all) && own != all;
  return is_limited ? std::popcount(own) : static_cast<int>(std::thread::hardware_concurrency());
}
#else
inline int on_fork(ForkHandler before, ForkHandler parent, ForkHandler child) noexcept {
  return pthread_atfork(before, parent, child);
}
// This counts all cores, since Python applies the affinity mask and any quota.
inline int cores() {
  static const auto count = static_cast<int>(std::thread::hardware_concurrency());
  return count;
}
#endif

#ifdef __linux__
inline bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }
inline void* loaded_function(const char* name) noexcept { return dlsym(RTLD_DEFAULT, name); }

// Finds the function called `name` in each loaded library whose path contains `part`.
inline std::vector<void*> loaded_functions(const char* part, const char* name) {
  std::vector<std::string> paths;
  const auto add_path = [](dl_phdr_info* library, std::size_t /*size*/, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add_path, &paths);
  std::vector<void*> functions;
  for (const std::string& path : paths) {
    if (path.find(part) == std::string::npos) continue;
    if (void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
      if (void* function = dlsym(library, name)) functions.push_back(function);
      dlclose(library);
    }
  }
  return functions;
}

// Whether this process came from a fork that no exec followed.
inline bool was_forked() noexcept {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  std::array<char, 256> line{};
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    line.at(std::fread(line.data(), 1, line.size() - 1, file)) = 0;
    std::fclose(file);
  }
  // The flags are the seventh field after the program's name, which stands in brackets.
  const char* field = std::strrchr(line.data(), ')');
  for (int skipped = 0; field != nullptr && skipped < 7; ++skipped)
    field = std::strchr(field + 1, ' ');
  return field != nullptr && (std::strtoul(field, nullptr, 10) & kForkedWithoutExec) != 0;
}
#elif defined(_OPENMP)
#error \
    "OpenMP is for Linux alone. Elsewhere, a second copy of its runtime crashes beside PyTorch's."
#endif

// The processor.

enum class Vectors : std::uint8_t { kBaseline, kAvx2, kAvx512 };

#ifdef __x86_64__
// This mode masks all exceptions, rounds to nearest, and flushes subnormal operands and results.
constexpr std::uint64_t kFlushToZero = 0x9FC0;
constexpr std::uint64_t kDefaultMode = 0x1F80;
inline std::uint64_t float_mode() { return _mm_getcsr(); }
inline void set_float_mode(std::uint64_t mode) { _mm_setcsr(mode); }
inline void relax() { _mm_pause(); }

// __builtin_prefetch would prefetch only to read in code that is compiled for any x86-64, although
// all of those processors accept PREFETCHW.
inline void prefetch_to_write(const void* line) { asm volatile("prefetchw (%0)" : : "r"(line)); }

// Returns the registers EAX to EDX. Under clang-cl, <cpuid.h> clashes with <intrin.h>, and
// __builtin_cpu_supports needs a library that is not linked.
inline std::array<unsigned, 4> cpuid(unsigned leaf, unsigned subleaf = 0) {
  std::array<unsigned, 4> found{};
  asm("cpuid"
      : "=a"(found[0]), "=b"(found[1]), "=c"(found[2]), "=d"(found[3])
      : "a"(leaf), "c"(subleaf));
  return found;
}

// Returns the widest vectors that both the processor and the operating system support.
inline Vectors widest_vectors() {
  constexpr unsigned kAvx = 0x1800'1000;     // in leaf 1: FMA, OSXSAVE and AVX
  constexpr unsigned kAvx2 = 0x128;          // in leaf 7: BMI1, AVX2 and BMI2
  constexpr unsigned kAvx512 = 0xD003'0000;  // in leaf 7: F, DQ, CD, BW and VL
  constexpr unsigned kSavesAvx = 0x06;       // the registers that the system saves for a thread
  constexpr unsigned kSavesAvx512 = 0xE6;
  const auto has = [](unsigned found, unsigned bits) { return (found & bits) == bits; };
  if (!has(cpuid(1)[2], kAvx)) return Vectors::kBaseline;
  unsigned saved = 0;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const unsigned features = cpuid(7)[1];
  if (!has(saved, kSavesAvx) || !has(features, kAvx2)) return Vectors::kBaseline;
  return has(saved, kSavesAvx512) && has(features, kAvx512) ? Vectors::kAvx512 : Vectors::kAvx2;
}

// Says whether a processor that has AVX2 or AVX-512 also has VNNI for those vectors.
inline bool has_fused_dots(std::ptrdiff_t vector_bytes) {
  constexpr unsigned kAvx512Vnni = 0x800;
  constexpr unsigned kAvxVnni = 0x10;
  if (vector_bytes == 64) return (cpuid(7)[2] & kAvx512Vnni) != 0;
  return vector_bytes == 32 && cpuid(7)[0] >= 1 && (cpuid(7, 1)[0] & kAvxVnni) != 0;
}

// Says whether a processor with AVX-512 can add two vectors while it multiplies two. AMD's can.
inline bool adds_beside_multiplies() {
  constexpr unsigned kAuth = 0x6874'7541;  // the start of "AuthenticAMD"
  return cpuid(0)[1] == kAuth;
}
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushToZero = 1U << 24U;
constexpr std::uint64_t kDefaultMode = 0;
inline std::uint64_t float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(std::uint64_t mode) {
  asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
inline void relax() { asm volatile("yield"); }
inline void prefetch_to_write(const void* line) { __builtin_prefetch(line, 1); }
inline Vectors widest_vectors() { return Vectors::kBaseline; }

inline bool adds_beside_multiplies() { return false; }

// Says whether the processor has the DotProd extension, as all of Apple's do.
inline bool has_fused_dots(std::ptrdiff_t /*vector_bytes*/) {
#if defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#else
#error "fusemlp runs on x86-64 and 64-bit Arm."
#endif

}  // namespace platform

// Sets this thread's floating-point mode, and restores it at the end of the scope.
class FloatMode {
 public:
  // The default flushes subnormal numbers to zero. The Adam moments of a unit that never fires turn
  // subnormal within 800 steps, and would then slow every step.
  explicit FloatMode(std::uint64_t mode = platform::kFlushToZero) : saved_(platform::float_mode()) {
    platform::set_float_mode(mode);
  }
  ~FloatMode() { platform::set_float_mode(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace fusemlp
