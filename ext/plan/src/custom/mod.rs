//! Plans that users write. A script is proved as it stands, and then compiled for the ranks that are to run it.

mod builtin;
mod compile;
mod files;
mod proof;
mod script;
mod timeline;

#[cfg(test)]
mod tests;

pub use files::MOST_BYTES;
pub use timeline::Event;

use crate::{Algorithm, Collective, KERNEL_RANKS, Plan};
use ignis_error::{Error, Result, bail};
use proof::Proof;
use script::{Header, Op, Script, Sites};
use sha2::{Digest, Sha256};

/// The most ranks of a script. Its proof keeps a set of them in one word, and its steps must suit a kernel.
pub const MOST_RANKS: usize = KERNEL_RANKS;

/// A script that has been proved right.
pub struct Custom {
    script: Script,
    proof: Proof,
    /// The same for plans with the same steps, whatever their names and files.
    pub digest: String,
}

/// The lines of Ruby that a script's steps come from, and an index into them for each step.
pub type Lines = (Vec<String>, Vec<usize>);

impl Custom {
    /// `origin` starts every error.
    pub fn read(text: &[u8], origin: &str, lines: Option<Lines>) -> Result<Self> {
        let read = files::read(text, origin).and_then(|mut script| {
            if let Some((lines, indices)) = lines {
                let steps = script.blocks.iter_mut().flat_map(|block| &mut block.steps);
                steps.zip(indices).for_each(|((_, site), index)| *site = index);
                script.sites = Sites::Listed(lines);
            }
            Self::prove(script)
        });
        read.map_err(|error| Error::Plan(format!("{origin}: {error}")))
    }

    /// For a header in JSON, ahead of its steps.
    pub fn check_header(text: &str) -> Result<()> {
        let header: Header = serde_json::from_str(text).map_err(|error| Error::Plan(error.to_string()))?;
        header.check().map(drop)
    }

    pub fn builtin(collective: Collective, algorithm: Algorithm, ranks: usize) -> Result<Self> {
        if !(1..=MOST_RANKS).contains(&ranks) || collective.root().is_some_and(|root| root >= ranks) {
            bail!(
                Plan,
                "The ranks or the root are out of range: a plan has 1 to {MOST_RANKS} ranks, the root among them"
            );
        }
        Self::prove(builtin::script(collective, algorithm, ranks))
    }

    fn prove(mut script: Script) -> Result<Self> {
        script.name.iter_mut().for_each(|name| *name = name.replace(char::is_control, " "));
        script.blocks.retain(|block| !block.steps.is_empty());
        script.blocks.sort_by_key(|block| (block.rank, block.tb));
        let proof = proof::prove(&script)?;
        let hash = Sha256::digest(files::write(None, &script.header, &script.blocks));
        Ok(Self { digest: hash[..8].iter().map(|byte| format!("{byte:02x}")).collect(), script, proof })
    }

    pub fn name(&self) -> Option<&str> {
        self.script.name.as_deref()
    }

    pub fn header(&self) -> &Header {
        &self.script.header
    }

    pub fn folds_in_same_order(&self) -> bool {
        self.proof.same_order
    }

    pub fn steps(&self) -> usize {
        self.script.ops().filter(|op| !matches!(op, Op::Loop { .. } | Op::End)).count()
    }

    pub fn to_json(&self) -> String {
        files::write(self.name(), &self.script.header, &self.script.blocks)
    }

    pub fn timeline(&self) -> Result<Vec<Event<'_>>> {
        timeline::events(&self.script)
    }

    /// Refuses a call that the plan was not written for.
    pub fn check_fits(&self, call: &str, ranks: usize) -> Result<()> {
        let Header { collective, ranks: own, .. } = self.header();
        if collective != call {
            bail!(Plan, "The plan is for {collective}, and cannot run {call}");
        }
        if *own as usize != ranks {
            bail!(Plan, "The plan is for {own} ranks, but the communicator has {ranks}");
        }
        Ok(())
    }

    /// As it is before lowering. Unless it `fuses_folds`, every fold of the script rounds to the element type. For another
    /// root, the ranks' roles move round.
    pub fn compile(&self, collective: Collective, fuses_folds: bool, nodes: Option<&[Vec<usize>]>) -> Plan {
        let plan = compile::compile(&self.proof, collective, fuses_folds, nodes);
        let unit = self.script.unit().map_or(usize::MAX, |unit| unit as usize);
        Plan { instances: self.header().instances as usize, unit, ..plan }
    }
}

impl std::hash::Hash for Custom {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl std::fmt::Debug for Custom {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "plan {}", self.digest)
    }
}
