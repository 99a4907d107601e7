//! Encrypts and authenticates what one process sends another, with AES-256-GCM under keys that HKDF derives from their secrets.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk, Salt};
use ignis_error::Result;
use ignis_sys::os::process::random_bytes;
use serde::{Deserialize, Serialize};

/// Each 64 GiB have a key of their own, which keeps far below what one key may encrypt.
const BYTES_A_KEY: u64 = 1 << 36;
/// Longer content must be sealed in pieces.
pub const MOST_SEALED_BYTES: usize = 1 << 30;
const FITS: &str = "a piece is short enough for AES-GCM";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl Secret {
    pub fn random() -> Result<Self> {
        random_bytes().map(Self)
    }
}

/// What must travel with sealed content.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Seal {
    tag: [u8; 16],
    position: [u8; 8],
}

impl Seal {
    pub const BYTES: usize = size_of::<Self>();

    /// Parts content from the seal that follows it.
    pub fn split_off(sealed: &mut [u8]) -> Option<(&mut [u8], Self)> {
        let (content, seal) = sealed.split_last_chunk_mut::<{ Self::BYTES }>()?;
        Some((content, bytemuck::cast(*seal)))
    }

    /// Where the content starts in all that its cipher has sealed. It is the nonce, and so never repeats.
    pub fn position(&self) -> u64 {
        u64::from_le_bytes(self.position)
    }

    /// Where the next content starts, if this has that many bytes. Even an empty one moves on.
    pub fn next_position(&self, bytes: usize) -> u64 {
        self.position().wrapping_add(bytes as u64 + 1)
    }
}

/// For one direction between two processes. One end only seals with it, and the other only opens.
pub struct Cipher {
    source: Prk,
    purpose: Vec<u8>,
    /// The last key that was used, with its number.
    key: Option<(u64, LessSafeKey)>,
    position: u64,
}

impl Cipher {
    /// No two ciphers that seal may have the same `secrets` and the same `purpose`.
    pub fn new(secrets: &[&Secret], purpose: &impl Serialize) -> Self {
        let material = Vec::from_iter(secrets.iter().flat_map(|secret| secret.0));
        let source = Salt::new(HKDF_SHA256, b"ignis-collective").extract(&material);
        Self { source, purpose: postcard::to_stdvec(purpose).unwrap_or_default(), key: None, position: 0 }
    }

    /// Encrypts in place. The content opens only in the same `context`.
    pub fn seal(&mut self, context: &[u8], content: &mut [u8]) -> Seal {
        let (mut seal, key, nonce) = self.begin_seal(content.len());
        key.seal_in_place_scatter(nonce, Aad::from(context), content, &[], &mut seal.tag).expect(FITS);
        seal
    }

    /// As [`Self::seal`], but into `sealed`, which has just room for the content and the seal after it.
    pub fn seal_into(&mut self, context: &[u8], content: &[u8], sealed: &mut [u8]) {
        let ((mut seal, key, nonce), (target, room)) =
            (self.begin_seal(content.len()), sealed.split_at_mut(content.len()));
        key.seal_out_of_place_scatter(nonce, Aad::from(context), content, target, &[], &mut seal.tag).expect(FITS);
        room.copy_from_slice(bytemuck::bytes_of(&seal));
    }

    /// Encrypts a message from `start` on, and appends the seal.
    pub fn seal_message(&mut self, message: &mut Vec<u8>, start: usize) {
        let seal = self.seal(&[], &mut message[start..]);
        message.extend_from_slice(bytemuck::bytes_of(&seal));
    }

    /// Decrypts in place. Returns false unless the other end has sealed just this, in this context. It does not notice a replay.
    #[must_use]
    pub fn open(&mut self, context: &[u8], content: &mut [u8], seal: Seal) -> bool {
        let (key, nonce) = self.key_and_nonce(seal.position());
        key.open_in_place_separate_tag(nonce, Aad::from(context), &seal.tag, content).is_ok()
    }

    /// As [`Self::open`], for a stream. It opens only what follows the last.
    pub fn open_next<'a>(&mut self, sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (content, seal) = Seal::split_off(sealed)?;
        if seal.position() != self.position || !self.open(&[], content, seal) {
            return None;
        }
        self.position = seal.next_position(content.len());
        Some(content)
    }

    /// Takes the next position. The seal has no tag yet.
    fn begin_seal(&mut self, bytes: usize) -> (Seal, &LessSafeKey, Nonce) {
        let seal = Seal { tag: [0; 16], position: self.position.to_le_bytes() };
        self.position = seal.next_position(bytes);
        let (key, nonce) = self.key_and_nonce(seal.position());
        (seal, key, nonce)
    }

    fn key_and_nonce(&mut self, position: u64) -> (&LessSafeKey, Nonce) {
        let number = position / BYTES_A_KEY;
        self.key.take_if(|(known, _)| *known != number);
        let (_, key) = self.key.get_or_insert_with(|| {
            let info = [&number.to_le_bytes(), &self.purpose[..]];
            let material = self.source.expand(&info, &AES_256_GCM).expect("a key is short enough");
            (number, LessSafeKey::new(UnboundKey::from(material)))
        });
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&position.to_le_bytes());
        (key, Nonce::assume_unique_for_key(nonce))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends() -> [Cipher; 2] {
        let secret = Secret::random().unwrap();
        [(); 2].map(|()| Cipher::new(&[&secret], &"test"))
    }

    fn sealed(cipher: &mut Cipher, content: &[u8]) -> Vec<u8> {
        let mut message = content.to_vec();
        cipher.seal_message(&mut message, 0);
        message
    }

    #[test]
    fn a_stream_refuses_any_changed_bit_a_replay_and_a_gap() {
        let [mut sender, mut receiver] = ends();
        let [first, empty, third] =
            [&b"a marked tensor"[..], b"", b"a marked tensor"].map(|it| sealed(&mut sender, it));
        assert!(first[..15] != third[..15] && !first.starts_with(b"a marked"));
        for bit in 0..8 * first.len() {
            let mut changed = first.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(receiver.open_next(&mut changed), None);
        }
        let opens =
            [&first, &first, &third, &empty, &empty, &third].map(|it| receiver.open_next(&mut it.clone()).is_some());
        assert_eq!(opens, [true, false, false, true, false, true]);
    }

    #[test]
    fn content_opens_only_with_its_secrets_purpose_and_context() {
        let [one, other] = [(); 2].map(|()| Secret::random().unwrap());
        let mut content = *b"a marked tensor";
        let seal = Cipher::new(&[&one, &other], &1).seal(b"tile 1", &mut content);
        let opens = |secrets: [&Secret; 2], purpose: i32, context: &[u8]| {
            let mut copy = content;
            Cipher::new(&secrets, &purpose).open(context, &mut copy, seal) && copy == *b"a marked tensor"
        };
        assert!(opens([&one, &other], 1, b"tile 1"));
        assert!(!opens([&other, &one], 1, b"tile 1") && !opens([&one, &other], 2, b"tile 1"));
        assert!(!opens([&one, &other], 1, b"tile 2"));
    }

    #[test]
    fn both_ends_move_on_to_the_next_key() {
        let [mut sender, mut receiver] = ends();
        (sender.position, receiver.position) = (BYTES_A_KEY - 1, BYTES_A_KEY - 1);
        for number in [0, 1] {
            assert_eq!(receiver.open_next(&mut sealed(&mut sender, b"tile")), Some(&b"tile"[..]));
            assert_eq!(receiver.key.as_ref().map(|(number, _)| *number), Some(number));
        }
    }
}
