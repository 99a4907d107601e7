//! After a test has failed, finds the links that are to blame by testing each pair of processes or GPUs alone.

use super::calls::{self, Failure};
use super::{Candidate, Outcome, gather, members_of};
use crate::communicator::{Options, Pair};
use crate::control::Group;
use crate::memory::Device;
use crate::observe::Level;
use crate::settings::Settings;
use ignis_error::Result;
use ignis_sys::Caller;
use std::collections::{BTreeMap, BTreeSet};

/// Each costs seconds, and with so many the fault is hardly that of single links.
const MOST_STALLS: usize = 3;

/// Two processes, or two GPUs of the only one. The lower comes first.
type Ends = [usize; 2];

/// The mapped links between GPUs for which there is staging to fall back to.
pub struct PeerLinks {
    /// In both directions.
    pairs: Vec<Pair>,
    /// For each rank, its process, or its GPU if there is only one process.
    end_of: Vec<usize>,
}

impl PeerLinks {
    pub fn of(candidate: &mut impl Candidate) -> Self {
        let (members, selector) = (members_of(candidate), candidate.selector());
        let devices = selector.devices();
        let end_of = Vec::from_iter(devices.iter().enumerate().map(|(rank, device)| match (&members, device) {
            (Some(members), _) => members.ranks.process_of(rank),
            (None, &Device::Gpu(id)) => id,
            (None, Device::Host) => 0,
        }));
        let can_be_staged = |&(from, to): &(usize, usize)| {
            devices[from] != Device::Host
                && (end_of[from] != end_of[to] || devices[from] != devices[to])
                && selector.link(from, to).is_mapped
        };
        // Between nodes, GPUs map each other only as long as UCX is given their memory.
        let pairs = match selector.cluster() {
            Some(_) => vec![],
            None => selector.typical_pairs().filter(can_be_staged).map(|(from, to)| Pair { from, to }).collect(),
        };
        Self { pairs, end_of }
    }

    pub fn all(&self) -> &[Pair] {
        &self.pairs
    }

    fn ends(&self, pair: &Pair) -> Ends {
        let (one, other) = (self.end_of[pair.from], self.end_of[pair.to]);
        [one.min(other), one.max(other)]
    }

    /// The links that fail alone, each with how. There are none if the fault cannot be narrowed down. `cause` is how
    /// all have failed together. Every process must call it.
    pub fn test_apart<C: Candidate>(
        &self,
        mut group: Option<&mut Group>,
        options: &Options,
        cause: &str,
        caller: &mut dyn Caller,
    ) -> Result<Vec<(Pair, String)>> {
        let all = BTreeSet::from_iter(self.pairs.iter().map(|pair| self.ends(pair)).filter(|ends| ends[0] != ends[1]));
        if self.end_of.iter().collect::<BTreeSet<_>>().len() <= 2 {
            let between = self.pairs.iter().filter(|pair| all.contains(&self.ends(pair)));
            return Ok(between.map(|&pair| (pair, cause.into())).collect());
        }
        // In a round between processes, each is in one pair at most. The pairs of one process take turns.
        let processes = group.as_ref().map(|group| group.members.count());
        let mut rounds = BTreeMap::<usize, Vec<Ends>>::new();
        for (index, ends) in all.into_iter().enumerate() {
            rounds.entry(processes.map_or(index, |count| (ends[0] + ends[1]) % count)).or_default().push(ends);
        }

        let (mut causes, mut stalls) = (BTreeMap::<Ends, String>::new(), 0);
        for round in rounds.into_values() {
            let own = test_round::<C>(&round, group.as_deref_mut(), options, caller)?;
            let mut failures = BTreeMap::<Ends, Vec<Failure>>::new();
            for (ends, failure) in gather(group.as_deref_mut(), own, caller)?.into_iter().flatten() {
                failures.entry(ends).or_default().push(failure);
            }
            let failures = Vec::from_iter(failures.into_iter().map(|(ends, all)| (ends, Failure::most_telling(all))));
            stalls += usize::from(failures.iter().any(|(_, failure)| failure.is_stall));
            if stalls > MOST_STALLS {
                return Ok(vec![]);
            }
            causes.extend(failures.into_iter().map(|(ends, failure)| (ends, failure.cause)));
        }
        Ok(self.pairs.iter().filter_map(|pair| Some((*pair, causes.get(&self.ends(pair))?.clone()))).collect())
    }
}

/// Tests the pair that this process has in the round, if it has one.
fn test_round<C: Candidate>(
    round: &[Ends],
    group: Option<&mut Group>,
    options: &Options,
    caller: &mut dyn Caller,
) -> Result<Option<(Ends, Failure)>> {
    let mut options = Options { settings: Settings { log: Level::Off, ..options.settings }, ..options.clone() };
    let whole = group.as_ref().map(|group| group.members.clone());
    let (ends, pair) = match group {
        Some(group) => {
            let own = round.iter().copied().find(|ends| ends.contains(&group.members.me));
            let pair = group.split(own.map(|ends| ends[0] as i64), 0, caller)?;
            let Some(ends) = own else { return Ok(None) };
            (ends, pair)
        }
        None => {
            options.devices = round[0].map(Device::Gpu).into();
            (round[0], None)
        }
    };
    let outcome = C::connect(pair, &options, caller).and_then(|pair| calls::make_all(pair, &options, caller));
    match outcome {
        Ok(Outcome::Passed(_)) => Ok(None),
        Ok(Outcome::Failed(failure, _)) => Ok(Some((ends, failure))),
        Err((error, pair)) => Err(match whole.zip(pair) {
            Some((whole, pair)) => whole.adopt_failure(&pair.members, error),
            None => error,
        }),
    }
}
