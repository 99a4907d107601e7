//! The part of `ucp.h` that we use, in the layouts of UCX 1.13. Later versions only add fields at the ends, and read
//! no field that a mask does not name.

use crate::c_binding::{constants, functions, structs};
use std::ffi::{c_char, c_int, c_uint, c_void};

pub type Handle = *mut c_void;
/// A packed enum.
pub type Status = i8;
pub type ErrorCallback = unsafe extern "C" fn(argument: *mut c_void, endpoint: Handle, status: Status);
pub type MessageCallback =
    unsafe extern "C" fn(*mut c_void, *const c_void, usize, *mut c_void, usize, *const c_void) -> Status;

constants! {
    UCS_OK: Status = 0;
    UCS_INPROGRESS: Status = 1;
    UCS_ERR_BUSY: Status = -15;
    UCS_ERR_LAST: Status = -100;
    UCS_THREAD_MODE_SERIALIZED: c_int = 1;
    UCS_MEMORY_TYPE_HOST: c_int = 0;
    UCS_MEMORY_TYPE_CUDA: c_int = 1;
    UCP_PARAM_FIELD_FEATURES: u64 = 1;
    UCP_FEATURE_TAG: u64 = 1;
    UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    UCP_FEATURE_AM: u64 = 1 << 6;
    UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
    UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    UCP_WORKER_ATTR_FIELD_ADDRESS: u64 = 1 << 1;
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS: u64 = 1 << 2;
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY: u32 = 1;
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: u64 = 1 << 1;
    UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    UCP_ERR_HANDLING_MODE_PEER: c_int = 1;
    UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_ID: u64 = 1;
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS: u64 = 1 << 1;
    UCP_AM_HANDLER_PARAM_FIELD_CB: u64 = 1 << 2;
    UCP_AM_HANDLER_PARAM_FIELD_ARG: u64 = 1 << 3;
    UCP_AM_FLAG_WHOLE_MSG: u32 = 1;
    UCP_AM_SEND_FLAG_REPLY: u32 = 1 << 0;
    UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1;
    UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
}

structs! {
    Params = "ucp_params_t" {
        field_mask: u64, features: u64, request_size: usize, request_init: usize, request_cleanup: usize,
        tag_sender_mask: u64, mt_workers_shared: c_int, estimated_num_eps: usize, estimated_num_ppn: usize, name: usize,
    }
    ContextAttributes = "ucp_context_attr_t" {
        field_mask: u64, request_size: usize, thread_mode: c_int, memory_types: u64, name: [c_char; 32],
    }
    WorkerParams = "ucp_worker_params_t" {
        field_mask: u64, thread_mode: c_int, cpu_mask: [u64; 16], events: c_uint, user_data: usize, event_fd: c_int,
        flags: u64, name: usize, am_alignment: usize, client_id: u64,
    }
    WorkerAttributes = "ucp_worker_attr_t" {
        field_mask: u64, thread_mode: c_int, address_flags: u32, address: usize, address_length: usize,
        max_am_header: usize, name: [c_char; 32], max_debug_string: usize,
    }
    ErrorHandler = "ucp_err_handler_t" { cb: Option<ErrorCallback>, arg: usize }
    EndpointParams = "ucp_ep_params_t" {
        field_mask: u64, address: usize, err_mode: c_int, err_handler: ErrorHandler, user_data: usize, flags: c_uint,
        sockaddr: [usize; 2], conn_request: usize, name: usize, local_sockaddr: [usize; 2],
    }
    HandlerParams = "ucp_am_handler_param_t" {
        field_mask: u64, id: c_uint, flags: u32, cb: Option<MessageCallback>, arg: usize,
    }
    RequestParams = "ucp_request_param_t" {
        op_attr_mask: u32, flags: u32, request: usize, cb: usize, datatype: u64, user_data: usize, reply_buffer: usize,
        memory_type: c_int, recv_info: usize, memh: usize,
    }
}

// What returns a `Handle` returns null if it is done, a negative status if it has failed, and else a request.
functions! {
    ucp_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
    ucs_status_string(Status) -> *const c_char;
    ucm_vm_munmap(*mut c_void, usize);
    ucp_config_read(*const c_char, *const c_char, *mut Handle) -> Status;
    ucp_config_modify(Handle, *const c_char, *const c_char) -> Status;
    ucp_config_release(Handle);
    ucp_init_version(c_uint, c_uint, *const Params, Handle, *mut Handle) -> Status;
    ucp_context_query(Handle, *mut ContextAttributes) -> Status;
    ucp_context_print_info(Handle, *mut libc::FILE);
    ucp_cleanup(Handle);
    ucp_worker_create(Handle, *const WorkerParams, *mut Handle) -> Status;
    ucp_worker_query(Handle, *mut WorkerAttributes) -> Status;
    ucp_worker_release_address(Handle, usize);
    ucp_worker_set_am_recv_handler(Handle, *const HandlerParams) -> Status;
    ucp_worker_get_efd(Handle, *mut c_int) -> Status;
    ucp_worker_progress(Handle) -> c_uint;
    ucp_worker_arm(Handle) -> Status;
    ucp_worker_destroy(Handle);
    ucp_ep_create(Handle, *const EndpointParams, *mut Handle) -> Status;
    ucp_ep_print_info(Handle, *mut libc::FILE);
    ucp_ep_flush_nbx(Handle, *const RequestParams) -> Handle;
    ucp_ep_close_nbx(Handle, *const RequestParams) -> Handle;
    ucp_am_send_nbx(Handle, c_uint, *const c_void, usize, *const u8, usize, *const RequestParams) -> Handle;
    ucp_tag_send_nbx(Handle, *const c_void, usize, u64, *const RequestParams) -> Handle;
    ucp_tag_recv_nbx(Handle, *mut c_void, usize, u64, u64, *const RequestParams) -> Handle;
    ucp_request_check_status(Handle) -> Status;
    ucp_request_cancel(Handle, Handle);
    ucp_request_free(Handle);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::c_binding::Claims;

    #[test]
    fn layouts_and_constants_are_those_of_the_header() {
        Claims::new(CONSTANTS, FIELDS, Functions::SIGNATURES)
            .and(format!("sizeof(ucs_status_t) == {}", size_of::<Status>()))
            .assert_after("#include <ucp/api/ucp.h>\n#include <ucm/api/ucm.h>");
    }
}
