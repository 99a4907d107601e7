// One of the gem's kernels as a library that the stand-in loads. SOURCE is its file, and NAME its function.
#include SOURCE

template <class P>
P parameter_of(void (*)(P));
using Parameter = decltype(parameter_of(NAME));

template <class P>
static bool has_receipt(const P& parameter) {
  if constexpr (requires { parameter.receipt; }) return parameter.receipt != 0;
  else return false;
}

__attribute__((noinline)) static void call_kernel(const Parameter* parameter) { NAME(*parameter); }

#define EXPORTED extern "C" __attribute__((visibility("default"), no_sanitize_thread))

EXPORTED u64 parameter_bytes() { return sizeof(Parameter); }
EXPORTED bool is_sanitized() { return IS_SANITIZED; }

// Whether the host watches memory for the launch's end, rather than asking the driver.
EXPORTED bool is_watched(const Parameter* parameter) { return has_receipt(*parameter); }

EXPORTED void run_thread(Thread* self) {
  void* fiber = new_fiber();
  enter_fiber(fiber);
  running_thread = self;
  comes_after(self->last_launch);
  call_kernel(static_cast<const Parameter*>(self->parameter));
  comes_before(self->this_launch);
  leave_fiber();
  destroy_fiber(fiber);
}
