//! Every symbol of NCCL 2.28. One that were left out could bind to NVIDIA's library, which would then be given our handles.

use crate::abi::{Code, Config, Handle, Out, UniqueId, VERSION, list, required};
use crate::{calls, communicators, errors, group, handles, memory};
use ignis_core::communicator::stream_rank::Action::*;
use ignis_core::communicator::stream_rank::StreamRank;
use ignis_error::Error;
use std::ffi::{c_char, c_int};

/// Exports each function, also under the name with a `p` that profilers use.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)+) => {$(
        const _: () = {
            #[allow(unused_unsafe, clippy::too_many_arguments)]
            unsafe fn run($($argument: $type),*) -> $result {
                // SAFETY: nccl.h says what a caller must promise.
                unsafe { $body }
            }

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain($($argument: $type),*) -> $result {
                // SAFETY: as above.
                unsafe { run($($argument),*) }
            }

            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn profiled($($argument: $type),*) -> $result {
                // SAFETY: as above.
                unsafe { run($($argument),*) }
            }
        };
    )+};
}

/// For functions that return an `ncclResult_t`.
macro_rules! export_guarded {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = $body:expr;)+) => {
        export! { $(fn $name($($argument: $type),*) -> Code = errors::guard(stringify!($name), || $body);)+ }
    };
}

/// For functions that only fail, and so never look at their arguments. One that cannot return a code prints its error.
macro_rules! export_missing {
    ($($name:ident),+) => {
        export_guarded! { $(fn $name() = Err(missing());)+ }
    };
    ($($name:ident),+ => $result:ty = $value:expr) => {
        export! { $(fn $name() -> $result = { errors::print(stringify!($name), &missing()); $value };)+ }
    };
}

export! {
    fn ncclGetErrorString(code: c_int) -> *const c_char = errors::name_of(code);
    fn ncclGetLastError(_comm: Handle) -> *const c_char = errors::last();
}

