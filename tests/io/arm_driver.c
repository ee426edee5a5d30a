/* Runs model.c under qemu, on each row of floats in the file "rows", and writes "results".
   It reaches the files by Arm's semihosting, and needs no C library. */
#include <stddef.h>
#include <stdint.h>

#include "model.h"

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, HAS_FINISHED = 0x20026 };

static uintptr_t host(int operation, const void* arguments) {
  register uintptr_t r0 __asm__("r0") = operation;
  register const void* r1 __asm__("r1") = arguments;
#if __ARM_ARCH_PROFILE == 'M'
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
#else
  __asm__ volatile("svc 0xab" : "+r"(r0) : "r"(r1) : "memory");
#endif
  return r0;
}
#define CALL(operation, ...) host(operation, (const uintptr_t[]){__VA_ARGS__})

/* Compilers call these two for plain loops. */
void* memset(void* to, int byte, size_t size) {
  while (size--) ((volatile char*)to)[size] = (char)byte;
  return to;
}

void* memcpy(void* to, const void* from, size_t size) {
  while (size--) ((volatile char*)to)[size] = ((const char*)from)[size];
  return to;
}

__attribute__((noinline)) static void predict_all(void) {
  float row[MODEL_INPUTS], result[MODEL_OUTPUTS];
  const uintptr_t rows = CALL(OPEN, (uintptr_t)"rows", 1, 4);
  const uintptr_t results = CALL(OPEN, (uintptr_t)"results", 5, 7);
  while (CALL(READ, rows, (uintptr_t)row, sizeof row) == 0) {
    model_predict(row, result);
    CALL(WRITE, results, (uintptr_t)result, sizeof result);
  }
}

void _start(void) {
#if __ARM_ARCH_PROFILE == 'M' && defined(__ARM_FP)
  *(volatile uint32_t*)0xe000ed88 = 0xf00000; /* turns the floating-point unit on */
  __asm__ volatile("isb" ::: "memory");
#endif
  predict_all();
  host(EXIT, (const void*)HAS_FINISHED);
}

static void on_fault(void) { host(EXIT, 0); }

/* Link this at address 0. The stack starts at the end of a micro:bit's 16 KB of RAM. */
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20004000, _start, on_fault, on_fault};
