//! The Ruby binding: values in, the GVL released, errors out. Keywords, defaults and docs live in lib/.

mod bootstrap;
mod buffer;
mod call_lock;
mod devices;
mod distributed;
mod engine;
mod errors;
mod fingerprint;
mod graph;
mod gvl;
mod matrix;
mod names;
mod numbers;
mod plan;
mod pressure;
mod roots;
mod safetensors_header;
mod sharing;
mod stream;
mod tensor;
mod values;
mod work;
mod wrapper;

use magnus::{Module, Ruby};

#[magnus::init]
fn init(ruby: &Ruby) -> Result<(), magnus::Error> {
    let collective = errors::namespace(ruby);
    let native = collective.define_module("Native")?;
    names::init(ruby, native)?;
    roots::init(ruby, native)?;
    numbers::init(native)?;
    values::init(native)?;
    devices::init(native)?;
    buffer::init(ruby, collective, native)?;
    stream::init(ruby, collective)?;
    fingerprint::init(native)?;
    graph::init(ruby, native)?;
    tensor::init(native)?;
    matrix::init(ruby, native)?;
    plan::init(ruby, native)?;
    work::init(ruby, native)?;
    distributed::init(ruby, native)?;
    safetensors_header::init(native)?;
    sharing::init(native)?;
    bootstrap::init(ruby, native)?;
    engine::init(ruby, native)
}
