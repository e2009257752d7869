//! A shard's index: each sample's record, where each record ends, a JSON summary, the summary's
//! length and checksum, and a magic number.
//!
//! A record holds the id and the label, and a checksum that is checked whenever it is read.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Codes;
use crate::cache::{Draft, Entry};
use crate::error::Result;
use crate::stored::Stored;

/// Ends every index and is part of its key. A change to the layout needs a new number.
pub(super) const MAGIC: &str = "tsshard1";
const EXTENSION: &str = "samples";

/// A value, and the first sample that has it.
type Witnessed<T> = (T, String);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub samples: u64,
    pub unused_labels: u64,
    pub fingerprint: u64,
    /// Each number of rows that an array has.
    pub heights: Vec<Witnessed<u32>>,
    pub lowest: Option<Witnessed<i64>>,
    pub highest: Option<Witnessed<i64>>,
}

pub(super) struct Sample<'a> {
    /// Of the array's file in the tar.
    pub offset: u64,
    pub bytes: u32,
    pub checksum: u64,
    pub columns: u32,
    pub id: Cow<'a, str>,
    pub label: Cow<'a, str>,
}

impl Sample<'_> {
    /// The offset comes first, so that the rest stands for the content.
    fn encode(&self) -> Vec<u8> {
        let sizes = [self.bytes, self.columns, self.id.len() as u32].map(u32::to_le_bytes);
        let places = [self.offset, self.checksum].map(u64::to_le_bytes);
        [places.as_flattened(), sizes.as_flattened(), self.id.as_bytes(), self.label.as_bytes()]
            .concat()
    }

    fn decode(record: &[u8]) -> Option<Self> {
        let (places, rest) = record.split_at_checked(16)?;
        let (sizes, texts) = rest.split_at_checked(12)?;
        let [offset, checksum] = [0, 1].map(|at| u64::from_le_bytes(places.as_chunks().0[at]));
        let [bytes, columns, id] = [0, 1, 2].map(|at| u32::from_le_bytes(sizes.as_chunks().0[at]));
        let (id, label) = str::from_utf8(texts).ok()?.split_at_checked(id as usize)?;
        let (id, label) = (id.to_owned().into(), label.to_owned().into());
        Some(Self { offset, bytes, checksum, columns, id, label })
    }
}

pub(super) struct IndexWriter {
    draft: Draft,
    ends: Vec<[u8; 8]>,
    summary: Summary,
}

impl IndexWriter {
    pub fn new(entry: &Entry) -> Result<Self> {
        Ok(Self { draft: entry.draft(EXTENSION)?, ends: Vec::new(), summary: Summary::default() })
    }

    pub fn push(&mut self, sample: &Sample, codes: &Codes) -> Result<()> {
        let (summary, record) = (&mut self.summary, sample.encode());
        self.draft.write(&xxh3_64_with_seed(&record, summary.samples).to_le_bytes())?;
        self.draft.write(&record)?;
        self.ends.push(self.draft.len().to_le_bytes());
        summary.samples += 1;
        summary.fingerprint = xxh3_64_with_seed(&record[8..], summary.fingerprint);

        if summary.heights.iter().all(|(rows, _)| *rows != codes.rows) {
            summary.heights.push((codes.rows, sample.id.to_string()));
        }
        let widen = |(low, high): (i64, i64), &code: &i64| (low.min(code), high.max(code));
        let (low, high) = codes.values.iter().fold((i64::MAX, i64::MIN), widen);
        if summary.lowest.as_ref().is_none_or(|(lowest, _)| low < *lowest) {
            summary.lowest = Some((low, sample.id.to_string()));
        }
        if summary.highest.as_ref().is_none_or(|(highest, _)| high > *highest) {
            summary.highest = Some((high, sample.id.to_string()));
        }
        Ok(())
    }

    pub fn finish(mut self, labels: u64) -> Result<()> {
        self.summary.unused_labels = labels.saturating_sub(self.summary.samples);
        self.draft.write(self.ends.as_flattened())?;
        self.draft.publish_with(&self.summary, MAGIC)
    }
}

pub(super) struct ShardIndex {
    pub summary: Summary,
    body: Stored,
    /// Where the records stop and their ends are listed.
    ends: usize,
}

impl ShardIndex {
    /// `None` if the index is absent, of another version, or visibly damaged.
    pub fn open(entry: &Entry) -> Option<Self> {
        let (summary, body): (Summary, _) = Stored::open(entry, EXTENSION, MAGIC)?;
        let ends = body.len().checked_sub(8 * summary.samples as usize)?;
        Some(Self { summary, body, ends })
    }

    /// A damaged record removes the index, so that opening the shard again rebuilds it.
    pub fn get(&self, number: u64) -> Option<Sample<'_>> {
        let sample = self.read(number as usize);
        if sample.is_none() {
            self.body.discard();
        }
        sample
    }

    fn read(&self, number: usize) -> Option<Sample<'_>> {
        let end = |number: usize| {
            let at = self.ends + 8 * number;
            Some(u64::from_le_bytes(*self.body.read(at..at + 8).ok()?.first_chunk()?) as usize)
        };
        let start = number.checked_sub(1).map_or(Some(0), end)?;
        let bytes = self.body.read(start..end(number)?).ok()?;
        let (checksum, record) = bytes.split_first_chunk()?;
        let is_intact = xxh3_64_with_seed(record, number as u64) == u64::from_le_bytes(*checksum);
        Sample::decode(record).filter(|_| is_intact)
    }
}
