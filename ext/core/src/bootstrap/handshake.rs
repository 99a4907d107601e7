//! How two processes find that they have the same secret: the Noise handshake `NNpsk0`.
//!
//! The one that listens begins, and so proves the secret first. The caller's answer is encrypted, and brings a new secret for the
//! rest of the connection. Who learns the job's secret later cannot read what was sent.

use super::message::{Connection, Entry, Message, Nonce};
use crate::ipc::cipher::{Cipher, Secret};
use ignis_error::{Error, Result};
use serde::Serialize;
use sha2::{Digest, Sha256};
use snow::{Builder, HandshakeState};

const PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// That of a Noise message.
const MOST_BYTES: usize = 65535;

/// All that has been said in the clear, which the handshake authenticates.
#[derive(Serialize)]
pub struct Prologue<'a> {
    pub client_nonce: Nonce,
    pub server_nonce: Nonce,
    pub server_version: &'a str,
}

/// A client that has the secret.
pub struct Visitor {
    pub connection: Connection,
    pub version: String,
    /// `None` if it cannot be read, as from another version.
    pub entry: Option<Entry>,
}

pub struct Handshake(Box<HandshakeState>);

impl Handshake {
    fn new(secret: &[u8], prologue: &Prologue, is_server: bool) -> Result<Self> {
        let (key, prologue) = (Sha256::digest(secret).into(), postcard::to_stdvec(prologue).unwrap_or_default());
        let build = || {
            let builder = Builder::new(PROTOCOL.parse()?).psk(0, &key)?.prologue(&prologue)?;
            if is_server { builder.build_initiator() } else { builder.build_responder() }
        };
        Ok(Self(build().map_err(Error::system("Beginning a handshake"))?.into()))
    }

    fn write(&mut self, payload: &[u8]) -> Result<Vec<u8>> {
        let mut message = vec![0; MOST_BYTES];
        let length = self.0.write_message(payload, &mut message).map_err(Error::system("Making a handshake"))?;
        Ok(message[..length].into())
    }

    fn read(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let mut payload = vec![0; message.len()];
        let length = self.0.read_message(message, &mut payload).ok()?;
        Some(payload[..length].into())
    }

    /// For the server. Also returns its proof.
    pub fn begin(secret: &[u8], prologue: &Prologue) -> Result<(Self, Vec<u8>)> {
        let mut handshake = Self::new(secret, prologue, true)?;
        handshake.write(&[]).map(|proof| (handshake, proof))
    }

    /// For the client. `None` unless the server's proof is of the same secret.
    pub fn check(secret: &[u8], prologue: &Prologue, proof: &[u8]) -> Result<Option<Self>> {
        let mut handshake = Self::new(secret, prologue, false)?;
        Ok(handshake.read(proof).map(|_| handshake))
    }

    /// For the client. Sends its proof, and encrypts the connection from then on.
    pub fn answer(mut self, connection: &mut Connection, version: &str, entry: &Entry) -> Result<()> {
        let secret = Secret::random()?;
        let payload = postcard::to_stdvec(&(&secret, version, entry)).unwrap_or_default();
        connection.send(&Message::Proof(self.write(&payload)?));
        connection.encrypt(["to the server", "to the client"].map(|way| Cipher::new(&[&secret], &way)));
        Ok(())
    }

    /// For the server. `None` unless the client's proof is of the same secret.
    pub fn finish(mut self, mut connection: Connection, proof: &[u8]) -> Option<Visitor> {
        let payload = self.read(proof)?;
        let ((secret, version), entry): ((Secret, String), _) = postcard::take_from_bytes(&payload).ok()?;
        connection.encrypt(["to the client", "to the server"].map(|way| Cipher::new(&[&secret], &way)));
        Some(Visitor { connection, version, entry: postcard::from_bytes(entry).ok() })
    }
}
