//! Tables' rows as Arrow batches, and the smaller indexes that a filter makes of them.

use std::iter::{Peekable, from_fn};
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow_schema::{ArrowError, DataType, Field, Schema};
use arrow_select::concat::concat_batches;
use arrow_select::filter::filter_record_batch;

use crate::cache::Entry;
use crate::columns::{Builder, Column};
use crate::error::{Error, Result};
use crate::format::parquet::ParquetFile;
use crate::index::{Index, IndexWriter, Span};
use crate::pipeline::Pipeline;
use crate::reader::Reader;
use crate::schema::Origin;
use crate::table::Table;
use crate::tasks::Watch;

const BATCH_BYTES: u64 = 8 << 20;
const BATCH_ROWS: u64 = 65_536;
const GROUP_FILES: usize = 1024;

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
        self.check()?;
        columns.iter().try_for_each(|column| self.refuse_damage(&column.name))?;
        if self.is_parquet() {
            self.parquet_batches(columns.to_vec())
        } else {
            self.text_batches(columns, threads)
        }
    }

    fn spans(&self, positions: Range<u64>) -> Result<Vec<Span>> {
        self.index.get_all(positions).map_err(|_| self.mismatch())
    }

    fn text_batches(&self, columns: &[Column], threads: usize) -> Result<RecordBatches> {
        let (tables, len): (Arc<[Table]>, _) = (Arc::new([self.clone()]), self.index.len());
        let step = (BATCH_BYTES * len / self.index.header.kept_bytes.max(1)).clamp(1, BATCH_ROWS);
        let jobs = len.div_ceil(step);
        let threads = threads.min(jobs as usize).max(1);
        let new_worker = || {
            let (table, columns) = (self.clone(), columns.to_vec());
            let mut reader = Reader::new(tables.clone(), columns.clone(), threads);
            move |job: u64| {
                (job < jobs).then(|| {
                    let spans = table.spans(job * step..len.min((job + 1) * step))?;
                    let rows: Vec<_> = spans.into_iter().map(|span| (0, span)).collect();
                    assemble(&columns, reader.read(&rows)?, rows.len())
                })
            }
        };
        // A thread would cost more than reading a small file does.
        if jobs <= 1 {
            return Ok(Box::new((0..).map_while(new_worker())));
        }
        Ok(Box::new(Pipeline::start(threads, 1, new_worker)?))
    }

    fn parquet_batches(&self, columns: Vec<Column>) -> Result<RecordBatches> {
        let origins: Vec<_> =
            columns.iter().map(|column| self.schema.origin(&column.name)).collect();
        let field = |origin: &Origin| if let Origin::Field(at) = origin { Some(*at) } else { None };
        let fields: Vec<_> = origins.iter().filter_map(field).collect();
        let mut batches = ParquetFile::open(&self.path)?.read(&fields)?;
        let (table, mut row, mut kept) = (self.clone(), 0, 0);
        let mut next = move || {
            let Some(batch) = batches.next().transpose()? else {
                let changed = Error::Changed { path: table.path.to_path_buf() };
                return if row == table.index.header.rows { Ok(None) } else { Err(changed) };
            };
            let end = row + batch.num_rows() as u64;
            let spans = table.spans(kept..table.index.count_before(end))?;
            let mut mask = vec![false; batch.num_rows()];
            for span in &spans {
                let within = u64::from(span.row).wrapping_sub(row) as usize;
                *mask.get_mut(within).ok_or_else(|| table.damaged())? = true;
            }
            (row, kept) = (end, kept + spans.len() as u64);

            let batch =
                filter_record_batch(&batch, &BooleanArray::from(mask)).map_err(unexpected)?;
            let mut found = batch.columns().iter().cloned();
            let array = |(column, origin): (&Column, &Origin)| match *origin {
                Origin::Field(_) => found.next().expect("each field was read"),
                Origin::Folder(at) => {
                    let mut values = Builder::new(column.kind, spans.len(), 0);
                    spans.iter().for_each(|_| values.push(&table.partition[at]));
                    values.finish()
                }
                Origin::Absent => new_null_array(&DataType::Null, spans.len()),
            };
            assemble(&columns, columns.iter().zip(&origins).map(array).collect(), spans.len())
                .map(Some)
        };
        Ok(Box::new(from_fn(move || next().transpose())))
    }

    /// Writes the index of the rows whose verdicts, the next of `verdicts`, are true.
    fn write_selection(
        &self,
        entry: &Entry,
        verdicts: &mut impl Iterator<Item = Result<bool>>,
    ) -> Result<()> {
        let header = &self.index.header;
        let (mut selection, mut skipped) = (IndexWriter::new(entry)?, header.skipped);
        for stretch in self.index.stretches() {
            for span in self.spans(stretch)? {
                match verdicts.next().ok_or_else(|| self.damaged())?? {
                    true => selection.push(span, header.fingerprint)?,
                    false => skipped.filtered += 1,
                }
            }
        }
        selection.finish(&(), header.copy_bytes, skipped)
    }
}

