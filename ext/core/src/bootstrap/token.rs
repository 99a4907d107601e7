//! The user's secret: `IGNIS_TOKEN`, or else a file in the home folder that is made on first use.

use ignis_error::{Error, Result, bail};
use ignis_sys::os::process::random_bytes;
use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

const FILE: &str = ".ignis-collective/token";
const ALTERNATIVE: &str = "set IGNIS_TOKEN to the same secret on every node";

#[derive(Clone)]
pub enum Token {
    Given(Vec<u8>),
    /// `None` if the user has no home folder.
    File(Option<PathBuf>),
}

impl Token {
    pub fn from_env() -> Self {
        match std::env::var_os("IGNIS_TOKEN").filter(|value| !value.is_empty()) {
            Some(value) => Self::Given(value.into_vec()),
            None => Self::File(std::env::home_dir().map(|home| home.join(FILE))),
        }
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        match self {
            Self::Given(token) => Ok(token.clone()),
            Self::File(Some(path)) => read_or_make(path),
            Self::File(None) => {
                bail!(Communicator, "There is no home folder for the token file. Set HOME, or {ALTERNATIVE}.")
            }
        }
    }

    /// What to tell a process whose token is not rank 0's.
    pub fn advice(&self) -> String {
        match self {
            Self::File(Some(path)) => format!(
                "If the nodes do not share a home folder, copy ~/{FILE} from rank 0's machine to {}, or {ALTERNATIVE}.",
                path.display()
            ),
            _ => "IGNIS_TOKEN must be the same in every process.".into(),
        }
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read_or_make(path: &Path) -> Result<Vec<u8>> {
    let fault = |problem: &str, remedy: &str| {
        Error::Communicator(format!("The token file {} {problem}. {remedy}, or {ALTERNATIVE}.", path.display()))
    };
    if !path.exists() {
        make(path, &hex(&random_bytes::<16>()?), &hex(&random_bytes::<16>()?))
            .map_err(|error| fault(&format!("cannot be made: {error}"), "Copy it from another node"))?;
    }
    let unreadable = |error: std::io::Error| fault(&format!("cannot be read: {error}"), "Mend it");
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(fault("is not a plain file", "Remove it"));
    }
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(fault("is open to other users", "Run chmod 600 on it"));
    }
    match fs::read(path).map_err(unreadable)?.trim_ascii() {
        [] => Err(fault("is empty", "Remove it")),
        token => Ok(token.to_vec()),
    }
}

/// Several nodes may do this at once in a shared home. A link appears whole and never replaces a file, so all of them
/// end up with the first one's token.
fn make(path: &Path, token: &str, unique_suffix: &str) -> std::io::Result<()> {
    let unless_it_exists = |outcome: std::io::Result<()>| match outcome {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        other => other,
    };
    if let Some(folder) = path.parent() {
        unless_it_exists(DirBuilder::new().mode(0o700).create(folder))?;
    }
    let draft = path.with_extension(unique_suffix);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let outcome = writeln!(file, "{token}").and_then(|()| file.sync_all()).and_then(|()| fs::hard_link(&draft, path));
    _ = fs::remove_file(&draft);
    unless_it_exists(outcome)
}
