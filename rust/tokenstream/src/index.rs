//! The index file: where each kept row of one source file lies.
//!
//! It holds 16 bytes per row, then a JSON header, the header's length and checksum, and a magic
//! number. Opening checks only the header, so it takes no longer for more rows. Each row carries a
//! checksum of its own bytes and place, which is checked whenever that row is read.

use std::io;
use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::cache::{Draft, Entry};
use crate::error::{Error, Place, Result};
use crate::order::mix;
use crate::stored::Stored;

/// Ends every index and is part of its key. A change to the layout, or to how any file is
/// parsed, needs a new number.
pub(crate) const MAGIC: &str = "tsindex2";
const SPAN_BYTES: usize = 16;
/// How many spans are read at once, when all are wanted.
const STRETCH: u64 = 1 << 16;

pub(crate) fn row_number(path: &Path, row: u64) -> Result<u32> {
    let too_many =
        |_| Error::data(path, Place::File, "a file can have 2^32 rows at most; split it");
    u32::try_from(row).map_err(too_many)
}

/// Rows left out, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skipped {
    pub empty: u64,
    pub bad: u64,
    pub filtered: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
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
    /// Stands for a span that could not be read. It is longer than any row, so readers refuse it.
    const LOST: Self = Self { offset: 0, len: u32::MAX, row: 0, check: 0 };

    fn decode(position: u64, bytes: [u8; SPAN_BYTES]) -> Self {
        let bits = u128::from_le_bytes(bytes);
        let row = (bits >> 96) as u32;
        let check = bits as u16 ^ seal(position, row);
        Self { offset: bits as u64 >> 16, len: (bits >> 64) as u32, row, check }
    }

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

    /// `about` is whatever else [`Index::open`] is to return.
    pub fn finish(
        self,
        about: &impl Serialize,
        copy_bytes: Option<u64>,
        skipped: Skipped,
    ) -> Result<()> {
        let header = Header {
            copy_bytes,
            rows: self.kept + skipped.empty + skipped.bad + skipped.filtered,
            skipped,
            fingerprint: self.content.digest(),
            kept_bytes: self.kept_bytes,
            longest_row: self.longest_row,
            spans_checksum: self.spans.digest(),
        };
        self.draft.publish_with(&(header, about), MAGIC)
    }
}

pub(crate) struct Index {
    pub header: Header,
    spans: Stored,
}

fn bytes_of(positions: Range<u64>) -> Range<usize> {
    positions.start as usize * SPAN_BYTES..positions.end as usize * SPAN_BYTES
}

impl Index {
    /// `None` if the index is absent, of another version, or visibly damaged.
    pub fn open<T: DeserializeOwned>(entry: &Entry) -> Option<(Self, T)> {
        let ((header, about), spans): ((Header, T), _) = Stored::open(entry, "index", MAGIC)?;
        let Skipped { empty, bad, filtered } = header.skipped;
        let is_whole = spans.len() == bytes_of(0..header.rows - empty - bad - filtered).end;
        is_whole.then_some((Self { header, spans }, about))
    }

    pub fn len(&self) -> u64 {
        (self.spans.len() / SPAN_BYTES) as u64
    }

    #[inline]
    pub fn get(&self, position: u64) -> Span {
        let bytes = self.spans.read(bytes_of(position..position + 1));
        bytes.map_or(Span::LOST, |bytes| Span::decode(position, bytes.as_chunks().0[0]))
    }

    /// The spans at `positions`, which must not be too many to hold.
    pub fn get_all(&self, positions: Range<u64>) -> io::Result<Vec<Span>> {
        let bytes = self.spans.read(bytes_of(positions.clone()))?;
        Ok(positions.zip(bytes.as_chunks().0).map(|(at, &bytes)| Span::decode(at, bytes)).collect())
    }

    /// All positions, in pieces for [`Self::get_all`].
    pub fn stretches(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let len = self.len();
        (0..len).step_by(STRETCH as usize).map(move |start| start..len.min(start + STRETCH))
    }

    /// Starts reading the span at `position` from the disk.
    pub fn request(&self, position: u64) {
        self.spans.request(bytes_of(position..position + 1));
    }

    /// How many kept rows have a number below `row`.
    pub fn count_before(&self, row: u64) -> u64 {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            match u64::from(self.get(middle).row) < row {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        low
    }

    /// The span of row number `row`, if that row is kept.
    pub fn find(&self, row: u64) -> Option<Span> {
        let position = Some(self.count_before(row)).filter(|&position| position < self.len())?;
        Some(self.get(position)).filter(|&span| u64::from(span.row) == row && span != Span::LOST)
    }

    /// Reads the whole index to check it.
    pub fn is_intact(&self) -> bool {
        let mut checksum = Xxh3Default::new();
        let add = |stretch| self.spans.read(bytes_of(stretch)).map(|bytes| checksum.update(&bytes));
        self.stretches().try_for_each(add).is_ok()
            && checksum.digest() == self.header.spans_checksum
    }

    /// Removes the file, unless another process has already replaced it.
    pub fn discard(&self) {
        self.spans.discard();
    }
}