/// Runs of tables that are filtered together, since a call of a filter costs as much as reading
/// many small files. Ranks make the same groups, and share them out.
pub(crate) fn groups(mut tables: &[Table]) -> Vec<&[Table]> {
    let mut groups = Vec::new();
    while !tables.is_empty() {
        let (mut bytes, mut rows) = (0, 0);
        let fits = |table: &&Table| {
            (bytes, rows) = (bytes + table.stamp.size, rows + table.index.len());
            bytes <= BATCH_BYTES && rows <= BATCH_ROWS
        };
        let (group, rest) =
            tables.split_at(tables.iter().take(GROUP_FILES).take_while(fits).count().max(1));
        groups.push(group);
        tables = rest;
    }
    groups
}

/// A group's tables with `filter` applied; `None` while another process is applying it.
/// `key` must cover the filter and the kinds of `columns`.
pub(crate) fn apply(
    group: &[Table],
    filter: &dyn Filter,
    key: u64,
    columns: impl Fn() -> Result<Vec<Column>>,
    threads: usize,
    watch: &Watch,
) -> Result<Option<Vec<Table>>> {
    let entry = |table: &Table| {
        let partition = format!("{:?}", table.partition);
        table.entry.derive(&(key, table.index.header.fingerprint, partition))
    };
    let load = |table: &Table| {
        let (index, ()) = Index::open(&entry(table))?;
        Some(Table { index: Arc::new(index), ..table.clone() })
    };
    let build = || {
        let missing: Vec<_> = group.iter().filter(|table| load(table).is_none()).collect();
        let (columns, total) = (columns()?, missing.iter().map(|table| table.index.len()).sum());
        let batches = missing.iter().flat_map(|table| {
            let batches = watch.report(0, total).and_then(|()| table.batches(&columns, threads));
            batches.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
        });
        let (mut batches, mut done, mut ready) = (batches.peekable(), 0, Vec::new().into_iter());
        let mut next_verdict = || {
            while ready.len() == 0 {
                watch.report(done, total)?;
                let Some(batch) = gather(&mut batches)? else { break };
                ready = filter.keep(batch)?.into_iter();
                done += ready.len() as u64;
            }
            Ok(ready.next())
        };
        let mut verdicts = from_fn(|| next_verdict().transpose());
        missing.iter().try_for_each(|table| table.write_selection(&entry(table), &mut verdicts))?;
        // The end of a file may yet show that it has changed.
        verdicts.next().transpose().map(drop)
    };
    entry(&group[0]).load_or_build(|| group.iter().map(load).collect(), build)
}

/// The next batch, joined with those after it while they are small and of the same types.
fn gather(
    batches: &mut Peekable<impl Iterator<Item = Result<RecordBatch>>>,
) -> Result<Option<RecordBatch>> {
    let Some(first) = batches.next().transpose()? else { return Ok(None) };
    let (schema, mut bytes, mut rows) =
        (first.schema(), first.get_array_memory_size(), first.num_rows());
    let mut parts = vec![first];
    let mut fits = |next: &Result<RecordBatch>| {
        next.as_ref().is_ok_and(|next| {
            (bytes, rows) = (bytes + next.get_array_memory_size(), rows + next.num_rows());
            bytes as u64 <= BATCH_BYTES && rows as u64 <= BATCH_ROWS && next.schema() == schema
        })
    };
    while let Some(next) = batches.next_if(&mut fits) {
        parts.push(next?);
    }
    concat_batches(&schema, &parts).map(Some).map_err(unexpected)
}
