// A libucp for the stand-in, whose adapter reads and writes GPU memory by itself, as under GPUDirect RDMA. It passes all else on to
// the system's UCX, and logs each transfer of GPU memory.
#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

// As in src/memory.rs.
constexpr uintptr_t GPU_ADDRESS = 1ull << 50;

// Returns the address at which the host keeps the buffer.
static void* on_host(const void* buffer, ucp_request_param_t& param) {
  const uintptr_t address = uintptr_t(buffer);
  const bool is_on_gpu = param.memory_type == UCS_MEMORY_TYPE_CUDA, is_right = is_on_gpu == bool(address & GPU_ADDRESS);
  if (is_on_gpu || !is_right) {
    FILE* log = fopen(getenv("STAND_IN_LOG"), "a");
    fputs(is_right ? "adapter\n" : "violation UCX: it is given the wrong kind of memory\n", log);
    fclose(log);
  }
  param.memory_type = UCS_MEMORY_TYPE_HOST;
  return reinterpret_cast<void*>(address & ~GPU_ADDRESS);
}

extern "C" ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t* attributes) {
  const ucs_status_t status = REAL(ucp_context_query)(context, attributes);
  attributes->memory_types |= 1 << UCS_MEMORY_TYPE_CUDA;
  return status;
}

extern "C" ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h endpoint, const void* buffer, size_t bytes, ucp_tag_t tag, const ucp_request_param_t* given) {
  ucp_request_param_t param = *given;
  const void* source = on_host(buffer, param);
  return REAL(ucp_tag_send_nbx)(endpoint, source, bytes, tag, &param);
}

extern "C" ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void* buffer, size_t bytes, ucp_tag_t tag, ucp_tag_t mask, const ucp_request_param_t* given) {
  ucp_request_param_t param = *given;
  void* target = on_host(buffer, param);
  return REAL(ucp_tag_recv_nbx)(worker, target, bytes, tag, mask, &param);
}
