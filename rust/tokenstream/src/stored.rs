//! The body of a published index, which stays readable however many others are open.

use std::borrow::Cow;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memmap2::{Advice, Mmap};
use serde::de::DeserializeOwned;

use crate::cache::{Entry, read_summary};

/// A body up to this size is copied to memory, where it takes far less than a mapped page.
const SMALL_BYTES: usize = 512;
/// Linux allows a process 65,530 maps by default, and its allocators need their share.
const MAX_MAPS: usize = 32_768;
static MAPS: AtomicUsize = AtomicUsize::new(0);

enum Body {
    Copied(Box<[u8]>),
    Mapped(Mmap),
    /// The file is opened for each read.
    OnDisk,
}

pub(crate) struct Stored {
    body: Body,
    len: usize,
    entry: Entry,
    extension: &'static str,
    identity: [i64; 3],
}

/// Tells a file from one that has replaced it, which may be given the same inode.
fn identity(file: &Metadata) -> [i64; 3] {
    [file.ino() as i64, file.mtime(), file.mtime_nsec()]
}

fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: an index is never written to once it has its name, only replaced or removed.
    unsafe { Mmap::map(file) }
}

impl Stored {
    /// A file's summary and its body; `None` if it is absent, of another version, or cut short.
    pub fn open<T: DeserializeOwned>(
        entry: &Entry,
        extension: &'static str,
        magic: &str,
    ) -> Option<(T, Self)> {
        let file = File::open(entry.path(extension)).ok()?;
        let (identity, map) = (identity(&file.metadata().ok()?), map(&file).ok()?);
        let (summary, len) = read_summary(&map, magic)?;
        let body = if len <= SMALL_BYTES {
            Body::Copied(map[..len].into())
        } else if MAPS.fetch_add(1, Relaxed) < MAX_MAPS {
            Body::Mapped(map)
        } else {
            MAPS.fetch_sub(1, Relaxed);
            Body::OnDisk
        };
        Some((summary, Self { body, len, entry: entry.clone(), extension, identity }))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn read(&self, range: Range<usize>) -> io::Result<Cow<'_, [u8]>> {
        let found = match &self.body {
            Body::Copied(bytes) => bytes.get(range),
            Body::Mapped(map) => map.get(range),
            Body::OnDisk if range.end <= self.len => return self.fetch(range).map(Cow::Owned),
            Body::OnDisk => None,
        };
        found.map(Cow::Borrowed).ok_or_else(|| ErrorKind::UnexpectedEof.into())
    }

    #[cold]
    fn fetch(&self, range: Range<usize>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        let file = File::open(self.entry.path(self.extension))?;
        file.read_exact_at(&mut bytes, range.start as u64).map(|()| bytes)
    }

    /// Starts reading `range` from the disk.
    pub fn request(&self, range: Range<usize>) {
        if let Body::Mapped(map) = &self.body {
            let _ = map.advise_range(Advice::WillNeed, range.start, range.len());
        }
    }

    /// Removes the file, unless another process has already replaced it.
    pub fn discard(&self) {
        let path = self.entry.path(self.extension);
        if fs::metadata(&path).is_ok_and(|file| identity(&file) == self.identity) {
            let _ = fs::remove_file(path);
        }
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        if matches!(self.body, Body::Mapped(_)) {
            MAPS.fetch_sub(1, Relaxed);
        }
    }
}
