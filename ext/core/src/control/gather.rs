//! Values that every process gets from every other, in agreement rounds.

use super::{Group, signature};
use ignis_error::Result;
use ignis_reduce::copy_bytes;
use ignis_sys::Caller;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// Bytes up to this length travel as an inline payload.
const INLINE_BYTES: usize = 512;
/// Longer ones travel in signatures, this much a round.
const PIECE_BYTES: usize = 1 << 20;

impl Group {
    /// Gives every process everyone's value.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        subject: &str,
        value: &T,
        caller: &mut dyn Caller,
    ) -> Result<Vec<T>> {
        self.agree(0, true, &signature(subject, "", value)?, |_| 0, caller)?;
        self.contents()
    }

    /// As [`Self::gather`], for bytes of any length.
    pub fn gather_bytes(&mut self, subject: &str, bytes: &[u8], caller: &mut dyn Caller) -> Result<Vec<Vec<u8>>> {
        if let Some(all) = self.gather_inline(subject, bytes, caller)? {
            return Ok(all);
        }
        let (mut pieces, mut all) = (bytes.chunks(PIECE_BYTES), vec![vec![]; self.members.count()]);
        loop {
            let piece = pieces.next().unwrap_or_default().to_vec();
            let round = self.gather(subject, &(piece, pieces.len() > 0), caller)?;
            all.iter_mut().zip(&round).for_each(|(bytes, (piece, _))| bytes.extend(piece));
            if !round.iter().any(|(_, more)| *more) {
                return Ok(all);
            }
        }
    }

    /// `None`, in every process, if some process's bytes are too long or it had claims to compare.
    fn gather_inline(&mut self, subject: &str, bytes: &[u8], caller: &mut dyn Caller) -> Result<Option<Vec<Vec<u8>>>> {
        let (call_id, payload) = if bytes.len() <= INLINE_BYTES { (call_id_of(subject), bytes) } else { (0, &[][..]) };
        let write_payload = |address| {
            // SAFETY: a record has room for that many bytes.
            unsafe { copy_bytes(address, payload.as_ptr() as u64, payload.len()) };
            payload.len()
        };
        if !self.agree(call_id, true, &signature(subject, "", &())?, write_payload, caller)? {
            return self.contents::<()>().map(|_| None);
        }
        Ok(Some((0..self.members.count()).map(|process| self.inline_payload(process).to_vec()).collect()))
    }
}

/// The same in every process. It is even and has its top bit set, so it is neither a round's number nor the barrier's id.
fn call_id_of(subject: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(subject) << 1 | 1 << 63
}
