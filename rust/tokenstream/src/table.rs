//! One source file with its index.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use crate::cache::{Entry, Stamp, digest};
use crate::columns::Kind;
use crate::error::{Error, IoContext, Place, Result};
use crate::format::parquet::ParquetFile;
use crate::format::{
    Format, Layout, ReadOptions, Syntax, json_array, line_at, read_at, recode, sniff,
};
use crate::index::{Index, IndexWriter, MAGIC};
use crate::lease::Lease;
use crate::scan::{BLOCK_BYTES, Scan};
use crate::schema::{Names, Origin, Partition, Schema, Schemas};
use crate::tasks::{Watch, Workspace};

/// How often indexing starts again for a file that was touched, but kept its size, meanwhile.
const RESTARTS: u32 = 2;

#[derive(Clone)]
pub(crate) struct Table {
    pub path: Arc<Path>,
    pub stamp: Stamp,
    pub entry: Entry,
    pub schema: Arc<Schema>,
    /// What the names of its folders say.
    pub partition: Partition,
    /// Every row that is neither empty nor bad.
    pub unfiltered: Arc<Index>,
    /// Those of them that pass the filter.
    pub index: Arc<Index>,
    /// Lasts as long as any thread may read the table.
    pub _lease: Arc<Lease>,
}

/// What the files of one dataset are opened with.
pub(crate) struct Opener<'a> {
    options: &'a ReadOptions,
    workspace: &'a Workspace,
    lease: Arc<Lease>,
    schemas: Schemas,
    /// Only the copy of a parquet file depends on the extra columns.
    parquet_key: u64,
    text_key: u64,
}

impl<'a> Opener<'a> {
    pub fn new(
        options: &'a ReadOptions,
        workspace: &'a Workspace,
        lease: Arc<Lease>,
        schemas: Schemas,
    ) -> Self {
        let bare = ReadOptions { columns: Vec::new(), objects: Vec::new(), ..options.clone() };
        let [parquet_key, text_key] = [options, &bare].map(|options| digest(&(MAGIC, options)));
        Self { options, workspace, lease, schemas, parquet_key, text_key }
    }

    /// Indexes the file unless that has been done; `None` while another process is doing it.
    pub fn open(&self, path: &Path, partition: &Partition, watch: &Watch) -> Result<Option<Table>> {
        let mut stamp = Stamp::of(path)?;
        for _ in 0..RESTARTS {
            let outcome = self.open_version(path, stamp, partition, watch);
            let Err(Error::Changed { .. }) = outcome else { return outcome };
            let before = std::mem::replace(&mut stamp, Stamp::of(path)?);
            if stamp.size != before.size {
                return outcome;
            }
        }
        self.open_version(path, stamp, partition, watch)
    }

    fn open_version(
        &self,
        path: &Path,
        stamp: Stamp,
        partition: &Partition,
        watch: &Watch,
    ) -> Result<Option<Table>> {
        let key = match self.options.format.or(Format::from_name(path)) {
            Some(Format::Parquet) | None => self.parquet_key,
            Some(_) => self.text_key,
        };
        let entry = Entry::new(&self.workspace.cache_dir, path, stamp, &key)?;
        self.lease.claim(entry.version);
        let has_copy = |size| fs::metadata(entry.path("rows")).is_ok_and(|copy| copy.len() == size);
        let load = || {
            Index::open(&entry).filter(|(index, _)| index.header.copy_bytes.is_none_or(has_copy))
        };
        let build = || {
            self.lease.flush();
            self.build(path, stamp, &entry, watch)
        };
        Ok(entry.load_or_build(load, build)?.map(|(index, layout)| {
            let index = Arc::new(index);
            Table {
                path: path.into(),
                stamp,
                entry,
                schema: self.schemas.share(layout),
                partition: partition.clone(),
                unfiltered: index.clone(),
                index,
                _lease: self.lease.clone(),
            }
        }))
    }

    fn build(&self, path: &Path, stamp: Stamp, entry: &Entry, watch: &Watch) -> Result<()> {
        let (options, threads) = (self.options, self.workspace.threads);
        let file = File::open(path).reading(path)?;
        let mut head = Vec::new();
        read_at(&file, 0, 4096, &mut head).reading(path)?;
        sniff::refuse_failed_download(path, &head, options)?;

        let mut index = IndexWriter::new(entry)?;
        let mut copy;
        let (layout, skipped) = match Format::of(path, &head, options)? {
            Format::Parquet => {
                copy = None;
                let rows = copy.insert(entry.draft("rows")?);
                let file = ParquetFile::open(path)?;
                let options = self.options_for(&file);
                file.copy_rows(&options, threads, rows, &mut index, watch)?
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
        index.finish(&layout, copy_bytes, skipped)
    }

    /// The options without those columns that `file` leaves to its folders.
    fn options_for(&self, file: &ParquetFile) -> ReadOptions {
        let (own, mut options) = (Names::new(file.columns()), self.options.clone());
        options.columns.retain(|name| own.has(name) || !self.schemas.partitions.has(name));
        options
    }
}

impl Table {
    pub fn layout(&self) -> &Layout {
        &self.schema.layout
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
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(self.damaged()),
            outcome => outcome.reading(&copy),
        }
    }

    /// Has the dataset opened again, which rebuilds what is missing and notices changed data.
    pub fn damaged(&self) -> Error {
        Error::DamagedIndex { path: self.path.to_path_buf() }
    }

    /// Reads the indexes through, and removes one that is damaged.
    pub fn check(&self) -> Result<()> {
        let filtered = Some(&self.index).filter(|index| !Arc::ptr_eq(index, &self.unfiltered));
        let damaged = filtered.into_iter().chain([&self.unfiltered]).filter(|i| !i.is_intact());
        match damaged.inspect(|index| index.discard()).count() {
            0 => Ok(()),
            _ => Err(self.damaged()),
        }
    }

    /// Explains why the index and a row disagree, and removes only what is at fault.
    pub fn mismatch(&self) -> Error {
        if let Err(error) = self.check() {
            return error;
        }
        let is_copied = self.unfiltered.header.copy_bytes.is_some();
        if !is_copied && Stamp::of(&self.path).ok() != Some(self.stamp) {
            return Error::Changed { path: self.path.to_path_buf() };
        }
        self.unfiltered.discard();
        self.damaged()
    }

    /// Refuses a column that the file's rows lack.
    pub fn require(&self, name: &str) -> Result<()> {
        match self.schema.require(name) {
            Err(cause) if self.unfiltered.len() > 0 => {
                Err(Error::data(&self.path, Place::File, cause))
            }
            _ => self.refuse_damage(name),
        }
    }

    /// Refuses a column that cannot be decoded in some row, which was kept for its other columns.
    pub fn refuse_damage(&self, name: &str) -> Result<()> {
        let Some((offset, cause)) = self.schema.damage(name) else { return Ok(()) };
        Err(Error::bad_row(&self.path, self.line_at(offset).unwrap_or(Place::File), cause))
    }

    /// The first value that keeps a column from being numeric, and where it is.
    pub fn first_text(&self, name: &str) -> Option<(Place, String)> {
        let Origin::Field(at) = self.schema.origin(name) else { return None };
        if self.is_parquet() || self.layout().columns[at].kind != Kind::Text {
            return None;
        }
        let (_, mut layout): (_, Layout) = Index::open(&self.entry)?;
        let (offset, value) = layout.columns.get_mut(at)?.first_text.take()?;
        Some((self.line_at(offset)?, value))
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
