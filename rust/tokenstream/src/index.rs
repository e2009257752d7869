//! The index file: where each kept row of one source file lies.
//!
//! It holds 16 bytes a row, then a JSON header, the header's length and checksum, and a magic
//! number. Opening checks only the header, so it takes no longer for more rows. Each row carries a
//! checksum of its own bytes and place, which is checked whenever that row is read.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use memmap2::{Advice, Mmap};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::cache::{Draft, Entry, read_summary};
use crate::error::Result;
use crate::format::Layout;
use crate::order::mix;

/// Ends every index and is part of its key. A change to the layout, or to how any file is
/// parsed, needs a new number.
pub(crate) const MAGIC: &str = "tsindex2";
const SPAN_BYTES: usize = 16;

/// Rows left out, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skipped {
    pub empty: u64,
    pub bad: u64,
    pub filtered: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub layout: Layout,
    /// The size of the copy that the offsets point into, if not into the source itself.
    pub copy_bytes: Option<u64>,
    /// All rows of the file, kept or not.
    pub rows: u64,
    pub skipped: Skipped,
    /// Identifies the content and numbers of the kept rows.
    pub fingerprint: u64,
    pub kept_bytes: u64,
    pub longest_row: u32,
    spans_checksum: u64,
}

/// One kept row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub offset: u64,
    pub len: u32,
    /// Its number among all rows of the file.
    pub row: u32,
    /// The low bits of the hash of its bytes.
    pub check: u16,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }

    pub fn matches(&self, record: &[u8]) -> bool {
        xxh3_64(record) as u16 == self.check
    }
}

/// Ties a span's checksum to its row number and to its position in the index.
fn seal(position: u64, row: u32) -> u16 {
    mix(position << 32 | u64::from(row)) as u16
}

pub(crate) struct IndexWriter {
    draft: Draft,
    content: Xxh3Default,
    spans: Xxh3Default,
    kept: u64,
    kept_bytes: u64,
    longest_row: u32,
}

impl IndexWriter {
    pub fn new(entry: &Entry) -> Result<Self> {
        let (content, spans) = (Xxh3Default::new(), Xxh3Default::new());
        let draft = entry.draft("index")?;
        Ok(Self { draft, content, spans, kept: 0, kept_bytes: 0, longest_row: 0 })
    }

    /// Adds a row. `content` stands for its bytes in the fingerprint.
    pub fn push(&mut self, span: Span, content: u64) -> Result<()> {
        let check = span.check ^ seal(self.kept, span.row);
        let place = span.offset << 16 | u64::from(check);
        let size = u64::from(span.row) << 32 | u64::from(span.len);
        let bytes = (u128::from(size) << 64 | u128::from(place)).to_le_bytes();
        self.spans.update(&bytes);
        self.content.update(&(content ^ mix(span.row.into())).to_le_bytes());
        self.kept += 1;
        self.kept_bytes += u64::from(span.len);
        self.longest_row = self.longest_row.max(span.len);
        self.draft.write(&bytes)
    }

    pub fn finish(self, layout: Layout, copy_bytes: Option<u64>, skipped: Skipped) -> Result<()> {
        let header = Header {
            layout,
            copy_bytes,
            rows: self.kept + skipped.empty + skipped.bad + skipped.filtered,
            skipped,
            fingerprint: self.content.digest(),
            kept_bytes: self.kept_bytes,
            longest_row: self.longest_row,
            spans_checksum: self.spans.digest(),
        };
        self.draft.publish_with(&header, MAGIC)
    }
}

pub(crate) struct Index {
    pub header: Header,
    map: Mmap,
    len: u64,
    path: PathBuf,
    inode: u64,
}

impl Index {
    /// `None` if the index is absent, of another version, or visibly damaged.
    pub fn open(entry: &Entry) -> Option<Self> {
        let path = entry.path("index");
        let file = File::open(&path).ok()?;
        // SAFETY: an index is never written to once it has its name, only replaced or removed.
        let map = unsafe { Mmap::map(&file) }.ok()?;
        let (header, span_bytes): (Header, _) = read_summary(&map, MAGIC)?;
        let Skipped { empty, bad, filtered } = header.skipped;
        let len = header.rows - empty - bad - filtered;
        let inode = file.metadata().ok()?.ino();
        let is_whole = span_bytes as u64 == len * SPAN_BYTES as u64;
        is_whole.then_some(Self { header, map, len, path, inode })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn get(&self, position: u64) -> Span {
        let bits = u128::from_le_bytes(self.map.as_chunks::<SPAN_BYTES>().0[position as usize]);
        let row = (bits >> 96) as u32;
        let check = bits as u16 ^ seal(position, row);
        Span { offset: bits as u64 >> 16, len: (bits >> 64) as u32, row, check }
    }

    /// Starts reading the span at `position` from the disk.
    pub fn request(&self, position: u64) {
        let _ = self.map.advise_range(Advice::WillNeed, position as usize * SPAN_BYTES, SPAN_BYTES);
    }

    /// The span of row number `row`, if that row is kept.
    pub fn find(&self, row: u64) -> Option<Span> {
        let spans = &self.map.as_chunks::<SPAN_BYTES>().0[..self.len as usize];
        let position = spans.partition_point(|&bits| u128::from_le_bytes(bits) >> 96 < row.into());
        let span = (position < spans.len()).then(|| self.get(position as u64));
        span.filter(|span| u64::from(span.row) == row)
    }

    /// Reads the whole index to check it.
    pub fn is_intact(&self) -> bool {
        xxh3_64(&self.map[..self.len as usize * SPAN_BYTES]) == self.header.spans_checksum
    }

    /// Removes the file, unless another process has already replaced it.
    pub fn discard(&self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
