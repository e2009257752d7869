//! One source file with its index.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cache::{Entry, Stamp};
use crate::error::{Error, IoContext, Place, Result};
use crate::format::parquet::ParquetFile;
use crate::format::{
    Format, Layout, ReadOptions, Syntax, json_array, line_at, read_at, recode, sniff,
};
use crate::index::{Index, IndexWriter, MAGIC};
use crate::scan::{BLOCK_BYTES, Scan};
use crate::tasks::{Watch, Workspace};

#[derive(Clone)]
pub(crate) struct Table {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub entry: Entry,
    /// Every row that is neither empty nor bad.
    pub unfiltered: Arc<Index>,
    /// Those of them that pass the filter.
    pub index: Arc<Index>,
}

impl Table {
    /// Indexes the file unless that has been done; `None` while another process is doing it.
    pub fn open(
        path: &Path,
        options: &ReadOptions,
        workspace: &Workspace,
        watch: &Watch,
    ) -> Result<Option<Self>> {
        let stamp = Stamp::of(path)?;
        let mut key = options.clone();
        // Only a copy of a parquet file depends on the extra columns.
        if options
            .format
            .or(Format::from_name(path))
            .is_some_and(|format| format != Format::Parquet)
        {
            key.columns.clear();
            key.objects.clear();
        }
        let entry = Entry::new(&workspace.cache_dir, path, stamp, &(MAGIC, key))?;
        let has_copy = |size| fs::metadata(entry.path("rows")).is_ok_and(|copy| copy.len() == size);
        let load =
            || Index::open(&entry).filter(|index| index.header.copy_bytes.is_none_or(has_copy));
        let build = || build(path, stamp, &entry, options, workspace.threads, watch);
        let Some(index) = entry.load_or_build(load, build)?.map(Arc::new) else {
            return Ok(None);
        };
        Ok(Some(Self { path: path.into(), stamp, entry, unfiltered: index.clone(), index }))
    }

    pub fn layout(&self) -> &Layout {
        &self.unfiltered.header.layout
    }

    pub fn is_parquet(&self) -> bool {
        matches!(self.layout().syntax, Syntax::Cells(_))
    }

    /// Opens the file that the index points into.
    pub fn open_rows(&self) -> Result<File> {
        if self.unfiltered.header.copy_bytes.is_none() {
            return File::open(&self.path).reading(&self.path);
        }
        let copy = self.entry.path("rows");
        match File::open(&copy) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(self.mismatch()),
            outcome => outcome.reading(&copy),
        }
    }

    /// Explains why the index and the rows disagree, and removes an index that is at fault.
    pub fn mismatch(&self) -> Error {
        if Stamp::of(&self.path).ok() != Some(self.stamp) {
            return Error::Changed { path: self.path.clone() };
        }
        self.index.discard();
        self.unfiltered.discard();
        Error::DamagedIndex { path: self.path.clone() }
    }

    /// The line at `offset`, in a text file.
    pub fn line_at(&self, offset: u64) -> Option<Place> {
        let file = (!self.is_parquet()).then(|| self.open_rows().ok())??;
        Some(line_at(&file, offset, self.layout().syntax.newline()))
    }

    pub fn locate(&self, row: u64) -> Place {
        let line = self.unfiltered.find(row).and_then(|span| self.line_at(span.offset));
        line.unwrap_or(Place::Row(row + 1))
    }
}

fn build(
    path: &Path,
    stamp: Stamp,
    entry: &Entry,
    options: &ReadOptions,
    threads: usize,
    watch: &Watch,
) -> Result<()> {
    let file = File::open(path).reading(path)?;
    let mut head = Vec::new();
    read_at(&file, 0, 4096, &mut head).reading(path)?;
    if head.starts_with(b"version https://git-lfs") {
        return Err(Error::data(
            path,
            Place::File,
            "the file is a Git LFS pointer; run git lfs pull",
        ));
    }

    let mut index = IndexWriter::new(entry)?;
    let mut copy;
    let (layout, skipped) = match Format::of(path, &head, options)? {
        Format::Parquet => {
            copy = None;
            let rows = copy.insert(entry.draft("rows")?);
            ParquetFile::open(path)?.copy(options, entry, rows, &mut index, watch)?
        }
        format => {
            copy = recode::plain_copy(path, &file, &head, options, entry, watch)?;
            let mut file = copy.as_mut().map_or(Ok(file), |copy| copy.reopen())?;
            if format == Format::Jsonl
                && let Some(lines) = json_array::as_lines(path, &file, entry)?
            {
                file = copy.insert(lines).reopen()?;
            }
            let opening = sniff::open(path, &file, format, options)?;
            let copied = u64::from(copy.is_some());
            Scan { path, file, opening, options, threads, block_bytes: BLOCK_BYTES }.run(
                |span, hash| index.push(span, hash),
                |done, size| watch.report(copied * size + done, copied * size + size),
            )?
        }
    };
    if Stamp::of(path)? != stamp {
        return Err(Error::Changed { path: path.into() });
    }
    let copy_bytes = copy.as_ref().map(|copy| copy.len());
    copy.map_or(Ok(()), |copy| copy.publish())?;
    index.finish(layout, copy_bytes, skipped)
}
