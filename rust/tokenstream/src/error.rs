//! The crate's one error type.

use std::path::{Path, PathBuf};
use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where in a file something is, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    File,
    Line(u64),
    Row(u64),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File => Ok(()),
            Self::Line(line) => write!(f, ", line {line}"),
            Self::Row(row) => write!(f, ", row {row}"),
        }
    }
}

/// What is wrong with a file, and the option that would mend it.
#[derive(Clone, Debug)]
pub struct Cause {
    pub text: String,
    pub option: Option<&'static str>,
}

impl Cause {
    pub fn mended_by(option: &'static str, text: impl Into<String>) -> Self {
        Self { text: text.into(), option: Some(option) }
    }
}

impl<T: Into<String>> From<T> for Cause {
    fn from(text: T) -> Self {
        Self { text: text.into(), option: None }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Settings that cannot work, together or with this data.
    #[error("{0}")]
    Settings(String),
    /// A file does not hold what it should.
    #[error("{}{place}: {cause}", path.display())]
    Data { path: PathBuf, place: Place, cause: String, option: Option<&'static str> },
    #[error("{}: the file changed while it was being read", path.display())]
    Changed { path: PathBuf },
    /// The cache entry has been removed, so opening the dataset again rebuilds it.
    #[error("{}: the index is damaged or was deleted", path.display())]
    DamagedIndex { path: PathBuf },
    #[error("{}: {source}{}", path.display(), advice(source, ""))]
    Io { path: PathBuf, source: io::Error },
    #[error("cannot write the cache at {}: {source}{}", path.display(), advice(source, "; choose another cache_dir"))]
    Cache { path: PathBuf, source: io::Error },
    #[error("{0}")]
    Tokenizer(String),
    /// A filter or a progress callback failed.
    #[error("{0}")]
    Callback(Box<dyn std::error::Error + Send + Sync>),
    #[error("cancelled")]
    Cancelled,
    #[error("a worker thread failed: {0}")]
    Worker(String),
}

fn is_out_of_descriptors(cause: &io::Error) -> bool {
    cause.raw_os_error() == Some(libc::EMFILE)
}

fn advice(cause: &io::Error, usual: &'static str) -> &'static str {
    if is_out_of_descriptors(cause) { "; raise the limit with ulimit -n" } else { usual }
}

impl Error {
    /// The option that would mend it.
    pub fn option(&self) -> Option<&'static str> {
        match self {
            Self::Data { option, .. } => *option,
            Self::Cache { source, .. } if !is_out_of_descriptors(source) => Some("cache_dir"),
            _ => None,
        }
    }

    pub(crate) fn data(path: &Path, place: Place, cause: impl Into<Cause>) -> Self {
        let Cause { text, option } = cause.into();
        Self::Data { path: path.into(), place, cause: text, option }
    }

    pub(crate) fn bad_row(path: &Path, place: Place, cause: impl Into<Cause>) -> Self {
        let mut cause = cause.into();
        cause.text += " (skip_bad_rows=True skips such rows)";
        Self::data(path, place, cause)
    }
}

/// Adds the path that `io::Error` leaves out.
pub(crate) trait IoContext<T> {
    fn reading(self, path: &Path) -> Result<T>;
    fn caching(self, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn reading(self, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Io { path: path.into(), source })
    }

    fn caching(self, path: &Path) -> Result<T> {
        self.map_err(|source| Error::Cache { path: path.into(), source })
    }
}

/// Runs `work`, turning a panic into its message.
pub(crate) fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("panic").to_owned()
    })
}

/// The start of a user's text, quoted for a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
