//! How communicators start and end.

use crate::abi::{self, Code, Handle, NO_COLOR, Out, SHRINK_ABORT, UniqueId, natural, required};
use crate::group::{self, Start};
use crate::{errors, handles};
use ignis_core::communicator::stream_rank::{Address, Config, Place, StreamRank};
use ignis_error::{Result, bail};
use ignis_plan::MAX_RANKS;
use ignis_sys::gpu::Context;
use ignis_sys::os::process::variable;
use std::ffi::c_int;
use std::sync::Once;

const DEFAULT: Config = Config { max_blocks: None, alarm: errors::alarm };

pub fn unique_id(id: Out<UniqueId>) -> Result<()> {
    let id = required("the id", id)?;
    Address::issue(variable("NCCL_SOCKET_IFNAME").as_deref()).map(|address| id.0 = address.to_bytes())
}

/// Without a config, it is the `inherited` one.
fn config_of(config: Option<&abi::Config>, inherited: Config) -> Result<Config> {
    config.map_or(Ok(inherited), |config| Ok(Config { max_blocks: config.max_blocks()?, ..DEFAULT }))
}

/// The program has its handle at once, even in a group.
fn start(
    out: &mut Handle,
    parent: Option<Handle>,
    run: impl FnOnce() -> Result<Option<StreamRank>> + Send + 'static,
) -> Start {
    static AT_EXIT: Once = Once::new();
    extern "C" fn leave() {
        errors::guard("atexit", || {
            ignis_core::control::network::leave_all();
            ignis_sys::gpu::stop_retiring();
            Ok(())
        });
    }
    // SAFETY: the library is never unloaded.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(leave) });
    *out = handles::issue();
    Start { handle: *out, parent: parent.unwrap_or(*out), run: Box::new(run) }
}

/// The handle is null after an error.
fn start_one(out: Out<Handle>, make: impl FnOnce(&mut Handle) -> Result<Start>) -> Result<()> {
    let mut handle = 0;
    let starts =
        required("the new communicator", out.as_ref()).and_then(|_| make(&mut handle)).map(|start| vec![start]);
    let outcome = group::add_starts(starts);
    out.into_iter().for_each(|out| *out = if outcome.is_ok() { handle } else { 0 });
    outcome
}

/// Of several ids, the first is enough.
pub fn init(
    out: Out<Handle>,
    size: c_int,
    ids: Result<&[UniqueId]>,
    rank: c_int,
    config: Option<&abi::Config>,
) -> Result<()> {
    start_one(out, |out| {
        let Some(id) = ids?.first() else { bail!(Argument, "There must be at least one unique id") };
        let place = Place { rank: natural("rank", rank)?, size: natural("number of ranks", size)? };
        let (address, config, context) =
            (Address::from_bytes(&id.0)?, config_of(config, DEFAULT)?, Context::of_current_gpu()?);
        Ok(start(out, None, move || StreamRank::join(&address, place, context, config).map(Some)))
    })
}

/// # Safety
/// Unless they are null, both pointers must be to `count` values.
pub unsafe fn init_all(outs: *mut Handle, count: c_int, gpus: *const c_int) -> Result<()> {
    let starts = || {
        let size @ 1..=MAX_RANKS = count as usize else {
            bail!(Argument, "The number of GPUs is {count}, but must be 1 to {MAX_RANKS}")
        };
        required("the communicators", (!outs.is_null()).then_some(()))?;
        let address = Address::on_loopback()?;
        let of_rank = |rank: usize| {
            // SAFETY: the caller's promise.
            let (out, gpu) =
                unsafe { (&mut *outs.add(rank), if gpus.is_null() { rank as c_int } else { *gpus.add(rank) }) };
            let context = Context::primary(natural("GPU", gpu)?)?;
            Ok(start(out, None, move || StreamRank::join(&address, Place { rank, size }, context, DEFAULT).map(Some)))
        };
        (0..size).map(of_rank).collect()
    };
    group::add_starts(starts())
}

pub fn split(parent: Handle, color: c_int, key: c_int, out: Out<Handle>, config: Option<&abi::Config>) -> Result<()> {
    start_one(out, |out| {
        let comm = handles::find(parent)?;
        let color = (color != NO_COLOR).then(|| natural("color", color)).transpose()?.map(|color| color as i64);
        let (config, mut unused) = (config_of(config, comm.rank.config)?, 0);
        Ok(start(if color.is_some() { out } else { &mut unused }, Some(parent), move || {
            comm.rank.split(color, key.into(), config)
        }))
    })
}

pub fn shrink(
    parent: Handle,
    excluded: Result<&[c_int]>,
    out: Out<Handle>,
    config: Option<&abi::Config>,
    flags: c_int,
) -> Result<()> {
    start_one(out, |out| {
        let comm = handles::find(parent)?;
        let excluded = excluded?.iter().map(|&rank| natural("rank to exclude", rank)).collect::<Result<Vec<_>>>()?;
        if flags & !SHRINK_ABORT != 0 {
            bail!(Argument, "The flags are {flags}, but must be NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT");
        }
        let config = config_of(config, comm.rank.config)?;
        Ok(start(out, Some(parent), move || comm.rank.shrink(&excluded, flags == SHRINK_ABORT, config).map(Some)))
    })
}

/// A null handle is allowed, and ends nothing. The handle stays good meanwhile, so that another thread can abort.
pub fn end(handle: Handle, how: impl FnOnce(&StreamRank) -> Result<()>) -> Result<()> {
    if handle == 0 {
        return Ok(());
    }
    let outcome = how(&handles::find(handle)?.rank);
    handles::remove(handle);
    outcome
}

pub fn describe(handle: Handle, out: Out<c_int>, ask: fn(&StreamRank) -> usize) -> Result<()> {
    *required("the result", out)? = ask(&handles::find(handle)?.rank) as c_int;
    Ok(())
}

pub fn async_error(handle: Handle, out: Out<Code>) -> Result<()> {
    let (out, comm) = (required("the result", out)?, handles::find(handle)?);
    let source = || format!("rank {}", comm.rank.place.rank);
    *out = comm.rank.check_health().map_or_else(|error| errors::record(&source(), &error), |()| Code::Success);
    Ok(())
}
