//! Copies chosen columns into rows that can be read alone, and indexes the copy.

use arrow_array::{Array, RecordBatch};
use arrow_schema::DataType;
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use xxhash_rust::xxh3::xxh3_64;

use super::{ParquetFile, Purpose};
use crate::cache::Draft;
use crate::columns::{Column, Kind};
use crate::error::{Error, Place, Result};
use crate::format::{Layout, ReadOptions, Syntax, cells, nested};
use crate::index::{IndexWriter, Skipped, Span, row_number};
use crate::tasks::Watch;

/// Rows are gathered to this size, at which a draft writes them without copying them again.
const BLOCK_BYTES: usize = 1 << 18;

impl ParquetFile {
    /// Copies the columns that `options` asks for.
    pub fn copy_rows(
        self,
        options: &ReadOptions,
        threads: usize,
        copy: &mut Draft,
        index: &mut IndexWriter,
        watch: &Watch,
    ) -> Result<(Layout, Skipped)> {
        let path = self.path.clone();
        let mut layout = Layout { syntax: Syntax::Cells(Vec::new()), columns: self.columns() };
        let stored = self.stored_columns(&layout, options)?;
        let typed = 1 + options.columns.len();

        let total = self.metadata.metadata().file_metadata().num_rows() as u64;
        let (mut rows, mut skipped, mut block) = (0u64, Skipped::default(), Vec::new());
        for batch in self.batches(&stored, Purpose::Copy { threads })? {
            let batch = batch?;
            for (array, &position) in batch.columns().iter().zip(&stored) {
                layout.columns[position].nullable |= array.logical_null_count() > 0;
            }
            for within in 0..batch.num_rows() {
                let (row, start) = (row_number(&path, rows)?, block.len());
                rows += 1;
                let mut encoded = encode_row(&batch, within, typed, &mut block);
                let record = &block[start..];
                if encoded == Ok(true) && record.len() > options.max_row_bytes as usize {
                    encoded = Err(options.too_long());
                }
                match &encoded {
                    Ok(true) => {
                        let (offset, hash) = (copy.len() + start as u64, xxh3_64(record));
                        let len = record.len() as u32;
                        index.push(Span { offset, len, row, check: hash as u16 }, hash)?;
                    }
                    Ok(false) => skipped.empty += 1,
                    Err(_) if options.skip_bad_rows => skipped.bad += 1,
                    Err(cause) => return Err(Error::bad_row(&path, Place::Row(rows), cause)),
                }
                if encoded != Ok(true) {
                    block.truncate(start);
                } else if block.len() >= BLOCK_BYTES {
                    copy.write(&block)?;
                    block.clear();
                    watch.report(rows, total)?;
                }
            }
            watch.report(rows, total)?;
        }
        copy.write(&block)?;
        layout.syntax = Syntax::Cells(stored);
        Ok((layout, skipped))
    }

    pub fn columns(&self) -> Vec<Column> {
        let column = |field: &arrow_schema::FieldRef| {
            let kind = kind_of(field.data_type());
            Column { name: field.name().clone(), kind, nullable: false, first_text: None }
        };
        self.metadata.schema().fields().iter().map(column).collect()
    }

    /// The main column, the extra ones, and those objects that the file has.
    fn stored_columns(&self, layout: &Layout, options: &ReadOptions) -> Result<Vec<usize>> {
        let refuse = |cause| Error::data(&self.path, Place::File, cause);
        let mut stored = Vec::new();
        for name in [&options.column].into_iter().chain(&options.columns) {
            let position = layout.find(name).map_err(refuse)?;
            if layout.columns[position].kind == Kind::Other {
                let found = self.metadata.schema().field(position).data_type();
                return Err(refuse(format!(
                    "column {name:?} holds {found}, not text, numbers or integer lists; \
                     objects= reads any type"
                )));
            }
            stored.push(position);
        }
        let objects = options.objects.iter().filter_map(|name| layout.find(name).ok());
        let (last, first): (Vec<_>, _) = objects.partition(|&position| self.goes_last(position));
        Ok([stored, first, last].concat())
    }

    /// Binary objects in the usual codecs and encodings end a row. Saved states hold a fingerprint
    /// of the rows, so this order cannot change.
    fn goes_last(&self, position: usize) -> bool {
        use {Compression::*, Encoding::*};
        let is_usual = |chunk: &ColumnChunkMetaData| {
            let is_plain = |kind| matches!(kind, PLAIN | PLAIN_DICTIONARY | RLE_DICTIONARY | RLE);
            matches!(chunk.compression(), UNCOMPRESSED | SNAPPY | GZIP(_) | ZSTD(_))
                && chunk.encodings().all(is_plain)
        };
        let schema = self.metadata.parquet_schema();
        let leaf = (0..schema.num_columns()).find(|&at| schema.get_column_root_idx(at) == position);
        let has_rows = |group: &&RowGroupMetaData| group.num_rows() > 0;
        let mut groups = self.metadata.metadata().row_groups().iter().filter(has_rows);
        *self.metadata.schema().field(position).data_type() == DataType::Binary
            && leaf.is_some_and(|leaf| groups.all(|group| is_usual(group.column(leaf))))
    }
}

/// Appends one row, unless its main column is empty. All but the first `typed` columns are objects.
fn encode_row(
    batch: &RecordBatch,
    row: usize,
    typed: usize,
    block: &mut Vec<u8>,
) -> Result<bool, String> {
    for (position, array) in batch.columns().iter().enumerate() {
        let explain =
            |cause| format!("column {:?} {cause}", batch.schema_ref().field(position).name());
        if position >= typed {
            nested::write_object(array, row, block).map_err(explain)?;
            continue;
        }
        let cell = cells::at(array, row).map_err(explain)?;
        if position == 0 && cell.is_empty() {
            return Ok(false);
        }
        cells::write(&cell, block);
    }
    Ok(true)
}

fn kind_of(data_type: &DataType) -> Kind {
    match data_type {
        DataType::Null => Kind::Null,
        DataType::Boolean => Kind::Bool,
        DataType::Utf8 | DataType::Binary | DataType::FixedSizeBinary(_) => Kind::Text,
        DataType::Decimal128(..) => Kind::Float,
        DataType::List(item) if item.data_type().is_integer() => Kind::IntList,
        other if other.is_integer() => Kind::Int,
        other if other.is_floating() => Kind::Float,
        _ => Kind::Other,
    }
}
