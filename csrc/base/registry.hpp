// A list of types that have a `name`, looked up at run time.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace fusemlp {

[[noreturn]] inline void throw_unknown_name(std::string_view name) {
  throw std::invalid_argument("The engine has nothing called '" + std::string(name) + "'.");
}

template <class... Entries>
struct Registry {
  template <class... More>
  using With = Registry<Entries..., More...>;

  static std::vector<std::string_view> names() { return {Entries::name...}; }

  // Calls body(Entry{}) for the entry of that name.
  template <class Body>
  static void find(std::string_view name, const Body& body) {
    if (!((name == Entries::name && (body(Entries{}), true)) || ...)) throw_unknown_name(name);
  }
};

}  // namespace fusemlp
