//! The links between the GPUs of several processes: how they are wired, and whether they work.

use crate::communicator::Options;
use crate::control::{Group, Members, each_of};
use crate::memory::Device;
use crate::peer_access::{self, RemoteTarget};
use crate::topology::{Matrix, Wiring};
use ignis_error::{Error, Result};
use ignis_sys::Caller;
use ignis_sys::gpu::{DeviceManager, Driver};

/// `devices` are those of all ranks, with GPUs numbered as in `bus_ids`.
pub fn discover(
    group: &mut Group,
    options: &Options,
    devices: &[Device],
    bus_ids: &[&str],
    caller: &mut dyn Caller,
) -> Result<Matrix> {
    let read = |id: &usize| Ok(Wiring::read(Driver::gpu(*id)?, bus_ids));
    let own = caller.once(|| options.gpus().iter().map(read).collect::<Result<Vec<_>>>())?;
    // A process on the host reports no wiring, so the list has one entry for each rank on a GPU.
    let of_ranks = group.gather("initialize!", &own, caller)?.concat();
    let numbers =
        devices.iter().filter_map(|device| if let Device::Gpu(number) = device { Some(*number) } else { None });
    let mut wirings = vec![Wiring::default(); bus_ids.len()];
    for (number, wiring) in numbers.zip(of_ranks) {
        wirings[number] = wiring;
    }
    Matrix::of_wirings(&wirings, !options.settings.no_peer_access)
}

/// Whether every GPU of each node can address the memory of all the others there. `gpus` are this process's, each once.
pub fn can_map_each_other(
    group: &mut Group,
    options: &Options,
    gpus: &[usize],
    caller: &mut dyn Caller,
) -> Result<bool> {
    let own = caller.once(|| gpus.iter().map(|&gpu| RemoteTarget::of(gpu)).collect::<Result<Vec<_>>>())?;
    let targets = group.gather("initialize!", &own, caller)?;
    let members = group.members.clone();
    let works = match test_own_links(&members, options, gpus, &targets, caller) {
        Err(Error::Timeout { message, ranks }) if ranks.is_empty() => {
            return Err(Error::Timeout { message, ranks: members.own_ranks().collect() });
        }
        outcome => outcome?,
    };
    Ok(group.gather("initialize!", &works, caller)?.into_iter().all(|works| works))
}

/// Tests the links from this process's GPUs. `targets` are those of each process.
fn test_own_links(
    members: &Members,
    options: &Options,
    gpus: &[usize],
    targets: &[Vec<RemoteTarget>],
    caller: &mut dyn Caller,
) -> Result<bool> {
    let mut near = each_of(members.others() | 1 << members.me).flat_map(|process| &targets[process]);
    if options.settings.no_peer_access && near.any(|target| target.uuid != targets[members.me][0].uuid) {
        return Ok(false);
    }
    for (one, other) in DeviceManager::new(gpus).pairs().filter(|(one, other)| one < other) {
        if !peer_access::connect(one, other, options.timeout, caller)? {
            return Ok(false);
        }
    }
    for process in each_of(members.others()) {
        for target in &targets[process] {
            let Some(id) = target.id else { return Ok(false) };
            let mapping = match members.import(process, id, gpus, caller) {
                Err(Error::Device(_) | Error::Transport(_)) => return Ok(false),
                outcome => outcome?,
            };
            for &gpu in gpus {
                // SAFETY: the mapping has just been made for these GPUs.
                if !unsafe { target.test(gpu, mapping.clone(), options.timeout, caller)? } {
                    return Ok(false);
                }
            }
        }
    }
    Ok(true)
}
