//! Reads parquet as Arrow batches, and copies chosen columns into rows that can be read alone.

use std::fs::File;
use std::path::{Path, PathBuf};

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Decimal128Type, Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type,
    Int64Type, UInt8Type, UInt16Type, UInt32Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, RecordBatch};
use arrow_schema::DataType;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use xxhash_rust::xxh3::xxh3_64;

use super::blobs::BlobColumn;
use super::{Layout, ReadOptions, Syntax, cells, nested};
use crate::cache::{Draft, Entry};
use crate::columns::{Cell, Column, Kind};
use crate::error::{Error, IoContext, Place, Result, contain};
use crate::index::{IndexWriter, Skipped, Span};
use crate::tasks::Watch;

const BATCH_BYTES: u64 = 8 << 20;
const BATCH_ROWS: u64 = 16_384;

/// Damaged files can make the parquet crate panic as well as fail.
fn guarded<T, E: ToString>(path: &Path, read: impl FnOnce() -> Result<T, E>) -> Result<T> {
    contain(read)
        .and_then(|outcome| outcome.map_err(|error| error.to_string()))
        .map_err(|cause| damaged(path, cause))
}

pub(super) fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::data(
        path,
        Place::File,
        format!("the file is cut short, damaged or not parquet ({cause})"),
    )
}

pub(crate) struct ParquetFile {
    path: PathBuf,
    file: File,
    metadata: ArrowReaderMetadata,
}

impl ParquetFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).reading(path)?;
        // Without the writer's Arrow schema, large, view and dictionary types all read as plain ones.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let metadata = guarded(path, || ArrowReaderMetadata::load(&file, options))?;
        Ok(Self { path: path.into(), file, metadata })
    }

    fn columns(&self) -> Vec<Column> {
        let column = |field: &arrow_schema::FieldRef| {
            let kind = kind_of(field.data_type());
            Column { name: field.name().clone(), kind, nullable: false, first_text: None }
        };
        self.metadata.schema().fields().iter().map(column).collect()
    }

    /// Batches whose columns are those at `positions`, in that order.
    pub fn read(self, positions: &[usize]) -> Result<ParquetBatches> {
        let mask = ProjectionMask::roots(self.metadata.parquet_schema(), positions.iter().copied());
        let row_bytes = self.metadata.metadata().row_groups().iter().map(|group| {
            let chunks =
                group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
            let size = |chunk: &parquet::file::metadata::ColumnChunkMetaData| {
                chunk.unencoded_byte_array_data_bytes().unwrap_or(0).max(chunk.uncompressed_size())
            };
            chunks.map(|(_, chunk)| size(chunk) as u64).sum::<u64>()
                / group.num_rows().max(1) as u64
        });
        let rows = (BATCH_BYTES / row_bytes.max().unwrap_or(1).max(1)).clamp(1, BATCH_ROWS);
        let mut sorted = positions.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let arrangement =
            positions.iter().map(|p| sorted.partition_point(|other| other < p)).collect();
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(self.file, self.metadata);
        let build = || builder.with_projection(mask).with_batch_size(rows as usize).build();
        Ok(ParquetBatches { reader: guarded(&self.path, build)?, arrangement, path: self.path })
    }

    /// Copies the columns that `options` asks for, and indexes the copy.
    pub fn copy(
        self,
        options: &ReadOptions,
        entry: &Entry,
        copy: &mut Draft,
        index: &mut IndexWriter,
        watch: &Watch,
    ) -> Result<(Layout, Skipped)> {
        let path = self.path.clone();
        let mut layout = Layout { syntax: Syntax::Cells(Vec::new()), columns: self.columns() };
        let mut stored = Vec::new();
        for name in [&options.column].into_iter().chain(&options.columns) {
            let position =
                layout.find(name).map_err(|cause| Error::data(&path, Place::File, cause))?;
            if layout.columns[position].kind == Kind::Other {
                let found = self.metadata.schema().field(position).data_type();
                let cause =
                    format!("column {name:?} holds {found}, not text, numbers or integer lists");
                return Err(Error::data(&path, Place::File, cause));
            }
            stored.push(position);
        }
        let typed = stored.len();
        let (mut blobs, mut blob_positions, mut blob) = (Vec::new(), Vec::new(), Vec::new());
        for position in options.objects.iter().filter_map(|name| layout.find(name).ok()) {
            let is_binary = *self.metadata.schema().field(position).data_type() == DataType::Binary;
            let open = || BlobColumn::open(&path, self.metadata.metadata(), position, entry);
            match is_binary.then(open).flatten() {
                Some(column) => {
                    blobs.push(column);
                    blob_positions.push(position);
                }
                None => stored.push(position),
            }
        }

        let total = self.metadata.metadata().file_metadata().num_rows() as u64;
        let (mut rows, mut skipped, mut record) = (0u64, Skipped::default(), Vec::new());
        for batch in self.read(&stored)? {
            let batch = batch?;
            for (array, &position) in batch.columns().iter().zip(&stored) {
                layout.columns[position].nullable |= array.logical_null_count() > 0;
            }
            for within in 0..batch.num_rows() {
                let row = crate::scan::row_number(&path, rows)?;
                rows += 1;
                let mut encoded = encode_row(&batch, within, typed, &mut record);
                for column in &mut blobs {
                    cells::write(
                        &column.next(&mut blob)?.map_or(Cell::Null, Cell::Bytes),
                        &mut record,
                    );
                }
                if encoded == Ok(true) && record.len() > options.max_row_bytes as usize {
                    encoded = Err(options.too_long());
                }
                match encoded {
                    Ok(true) => {
                        let (offset, len, hash) =
                            (copy.len(), record.len() as u32, xxh3_64(&record));
                        index.push(Span { offset, len, row, check: hash as u16 }, hash)?;
                        copy.write(&record)?;
                    }
                    Ok(false) => skipped.empty += 1,
                    Err(_) if options.skip_bad_rows => skipped.bad += 1,
                    Err(cause) => return Err(Error::bad_row(&path, Place::Row(rows), &cause)),
                }
                if !blobs.is_empty() {
                    watch.report(rows, total)?;
                }
            }
            watch.report(rows, total)?;
        }
        layout.syntax = Syntax::Cells([stored, blob_positions].concat());
        Ok((layout, skipped))
    }
}

