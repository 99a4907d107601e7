//! A process's last call, in one word that others can read. It goes into the error of a call that times out.

use super::Call;
use ignis_error::name_ranks;

#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Latest(pub u64);

const REFUSED: u64 = 0xff;

impl Latest {
    /// Only collectives are counted, so that their numbers are the same in all processes. `None` is a refused one.
    pub fn followed_by(self, call: Option<Call>) -> Self {
        let sequence = (self.0 >> 8) + u64::from(call.is_none_or(Call::is_collective));
        Self(sequence << 8 | call.map_or(REFUSED, |call| call as u64 + 1))
    }

    fn describe(self) -> String {
        let (sequence, code) = (self.0 >> 8, self.0 & 0xff);
        match code.checked_sub(1).map(|index| Call::ALL.get(index as usize)) {
            None => "no call yet".into(),
            Some(None) => format!("refused call #{sequence}"),
            Some(Some(Call::Values)) => format!("a call on plain values #{sequence}"),
            Some(Some(call)) if call.is_collective() => format!("{call} #{sequence}"),
            Some(Some(call)) => format!("{call} after #{sequence}"),
        }
    }

    /// From each rank's, if that is known.
    pub fn list(ranks: impl Iterator<Item = Option<Self>>) -> String {
        let mut groups = Vec::<(Option<Self>, Vec<usize>)>::new();
        for (rank, latest) in ranks.enumerate() {
            match groups.iter_mut().find(|(known, _)| *known == latest) {
                Some((_, ranks)) => ranks.push(rank),
                None => groups.push((latest, vec![rank])),
            }
        }
        let line = |(latest, ranks): &(Option<Self>, Vec<usize>)| {
            format!("{}: {}", name_ranks(ranks), latest.map_or("no answer".into(), Self::describe))
        };
        format!("Last calls: {}.", Vec::from_iter(groups.iter().map(line)).join("; "))
    }
}

impl Call {
    fn is_collective(self) -> bool {
        !matches!(self, Self::SendRecv | Self::Send | Self::Recv | Self::Exchange)
    }
}
