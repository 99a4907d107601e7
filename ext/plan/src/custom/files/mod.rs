//! Plan files: ours, and MSCCL++'s. A reader only has to get the types right, since the proof checks every number.

mod mscclpp;
mod ours;

pub use ours::write;

use super::script::Script;
use ignis_error::{Error, Result, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

pub const MOST_BYTES: usize = 32 << 20;

/// Enough to tell whose a file is.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Marks {
    format: Option<String>,
    version: Option<serde_json::Value>,
    gpus: Option<IgnoredAny>,
}

/// `origin` names the text in the errors of its steps.
pub fn read(text: &[u8], origin: &str) -> Result<Script> {
    if text.len() > MOST_BYTES {
        bail!(Plan, "The plan is too large: {} MiB is the limit", MOST_BYTES >> 20);
    }
    let Ok(text) = str::from_utf8(text) else { bail!(Plan, "The plan is not JSON: it is not even UTF-8 text") };
    let source = Source::new(text.trim_start_matches('\u{feff}'), origin);
    let marks: Marks = source.whole()?;
    match (marks.format.as_deref(), marks.version) {
        (Some(ours::FORMAT), Some(version)) if version == ours::VERSION => ours::read(&source),
        (Some(ours::FORMAT), version) => bail!(
            Plan,
            "The plan has format version {:.20}, and this gem reads version {}. A later one needs a newer gem.",
            version.unwrap_or_default().to_string(),
            ours::VERSION
        ),
        (None, _) if marks.gpus.is_some() => mscclpp::read(&source),
        _ => bail!(Plan, "This is no plan: it has neither \"format\": {:?} nor MSCCL++'s \"gpus\"", ours::FORMAT),
    }
}

/// JSON that knows the line of each of its values.
struct Source<'a> {
    text: &'a str,
    origin: &'a str,
    line_ends: Vec<u32>,
}

impl<'a> Source<'a> {
    fn new(text: &'a str, origin: &'a str) -> Self {
        Self { text, origin, line_ends: text.match_indices('\n').map(|(at, _)| at as u32).collect() }
    }

    fn line_of(&self, value: &RawValue) -> usize {
        let offset = value.get().as_ptr() as usize - self.text.as_ptr() as usize;
        1 + self.line_ends.partition_point(|&end| (end as usize) < offset)
    }

    fn whole<T: Deserialize<'a>>(&self) -> Result<T> {
        serde_json::from_str(self.text).map_err(|error| malformed(&error, 1))
    }

    fn part<T: Deserialize<'a>>(&self, value: &'a RawValue) -> Result<T> {
        serde_json::from_str(value.get()).map_err(|error| malformed(&error, self.line_of(value)))
    }
}

fn malformed(error: &serde_json::Error, first_line: usize) -> Error {
    let (text, line) = (error.to_string(), first_line + error.line().saturating_sub(1));
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    let fault = if error.is_eof() { "empty or truncated" } else { "malformed" };
    Error::Plan(format!("The plan's JSON is {fault} at line {line}: {cause:.200}"))
}
