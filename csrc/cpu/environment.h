// The thread's floating-point control and status registers.
#pragma once

#include "../layout.h"

namespace mpbench {

#if defined(__x86_64__)
constexpr u32 kIeeeControl = 0x1f80, kInexact = 0x20;
MP_INLINE u32 control() {
  u32 state;
  asm volatile("stmxcsr %0" : "=m"(state) : : "memory");
  return state;
}
MP_INLINE void set_control(u32 state) { asm volatile("ldmxcsr %0" : : "m"(state) : "memory"); }
MP_INLINE u32 status() { return control(); }
MP_INLINE void set_status(u32 state) { set_control(state); }
#elif defined(__aarch64__)
constexpr u64 kIeeeControl = 0, kInexact = 0x10;
MP_INLINE u64 control() {
  u64 state;
  asm volatile("mrs %0, fpcr" : "=r"(state) : : "memory");
  return state;
}
MP_INLINE u64 status() {
  u64 state;
  asm volatile("mrs %0, fpsr" : "=r"(state) : : "memory");
  return state;
}
MP_INLINE void set_control(u64 state) { asm volatile("msr fpcr, %0" : : "r"(state) : "memory"); }
MP_INLINE void set_status(u64 state) { asm volatile("msr fpsr, %0" : : "r"(state) : "memory"); }
#else
#error "mpbench's CPU kernels need x86-64 or AArch64"
#endif

// Gives this thread IEEE arithmetic for a while: torch.set_flush_denormal may have changed it.
class IeeeScope {
  decltype(control()) saved = control();

 public:
  IeeeScope() { set_control(kIeeeControl); }
  ~IeeeScope() { set_control(saved); }
};

// Arithmetic on values that are loaded after this cannot move ahead of it.
MP_INLINE void clear_inexact() {
  if (const auto state = status(); state & kInexact) set_status(state & ~kInexact);
}

// Whether anything since clear_inexact, in all the work that led to `result`, was inexact.
template <class T>
MP_INLINE bool inexact_before(T result) {
  asm volatile("" : : "m"(result));
  return status() & kInexact;
}

}  // namespace mpbench
