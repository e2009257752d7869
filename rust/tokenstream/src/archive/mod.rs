//! Tar shards of code arrays, each joined by id with a JSON Lines file of labels.
//!
//! Indexing reads every array once, so a bad sample is reported before the first batch. Labels and
//! lengths then come from the index alone, and a tar is read only for the arrays that are asked for.

mod index;
mod manifest;
mod npy;
mod scan;

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;

use serde::Deserialize;
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::{Entry, Stamp};
use crate::error::{Error, IoContext, Place, Result};
use crate::format::read_at;
use crate::lease::Lease;
use crate::order::{Order, OrderOptions, Source, Split};
use crate::schedule::Schedule;
use crate::tasks::{Progress, Watch, Workspace, run_all};
use index::{MAGIC, ShardIndex};
use manifest::ShardPaths;
pub use npy::Codes;

#[derive(Clone, Debug, Deserialize)]
pub struct ArchiveOptions {
    /// Each manifest, and how often its shards occur in an epoch.
    pub manifests: Vec<(PathBuf, u64)>,
    /// Where else to look for a relative path of a manifest.
    pub root: Option<PathBuf>,
    /// The rows that every array must have, and what its values must be below.
    pub codebooks: Option<u32>,
    pub codebook_size: Option<i64>,
    pub shuffle: bool,
    pub seed: u64,
}

#[derive(Clone, Debug)]
pub struct ShardSummary {
    pub tar: PathBuf,
    /// The number of the manifest that lists it.
    pub manifest: usize,
    pub unused_labels: u64,
    /// Follows the samples' ids, labels and arrays, and not the files' names or places.
    pub fingerprint: u64,
}

/// What the index holds of one rank's samples of one step.
#[derive(Debug, Default)]
pub struct Labelled {
    pub row_ids: Vec<i64>,
    pub ids: Vec<String>,
    /// Each a JSON object.
    pub labels: Vec<String>,
    /// The columns of each array.
    pub lengths: Vec<i64>,
    pub positions: Range<u64>,
    /// The position of the stream once this batch is consumed; the same on every rank.
    pub end: u64,
}

struct Shard {
    tar: PathBuf,
    manifest: usize,
    index: ShardIndex,
    /// The samples of earlier shards.
    first_row: u64,
}

/// A manifest's shards, gone through `repeat` times.
struct Run {
    first_place: u64,
    rows: Range<u64>,
}

pub struct Archive {
    shards: Vec<Shard>,
    runs: Vec<Run>,
    order: Order,
    _lease: Lease,
}

impl Archive {
    pub fn open(
        options: &ArchiveOptions,
        workspace: &Workspace,
        progress: Progress,
    ) -> Result<Self> {
        let read = |(path, _): &(PathBuf, u64)| manifest::read(path, options.root.as_deref());
        let listed = options.manifests.iter().map(read).collect::<Result<Vec<_>>>()?;
        let paths: Vec<_> = listed.iter().flatten().collect();
        let tars: Vec<_> = paths.iter().map(|paths| &paths.tar).collect();
        let (lease, sizes) = Lease::take(&tars, workspace, progress)?;
        let mut indexes = run_all(&sizes, workspace.threads, progress, |number, watch| {
            open_index(paths[number], workspace, &lease, watch)
        })?
        .into_iter();
        lease.flush();

        let (mut shards, mut runs, mut rows, mut places) = (Vec::new(), Vec::new(), 0, 0u64);
        for ((manifest, repeat), paths) in options.manifests.iter().zip(listed) {
            let first_row = rows;
            for (ShardPaths { tar, .. }, index) in paths.into_iter().zip(&mut indexes) {
                check(&index, options).map_err(|cause| Error::data(&tar, Place::File, cause))?;
                let samples = index.summary.samples;
                shards.push(Shard { tar, manifest: runs.len(), index, first_row: rows });
                rows += samples;
            }
            if rows == first_row {
                return Err(Error::data(manifest, Place::File, "its shards hold no samples"));
            }
            runs.push(Run { first_place: places, rows: first_row..rows });
            places += (rows - first_row) * repeat;
        }
        let order = Order::new(&OrderOptions {
            sources: vec![Source { rows: places, weight: 1 }],
            shuffle: options.shuffle,
            seed: options.seed,
            holdout: 0,
            split: Split::Train,
        })?;
        Ok(Self { shards, runs, order, _lease: lease })
    }

