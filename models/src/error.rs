use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

/// Why a model could not be found, read or written. Each message is complete in itself.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The input is malformed or contradicts itself.
    #[error("{0}")]
    Invalid(String),
    /// The input is well formed, but running it would give wrong results.
    #[error("{0}")]
    Unsupported(String),
    #[error(
        "cannot download {url}: {cause}\nWithout a network, use --model synthetic:tiny or a local GGUF file."
    )]
    Download { url: String, cause: String },
    #[error("the hub refused {url}: {cause}")]
    Refused { url: String, cause: String },
    #[error("{}: {cause}", path.display())]
    InFile { path: PathBuf, cause: Box<Error> },
}

impl Error {
    /// For `map_err`: says what was being done to which file. An error that a writer only passed on is unwrapped.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| cause.downcast().unwrap_or_else(|cause| Self::Io { action, path: path.into(), cause })
    }

    /// The message, without the name of a file.
    pub(crate) fn into_cause(self) -> String {
        if let Self::InFile { cause, .. } = self { cause.to_string() } else { self.to_string() }
    }

    /// For `map_err`: names the file that a complaint about contents refers to.
    pub(crate) fn in_file(path: &Path) -> impl Fn(Self) -> Self {
        move |error| match error {
            Self::Invalid(_) | Self::Unsupported(_) => {
                Self::InFile { path: path.into(), cause: error.into() }
            }
            other => other,
        }
    }
}

macro_rules! invalid {
    ($($format:tt)*) => { $crate::Error::Invalid(format!($($format)*)) };
}

macro_rules! unsupported {
    ($($format:tt)*) => { $crate::Error::Unsupported(format!($($format)*)) };
}

pub(crate) use {invalid, unsupported};
