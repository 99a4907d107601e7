//! Our own format: a header, and a step on each line.

use super::Source;
use crate::custom::script::{Block, Header, Script, Sites};
use ignis_error::Result;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub const FORMAT: &str = "ignis-collective-plan";
pub const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File<'a> {
    #[serde(rename = "format")]
    _format: IgnoredAny,
    #[serde(rename = "version")]
    _version: IgnoredAny,
    name: Option<String>,
    header: Header,
    #[serde(borrow)]
    blocks: Vec<RawBlock<'a>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawBlock<'a> {
    rank: u32,
    tb: u32,
    #[serde(borrow)]
    steps: Vec<&'a RawValue>,
}

pub(super) fn read(source: &Source) -> Result<Script> {
    let File { name, header, blocks, .. } = source.whole()?;
    let blocks = blocks.into_iter().map(|RawBlock { rank, tb, steps }| {
        let steps = steps.into_iter().map(|step| Ok((source.part(step)?, source.line_of(step))));
        Ok(Block { rank, tb, steps: steps.collect::<Result<_>>()? })
    });
    let blocks = blocks.collect::<Result<_>>()?;
    Ok(Script { name, header, blocks, origin: source.origin.into(), sites: Sites::Lines })
}

pub fn write(name: Option<&str>, header: &Header, blocks: &[Block]) -> String {
    let block = |Block { rank, tb, steps }: &Block| {
        let steps = Vec::from_iter(steps.iter().map(|(op, _)| format!("\n  {}", json(op))));
        format!("\n {{\"rank\":{rank},\"tb\":{tb},\"steps\":[{}]}}", steps.join(","))
    };
    format!(
        "{{\"format\":\"{FORMAT}\",\"version\":{VERSION},\"name\":{},\n\"header\":{},\n\"blocks\":[{}]}}\n",
        json(&name),
        json(header),
        Vec::from_iter(blocks.iter().map(block)).join(",")
    )
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
