#pragma once
#include <cstdlib>
struct Knob { const char* name; long fallback; long value; };
inline Knob* all_knobs[4096];
inline int knob_count = 0;
inline void reknob() { for (int i = 0; i < knob_count; ++i) { const char* s = std::getenv(all_knobs[i]->name); all_knobs[i]->value = s ? std::atol(s) : all_knobs[i]->fallback; } }
template <class F> struct KnobOf { static inline Knob knob = F{}(); static inline int registered = (all_knobs[knob_count++] = &knob, reknob(), 0); };
template <class F> [[gnu::always_inline]] inline long knob_value(F) { (void)&KnobOf<F>::registered; return KnobOf<F>::knob.value; }
#define KNOB(name, value) knob_value([] { return Knob{#name, value, value}; })
