//! A table's rows as Arrow batches, and the smaller index that a filter makes of them.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow_schema::{ArrowError, DataType, Field, Schema};
use arrow_select::filter::filter_record_batch;

use crate::columns::Column;
use crate::error::{Error, Result};
use crate::format::parquet::ParquetFile;
use crate::index::{Index, IndexWriter, Skipped};
use crate::pipeline::Pipeline;
use crate::reader::Reader;
use crate::table::Table;
use crate::tasks::Watch;

const BATCH_BYTES: u64 = 8 << 20;
const BATCH_ROWS: u64 = 65_536;

pub type RecordBatches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// Decides which rows are kept. Each verdict must depend on its own row alone.
pub trait Filter: Sync {
    /// Names the filter in the cache. When an index is found there, nothing else is asked.
    fn key(&self) -> &str;
    fn columns(&self) -> Result<Vec<String>>;
    fn keep(&self, batch: RecordBatch) -> Result<Vec<bool>>;
}

fn assemble(columns: &[Column], arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let field = |(column, array): (&Column, &ArrayRef)| {
        Field::new(&column.name, array.data_type().clone(), true)
    };
    let schema = Schema::new(columns.iter().zip(&arrays).map(field).collect::<Vec<_>>());
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema.into(), arrays, &options).map_err(unexpected)
}

fn unexpected(error: ArrowError) -> Error {
    Error::Worker(error.to_string())
}

impl Table {
    /// The kept rows in order. Parquet columns keep their own types; one that is absent is null.
    pub fn batches(&self, columns: &[Column], threads: usize) -> Result<RecordBatches> {
        // Reading the whole table dwarfs checking the whole index.
        if !self.index.is_intact() {
            return Err(self.mismatch());
        }
        if self.is_parquet() {
            self.parquet_batches(columns.to_vec())
        } else {
            self.text_batches(columns, threads)
        }
    }

    fn text_batches(&self, columns: &[Column], threads: usize) -> Result<RecordBatches> {
        let (tables, len): (Arc<[Table]>, _) = (Arc::new([self.clone()]), self.index.len());
        let step = (BATCH_BYTES * len / self.index.header.kept_bytes.max(1)).clamp(1, BATCH_ROWS);
        let threads = threads.min(len.div_ceil(step) as usize).max(1);
        Ok(Box::new(Pipeline::start(threads, 1, || {
            let (index, columns) = (self.index.clone(), columns.to_vec());
            let mut reader = Reader::new(tables.clone(), columns.clone(), threads);
            move |job| {
                let rows: Vec<_> =
                    (job * step..len.min((job + 1) * step)).map(|at| (0, index.get(at))).collect();
                (!rows.is_empty()).then(|| assemble(&columns, reader.read(&rows)?, rows.len()))
            }
        })?))
    }

    fn parquet_batches(&self, columns: Vec<Column>) -> Result<RecordBatches> {
        let positions: Vec<_> =
            columns.iter().map(|column| self.layout().find(&column.name).ok()).collect();
        let present: Vec<_> = positions.iter().flatten().copied().collect();
        let (index, mut row, mut next) = (self.index.clone(), 0, 0);
        Ok(Box::new(ParquetFile::open(&self.path)?.read(&present)?.map(move |batch| {
            let batch = batch?;
            let is_kept = |_| {
                let kept = next < index.len() && index.get(next).row == row;
                (row, next) = (row + 1, next + u64::from(kept));
                kept
            };
            let mask = BooleanArray::from((0..batch.num_rows()).map(is_kept).collect::<Vec<_>>());
            let batch = filter_record_batch(&batch, &mask).map_err(unexpected)?;
            let mut found = batch.columns().iter().cloned();
            let array = |position: &Option<usize>| {
                let nulls = || new_null_array(&DataType::Null, batch.num_rows());
                position.and_then(|_| found.next()).unwrap_or_else(nulls)
            };
            assemble(&columns, positions.iter().map(array).collect(), batch.num_rows())
        })))
    }

    /// This table with `filter` applied; `None` while another process is applying it.
    /// `key` must cover the kinds of `columns`, which other files may have widened.
    pub fn select(
        &self,
        filter: &dyn Filter,
        key: u64,
        columns: impl FnOnce() -> Result<Vec<Column>>,
        threads: usize,
        watch: &Watch,
    ) -> Result<Option<Self>> {
        let header = &self.index.header;
        let entry = self.entry.derive(&(key, header.fingerprint));
        let build = || {
            let mut selection = IndexWriter::new(&entry)?;
            let (mut position, mut skipped): (u64, Skipped) = (0, header.skipped);
            for batch in self.batches(&columns()?, threads)? {
                for keep in filter.keep(batch?)? {
                    match keep {
                        true => selection.push(self.index.get(position), header.fingerprint)?,
                        false => skipped.filtered += 1,
                    }
                    position += 1;
                }
                watch.report(position, self.index.len())?;
            }
            if position != self.index.len() {
                return Err(self.mismatch());
            }
            selection.finish(header.layout.clone(), header.copy_bytes, skipped)
        };
        let index = entry.load_or_build(|| Index::open(&entry), build)?;
        Ok(index.map(|index| Self { index: Arc::new(index), ..self.clone() }))
    }
}
