//! The driver's error codes, and the log.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub enum Code {
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidContext = 201,
    MapFailed = 205,
    PeerAccessUnsupported = 217,
    InvalidHandle = 400,
    NotReady = 600,
    IllegalAddress = 700,
    PeerAccessAlreadyEnabled = 704,
    PeerAccessNotEnabled = 705,
    NotSupported = 801,
    SystemNotReady = 802,
    CaptureUnsupported = 900,
    CaptureImplicit = 906,
    Unknown = 999,
}

pub enum Fault {
    /// An answer that a correct program may get.
    Answer(Code),
    Violation(Code, String),
}

pub type Result<T = ()> = std::result::Result<T, Fault>;

macro_rules! violation {
    ($code:ident, $($text:tt)+) => {
        return Err($crate::report::Fault::Violation($crate::report::Code::$code, format!($($text)+)))
    };
}
pub(crate) use violation;

impl Fault {
    /// Logs a violation, since the caller may ignore its code.
    pub fn report(self, culprit: &str) -> Code {
        match self {
            Self::Answer(code) => code,
            Self::Violation(code, text) => {
                log(format!("violation {culprit}: {text}"));
                code
            }
        }
    }
}

pub fn log(line: String) {
    static LOG: LazyLock<File> = LazyLock::new(|| {
        let path = std::env::var_os("STAND_IN_LOG").expect("STAND_IN_LOG must name a file");
        File::options().create(true).append(true).open(path).expect("cannot open STAND_IN_LOG")
    });
    (&*LOG).write_all((line + "\n").as_bytes()).expect("cannot write to STAND_IN_LOG");
}