    /// The samples of an epoch, repeats included.
    pub fn rows(&self) -> u64 {
        self.order.rows()
    }

    pub fn shards(&self) -> impl Iterator<Item = ShardSummary> {
        self.shards.iter().map(|Shard { tar, manifest, index, .. }| ShardSummary {
            tar: tar.clone(),
            manifest: *manifest,
            unused_labels: index.summary.unused_labels,
            fingerprint: index.summary.fingerprint,
        })
    }

    /// The batch of a stream that stands at `position`, unless it has ended.
    pub fn batch(&self, schedule: &Schedule, position: u64) -> Result<Option<Labelled>> {
        let Some(step) = schedule.steps_from(position).get(&self.order, 0) else { return Ok(None) };
        let mut batch =
            Labelled { positions: step.positions.clone(), end: step.end, ..Labelled::default() };
        for place in step.positions.map(|position| self.order.row(position)) {
            let run = &self.runs[self.runs.partition_point(|run| run.first_place <= place) - 1];
            let row_id =
                run.rows.start + (place - run.first_place) % (run.rows.end - run.rows.start);
            let (_, sample) = self.find(row_id)?;
            batch.row_ids.push(row_id as i64);
            batch.ids.push(sample.id.into());
            batch.labels.push(sample.label.into());
            batch.lengths.push(sample.columns.into());
        }
        Ok(Some(batch))
    }

    pub fn codes(&self, row_id: u64) -> Result<Codes> {
        let (tar, sample) = self.find(row_id)?;
        let mut bytes = Vec::new();
        File::open(tar)
            .and_then(|file| read_at(&file, sample.offset, sample.bytes as usize, &mut bytes))
            .reading(tar)?;
        let unchanged = (xxh3_64(&bytes) == sample.checksum).then(|| npy::parse(&bytes).ok());
        unchanged.flatten().ok_or_else(|| Error::Changed { path: tar.clone() })
    }

    /// The shard and the sample that `row_id` names.
    pub fn locate(&self, row_id: u64) -> Result<String> {
        let (tar, sample) = self.find(row_id)?;
        Ok(format!("{}, sample {:?}", tar.display(), sample.id))
    }

    fn find(&self, row_id: u64) -> Result<(&PathBuf, index::Sample<'_>)> {
        let shard = &self.shards[self.shards.partition_point(|s| s.first_row <= row_id) - 1];
        let number = row_id - shard.first_row;
        if number >= shard.index.summary.samples {
            return Err(Error::Settings(format!("the source has no row {row_id}")));
        }
        let damaged = || Error::DamagedIndex { path: shard.tar.clone() };
        Ok((&shard.tar, shard.index.get(number).ok_or_else(damaged)?))
    }
}

fn open_index(
    paths: &ShardPaths,
    workspace: &Workspace,
    lease: &Lease,
    watch: &Watch,
) -> Result<Option<ShardIndex>> {
    let key = (MAGIC, Stamp::of(&paths.labels)?);
    let entry = Entry::new(&workspace.cache_dir, &paths.tar, Stamp::of(&paths.tar)?, &key)?;
    let entry = entry.quoting(&paths.labels)?;
    lease.claim(entry.version);
    entry.load_or_build(|| ShardIndex::open(&entry), || scan::build_index(paths, &entry, watch))
}

/// Holds a shard's extremes to the limits, which are no part of its index.
fn check(index: &ShardIndex, options: &ArchiveOptions) -> Result<(), String> {
    let summary = &index.summary;
    let wrong = |(rows, _): &&(u32, String)| options.codebooks.is_some_and(|n| n != *rows);
    if let Some(((rows, id), wanted)) = summary.heights.iter().find(wrong).zip(options.codebooks) {
        return Err(format!("sample {id:?} has {rows} codebooks, but {wanted} are expected"));
    }
    let Some(size) = options.codebook_size else { return Ok(()) };
    match [&summary.lowest, &summary.highest]
        .into_iter()
        .flatten()
        .find(|(code, _)| !(0..size).contains(code))
    {
        Some((code, id)) => {
            Err(format!("sample {id:?} has the code {code}, but codes go from 0 to {}", size - 1))
        }
        None => Ok(()),
    }
}
