//! The winners that `ignis-collective tune` has timed. docs/command.md describes the file.

use super::Selector;
use ignis_error::{Error, Result, bail};
use ignis_plan::{Algorithm, Collective};
use ignis_sys::os::process::variable;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

/// The name of the one algorithm that is no plan.
pub const MULTICAST: &str = "multicast";
const FORMAT: &str = "ignis-collective-tuning";
const VERSION: u32 = 1;
const MOST_BYTES: u64 = 4 << 20;

/// What must be the same for a timing to apply.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrangement {
    ranks: usize,
    processes: usize,
    #[serde(rename = "hosts")]
    nodes: usize,
    gpus: usize,
    transports: BTreeSet<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Marks {
    format: Option<String>,
    version: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct File {
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    arrangement: Arrangement,
    collective: String,
    winners: Vec<Winner>,
}

#[derive(Deserialize)]
struct Winner {
    /// The size of one rank's input.
    bytes: u64,
    algorithm: String,
}

/// What has been the fastest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fastest {
    Plan(Algorithm),
    Multicast,
}

type BySize = Vec<(u64, Fastest)>;

pub struct Tuning {
    entries: Vec<(Arrangement, String, BySize)>,
    /// A hash of the winners alone.
    pub digest: String,
}

impl Selector {
    pub fn arrangement(&self) -> Arrangement {
        let ranks = self.devices().len();
        let pairs = (0..ranks).flat_map(|from| (0..from).map(move |to| (from, to)));
        Arrangement {
            ranks,
            processes: self.processes(),
            nodes: self.cluster().map_or(1, |cluster| cluster.nodes.len()),
            gpus: self.gpu_count(),
            transports: pairs.map(|(from, to)| self.link(from, to).name.into()).collect(),
        }
    }
}

impl Arrangement {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

impl Tuning {
    pub fn from_env() -> Result<Option<Arc<Self>>> {
        let Some(path) = variable("IGNIS_TUNING") else { return Ok(None) };
        let complain = |error| {
            Error::Argument(format!(
                "IGNIS_TUNING names {path}, which {error}. Run `ignis-collective tune`, or unset it."
            ))
        };
        Self::load(&path).map(|tuning| Some(tuning.into())).map_err(complain)
    }

    /// An error reads on from the file's name.
    pub fn load(path: &str) -> Result<Self> {
        let (mut text, unreadable) = (vec![], |error| Error::Argument(format!("cannot be read: {error}")));
        // Opening a pipe could take for ever.
        if !std::fs::metadata(path).map_err(unreadable)?.is_file() {
            bail!(Argument, "is not a plain file");
        }
        std::fs::File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut text))
            .map_err(unreadable)?;
        if text.len() as u64 > MOST_BYTES {
            bail!(Argument, "is over the limit of {} MiB", MOST_BYTES >> 20);
        }
        Self::parse(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        let malformed = |error: serde_json::Error| Error::Argument(format!("is malformed: {:.200}", error.to_string()));
        match serde_json::from_slice(text).map_err(malformed)? {
            Marks { format, .. } if format.as_deref() != Some(FORMAT) => bail!(Argument, "is not a tuning file"),
            Marks { version: Some(version), .. } if version == VERSION => {}
            Marks { version, .. } => {
                let version = version.unwrap_or_default().to_string();
                bail!(Argument, "has format version {version:.20}, where this gem reads version {VERSION}")
            }
        }
        let mut entries = vec![];
        for Entry { arrangement, collective, winners } in
            serde_json::from_slice::<File>(text).map_err(malformed)?.entries
        {
            if Collective::named(&collective, 0).is_err() {
                bail!(Argument, "has an unknown collective, {collective:.40}");
            }
            let read = |Winner { bytes, algorithm }| match Algorithm::ALL.iter().find(|it| it.name() == algorithm) {
                Some(&known) => Ok((bytes, Fastest::Plan(known))),
                None if algorithm == MULTICAST => Ok((bytes, Fastest::Multicast)),
                None => bail!(Argument, "has an unknown algorithm, {algorithm:.40}"),
            };
            entries.push((arrangement, collective, winners.into_iter().map(read).collect::<Result<_>>()?));
        }
        let digest = Sha256::digest(format!("{entries:?}"))[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { entries, digest })
    }

    /// The collectives that have been timed in this arrangement, each with its sizes and their winners.
    pub fn winners_for(&self, arrangement: &Arrangement) -> Winners {
        let own = self.entries.iter().filter(|(other, ..)| other == arrangement);
        Winners(own.map(|(_, collective, winners)| (collective.clone(), winners.clone())).collect())
    }
}

#[derive(Default)]
pub struct Winners(Vec<(String, BySize)>);

impl Winners {
    /// That of the size that is nearest by ratio.
    pub fn find(&self, collective: Collective, bytes: usize) -> Option<Fastest> {
        let (_, winners) = self.0.iter().find(|(name, _)| name == collective.name())?;
        let distance = |size: u64| (size.max(1) as f64 / bytes.max(1) as f64).ln().abs();
        winners.iter().min_by(|one, other| distance(one.0).total_cmp(&distance(other.0))).map(|winner| winner.1)
    }
}