export_guarded! {
    fn ncclGetVersion(version: Out<c_int>) = required("the version", version).map(|version| *version = VERSION);
    fn ncclMemAlloc(pointer: Out<u64>, bytes: usize) = memory::allocate(pointer, bytes);
    fn ncclMemFree(pointer: u64) = memory::free(pointer);

    fn ncclGetUniqueId(id: Out<UniqueId>) = communicators::unique_id(id);
    fn ncclCommInitRank(comm: Out<Handle>, size: c_int, id: UniqueId, rank: c_int) =
        communicators::init(comm, size, Ok(&[id]), rank, None);
    fn ncclCommInitRankConfig(comm: Out<Handle>, size: c_int, id: UniqueId, rank: c_int, config: Option<&Config>) =
        communicators::init(comm, size, Ok(&[id]), rank, config);
    fn ncclCommInitRankScalable(comm: Out<Handle>, size: c_int, rank: c_int, count: c_int, ids: *const UniqueId, config: Option<&Config>) =
        communicators::init(comm, size, list("the ids", ids, count), rank, config);
    fn ncclCommInitAll(comms: *mut Handle, count: c_int, gpus: *const c_int) = communicators::init_all(comms, count, gpus);
    fn ncclCommSplit(comm: Handle, color: c_int, key: c_int, part: Out<Handle>, config: Option<&Config>) =
        communicators::split(comm, color, key, part, config);
    fn ncclCommShrink(comm: Handle, excluded: *const c_int, count: c_int, rest: Out<Handle>, config: Option<&Config>, flags: c_int) =
        communicators::shrink(comm, list("the ranks to exclude", excluded, count), rest, config, flags);
    fn ncclCommFinalize(comm: Handle) = if comm == 0 { Ok(()) } else { handles::find(comm)?.rank.finish() };
    fn ncclCommDestroy(comm: Handle) = communicators::end(comm, StreamRank::destroy);
    fn ncclCommAbort(comm: Handle) = communicators::end(comm, |rank| { rank.abort(); Ok(()) });

    fn ncclCommCount(comm: Handle, size: Out<c_int>) = communicators::describe(comm, size, |rank| rank.place.size);
    fn ncclCommUserRank(comm: Handle, rank: Out<c_int>) = communicators::describe(comm, rank, |rank| rank.place.rank);
    fn ncclCommCuDevice(comm: Handle, gpu: Out<c_int>) = communicators::describe(comm, gpu, |rank| rank.context.device);
    fn ncclCommGetAsyncError(comm: Handle, error: Out<Code>) = communicators::async_error(comm, error);

    fn ncclGroupStart() = group::begin();
    fn ncclGroupEnd() = group::end();
    fn ncclRedOpCreatePreMulSum(op: Out<c_int>, scalar: *const u8, dtype: c_int, residence: c_int, comm: Handle) =
        calls::create_op(op, scalar, dtype, residence, comm);
    fn ncclRedOpDestroy(op: c_int, comm: Handle) = handles::find(comm)?.remove_op(op);

    fn ncclAllReduce(input: u64, output: u64, count: usize, dtype: c_int, op: c_int, comm: Handle, stream: usize) =
        calls::make(|op, _| AllReduce(op), op, 0, (input, output, count, dtype, comm, stream));
    fn ncclReduce(input: u64, output: u64, count: usize, dtype: c_int, op: c_int, root: c_int, comm: Handle, stream: usize) =
        calls::make(|op, root| Reduce { op, root }, op, root, (input, output, count, dtype, comm, stream));
    fn ncclReduceScatter(input: u64, output: u64, count: usize, dtype: c_int, op: c_int, comm: Handle, stream: usize) =
        calls::make(|op, _| ReduceScatter(op), op, 0, (input, output, count, dtype, comm, stream));
    fn ncclBroadcast(input: u64, output: u64, count: usize, dtype: c_int, root: c_int, comm: Handle, stream: usize) =
        calls::make(|_, root| Broadcast { root }, 0, root, (input, output, count, dtype, comm, stream));
    fn ncclBcast(tensor: u64, count: usize, dtype: c_int, root: c_int, comm: Handle, stream: usize) =
        calls::make(|_, root| Broadcast { root }, 0, root, (tensor, tensor, count, dtype, comm, stream));
    fn ncclAllGather(input: u64, output: u64, count: usize, dtype: c_int, comm: Handle, stream: usize) =
        calls::make(|_, _| AllGather, 0, 0, (input, output, count, dtype, comm, stream));
    fn ncclAlltoAll(input: u64, output: u64, count: usize, dtype: c_int, comm: Handle, stream: usize) =
        calls::make(|_, _| AllToAll, 0, 0, (input, output, count, dtype, comm, stream));
    fn ncclGather(input: u64, output: u64, count: usize, dtype: c_int, root: c_int, comm: Handle, stream: usize) =
        calls::make(|_, root| Gather { root }, 0, root, (input, output, count, dtype, comm, stream));
    fn ncclScatter(input: u64, output: u64, count: usize, dtype: c_int, root: c_int, comm: Handle, stream: usize) =
        calls::make(|_, root| Scatter { root }, 0, root, (input, output, count, dtype, comm, stream));
    fn ncclSend(input: u64, count: usize, dtype: c_int, peer: c_int, comm: Handle, stream: usize) =
        calls::make(|_, to| Send { to }, 0, peer, (input, 0, count, dtype, comm, stream));
    fn ncclRecv(output: u64, count: usize, dtype: c_int, peer: c_int, comm: Handle, stream: usize) =
        calls::make(|_, from| Recv { from }, 0, peer, (0, output, count, dtype, comm, stream));
}

export_missing!(
    ncclCommRegister,
    ncclCommDeregister,
    ncclCommWindowRegister,
    ncclCommWindowDeregister,
    ncclCommRevoke,
    ncclCommQueryProperties,
    ncclGroupSimulateEnd,
    ncclDevCommCreate,
    ncclDevCommDestroy,
    ncclGinBarrierCreateRequirement,
    ncclLsaBarrierCreateRequirement,
    ncclLLA2ACreateRequirement
);
export_missing!(ncclTeamWorld, ncclTeamLsa, ncclTeamRail => Team = Team { size: 0, rank: -1, stride: 0 });
export_missing!(ncclTeamRankToWorld, ncclTeamRankToLsa, ncclLLA2ACalcSlots => c_int = -1);
export_missing!(ncclResetDebugInit, ncclResetDebugInitInternal => () = ());

/// An `ncclTeam_t`.
#[repr(C)]
struct Team {
    size: c_int,
    rank: c_int,
    stride: c_int,
}

fn missing() -> Error {
    Error::Communicator("This library does not have that function of NCCL".into())
}