pub(crate) struct ParquetBatches {
    path: PathBuf,
    reader: ParquetRecordBatchReader,
    arrangement: Vec<usize>,
}

impl Iterator for ParquetBatches {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let read = || self.reader.next().map(|batch| batch?.project(&self.arrangement)).transpose();
        guarded(&self.path, read).transpose()
    }
}

/// Writes one row into `record`, unless its main column is empty. All but the first `typed`
/// columns are objects.
fn encode_row(
    batch: &RecordBatch,
    row: usize,
    typed: usize,
    record: &mut Vec<u8>,
) -> Result<bool, String> {
    record.clear();
    for (position, array) in batch.columns().iter().enumerate() {
        let name = batch.schema_ref().field(position).name();
        let cell = if position < typed { cell_at(array, row) } else { object_at(array, row) };
        let cell = cell.map_err(|cause| format!("column {name:?} {cause}"))?;
        if position == 0 && cell.is_empty() {
            return Ok(false);
        }
        cells::write(&cell, record);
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

fn object_at(array: &ArrayRef, row: usize) -> Result<Cell<'_>, &'static str> {
    Ok(match array.data_type() {
        _ if array.is_null(row) => Cell::Null,
        DataType::Binary => Cell::Bytes(array.as_binary::<i32>().value(row)),
        DataType::FixedSizeBinary(_) => Cell::Bytes(array.as_fixed_size_binary().value(row)),
        DataType::List(_) | DataType::Struct(_) => {
            let mut json = String::new();
            nested::write_value(array, row, &mut json)?;
            Cell::Untyped(json.into())
        }
        _ => cell_at(array, row)?,
    })
}

pub(super) fn cell_at(array: &ArrayRef, row: usize) -> Result<Cell<'_>, &'static str> {
    let text = |bytes| simdutf8::basic::from_utf8(bytes).map_err(|_| "is not valid UTF-8");
    Ok(match array.data_type() {
        DataType::Null => Cell::Null,
        _ if array.is_null(row) => Cell::Null,
        DataType::Boolean => Cell::Bool(array.as_boolean().value(row)),
        DataType::Utf8 => Cell::Text(array.as_string::<i32>().value(row).into()),
        DataType::Binary => Cell::Text(text(array.as_binary::<i32>().value(row))?.into()),
        DataType::FixedSizeBinary(_) => {
            Cell::Text(text(array.as_fixed_size_binary().value(row))?.into())
        }
        DataType::Float16 => Cell::Float(array.as_primitive::<Float16Type>().value(row).into()),
        DataType::Float32 => Cell::Float(array.as_primitive::<Float32Type>().value(row).into()),
        DataType::Float64 => Cell::Float(array.as_primitive::<Float64Type>().value(row)),
        &DataType::Decimal128(_, scale) => {
            let unscaled = array.as_primitive::<Decimal128Type>().value(row);
            Cell::Float(unscaled as f64 / 10f64.powi(scale.into()))
        }
        DataType::List(_) => Cell::Ints(integers(&array.as_list::<i32>().value(row))?),
        other if other.is_integer() => Cell::Int(integers(&array.slice(row, 1))?[0]),
        _ => return Err("holds a type that a batch cannot, such as a date or a map"),
    })
}

fn integers(array: &ArrayRef) -> Result<Vec<i64>, &'static str> {
    fn widen<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &ArrayRef) -> Vec<i64> {
        array.as_primitive::<T>().values().iter().map(|&value| value.into()).collect()
    }
    Ok(match array.data_type() {
        _ if array.null_count() > 0 => return Err("has a null inside its list"),
        DataType::Int8 => widen::<Int8Type>(array),
        DataType::Int16 => widen::<Int16Type>(array),
        DataType::Int32 => widen::<Int32Type>(array),
        DataType::Int64 => widen::<Int64Type>(array),
        DataType::UInt8 => widen::<UInt8Type>(array),
        DataType::UInt16 => widen::<UInt16Type>(array),
        DataType::UInt32 => widen::<UInt32Type>(array),
        _ => {
            let values = array.as_primitive::<UInt64Type>().values().iter();
            let signed: Result<_, _> = values.map(|&value| i64::try_from(value)).collect();
            signed.map_err(|_| "holds a number beyond int64")?
        }
    })
}
