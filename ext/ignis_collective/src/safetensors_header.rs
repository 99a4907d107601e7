//! The header of a safetensors file. lib/ streams the tensors' bytes, so that no whole copy of them is ever in memory.

use crate::errors::Result;
use ignis_error::Error;
use magnus::{Object, RModule, RString, function};
use safetensors::tensor::{Metadata, TensorInfo};
use std::collections::HashMap;

/// A tensor's name, its dtype as the format spells it, its shape, and where its bytes start and end after the header.
type Entry = (String, String, Vec<usize>, (usize, usize));

fn invalid(fault: impl ToString) -> Error {
    Error::Argument(fault.to_string())
}

/// The entries are in the order of their bytes.
fn write(entries: Vec<Entry>) -> Result<String> {
    let info = |(name, dtype, shape, data_offsets): Entry| {
        Ok((name, TensorInfo { dtype: serde_json::from_value(dtype.into())?, shape, data_offsets }))
    };
    let tensors = entries.into_iter().map(info).collect::<serde_json::Result<_>>().map_err(invalid)?;
    // Hugging Face's loaders look for this.
    let notes = HashMap::from([("format".into(), "pt".into())]);
    let metadata = Metadata::new(Some(notes), tensors).map_err(invalid)?;
    Ok(serde_json::to_string(&metadata).map_err(invalid)?)
}

fn read(header: RString) -> Result<Vec<Entry>> {
    // SAFETY: no Ruby code runs while the bytes are borrowed.
    let metadata: Metadata = serde_json::from_slice(unsafe { header.as_slice() }).map_err(invalid)?;
    let entry =
        |(name, info): (String, &TensorInfo)| (name, info.dtype.to_string(), info.shape.clone(), info.data_offsets);
    Ok(metadata.tensors().into_iter().map(entry).collect())
}

pub fn init(native: RModule) -> std::result::Result<(), magnus::Error> {
    native.define_singleton_method("write_safetensors_header", function!(write, 1))?;
    native.define_singleton_method("read_safetensors_header", function!(read, 1))
}
