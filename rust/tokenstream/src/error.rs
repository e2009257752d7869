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

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Settings that cannot work, together or with this data.
    #[error("{0}")]
    Settings(String),
    /// A file does not hold what it should.
    #[error("{}{place}: {cause}", path.display())]
    Data { path: PathBuf, place: Place, cause: String },
    #[error("{}: the file changed while it was being read", path.display())]
    Changed { path: PathBuf },
    /// The cache entry has been removed, so opening the dataset again rebuilds it.
    #[error("{}: the index is damaged", path.display())]
    DamagedIndex { path: PathBuf },
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("cannot write the cache at {}: {source}; choose another cache_dir", path.display())]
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

impl Error {
    pub(crate) fn data(path: &Path, place: Place, cause: impl Into<String>) -> Self {
        Self::Data { path: path.into(), place, cause: cause.into() }
    }

    pub(crate) fn bad_row(path: &Path, place: Place, cause: &str) -> Self {
        Self::data(path, place, format!("{cause} (skip_bad_rows=True skips such rows)"))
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
