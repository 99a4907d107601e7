//! Modules, launches and graphs.

use super::{Status, call, fetch};
use crate::graph::{Node, UserObject};
use crate::kernel::{Function, blocks_a_multiprocessor};
use crate::report::{Result, violation};
use crate::schedule::Work;
use crate::world::{Handle, World, current, find, new_handle};
use std::ffi::{CStr, c_char, c_void};

/// The start of a `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
struct KernelNode {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    parameters: *const *const c_void,
}

fn function(world: &mut World, handle: Handle) -> Result<&Function> {
    let function = find(&mut world.functions, handle, "function")?;
    current()?.must_own("function", function.context)?;
    Ok(function)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: &mut Handle, ptx: *const c_char) -> Status {
    fetch("cuModuleLoadData", module, |world| {
        // SAFETY: the caller's promise.
        let (handle, ptx) = (new_handle(), unsafe { CStr::from_ptr(ptx) });
        world.functions.insert(handle, Function::load(current()?, ptx.to_bytes())?);
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(handle: &mut Handle, module: Handle, name: *const c_char) -> Status {
    fetch("cuModuleGetFunction", handle, |world| {
        // SAFETY: the caller's promise.
        let (function, name) = (function(world, module)?, unsafe { CStr::from_ptr(name) });
        if function.name().as_bytes() != name.to_bytes() {
            violation!(InvalidValue, "{} has no function {name:?}", function.module);
        }
        Ok(module)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: &mut u32,
    handle: Handle,
    threads: u32,
) -> Status {
    fetch("cuOccupancy", blocks, |world| function(world, handle).map(|_| blocks_a_multiprocessor(threads)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    handle: Handle,
    blocks: u32,
    _grid_y: u32,
    _grid_z: u32,
    threads: u32,
    _block_y: u32,
    _block_z: u32,
    _shared_bytes: u32,
    stream: Handle,
    parameters: *const *const c_void,
) -> Status {
    call("cuLaunchKernel", |world| {
        // SAFETY: the caller's promise.
        let launch = unsafe { function(world, handle)?.launch(blocks, threads, *parameters)? };
        // The host waits only briefly for a receipt, without calling the driver.
        let is_watched = launch.is_watched;
        world.queue(stream, Node::Work(Work::Launch(launch.into())))?;
        if is_watched {
            world.run();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphCreate(graph: &mut Handle, _flags: u32) -> Status {
    fetch("cuGraphCreate", graph, |world| world.graphs.create())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddKernelNode_v2(
    handle: &mut Handle,
    graph: Handle,
    _dependencies: *const Handle,
    dependency_count: usize,
    node: &KernelNode,
) -> Status {
    fetch("cuGraphAddKernelNode", handle, |world| {
        if dependency_count > 0 {
            violation!(NotSupported, "the stand-in takes dependencies only from a capture");
        }
        // SAFETY: the caller's promise.
        let launch = unsafe { function(world, node.function)?.launch(node.grid[0], node.block[0], *node.parameters)? };
        world.graphs.add(graph, Node::Work(Work::Launch(launch.into())), vec![]).map(|_| new_handle())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, _flags: u64) -> Status {
    fetch("cuGraphInstantiate", executable, |World { graphs, .. }| {
        let (handle, copy) = (new_handle(), graphs.get(graph)?.clone());
        graphs.all.insert(handle, copy);
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    call("cuGraphLaunch", |world| world.launch_graph(executable, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call("cuGraphDestroy", |World { graphs, .. }| {
        graphs.get(graph)?;
        graphs.all.remove(&graph);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    cuGraphDestroy(executable)
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectCreate(object: &mut Handle, data: usize, destroy: extern "C" fn(usize)) -> Status {
    fetch("cuUserObjectCreate", object, |world| {
        let handle = new_handle();
        world.graphs.objects.insert(handle, UserObject(destroy, data).into());
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphRetainUserObject(graph: Handle, object: Handle) -> Status {
    call("cuGraphRetainUserObject", |World { graphs, .. }| {
        let object = find(&mut graphs.objects, object, "user object")?.clone();
        graphs.get(graph).map(|graph| graph.objects.push(object))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRelease(object: Handle) -> Status {
    call("cuUserObjectRelease", |World { graphs, .. }| {
        find(&mut graphs.objects, object, "user object")?;
        graphs.objects.remove(&object);
        Ok(())
    })
}
