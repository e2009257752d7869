//! Reads parquet as Arrow batches.

mod copy;
mod pages;

use std::fs::File;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, FieldRef, Fields};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::file::metadata::ColumnChunkMetaData;

use crate::error::{Error, IoContext, Place, Result, contain};
use pages::Pages;

const EXPORT_BATCH_BYTES: u64 = 8 << 20;
const COPY_BATCH_BYTES: u64 = 1 << 19;
const BATCH_ROWS: u64 = 16_384;

/// Damaged files can make the parquet crate panic as well as fail.
fn guarded<T, E: ToString>(path: &Path, read: impl FnOnce() -> Result<T, E>) -> Result<T> {
    contain(read).and_then(|outcome| outcome.map_err(|error| error.to_string())).map_err(|cause| {
        let cause = format!("the file is cut short, damaged or not parquet ({cause})");
        Error::data(path, Place::File, cause)
    })
}

#[derive(Clone, Copy)]
enum Purpose {
    /// Large batches of plain types.
    Export,
    /// Batches that stay in the processor's cache, whose strings and binaries point into their
    /// pages. The first column may use `threads`.
    Copy { threads: usize },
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

    /// Batches whose columns are those at `positions`, in that order.
    pub fn read(self, positions: &[usize]) -> Result<ParquetBatches> {
        self.batches(positions, Purpose::Export)
    }

    fn batches(self, positions: &[usize], purpose: Purpose) -> Result<ParquetBatches> {
        let schema = self.metadata.parquet_schema();
        let mask = ProjectionMask::roots(schema, positions.iter().copied());
        let (batch_bytes, types, threaded) = match purpose {
            Purpose::Export => (EXPORT_BATCH_BYTES, None, None),
            Purpose::Copy { threads } => {
                let views: Fields = self.metadata.schema().fields().iter().map(as_view).collect();
                (COPY_BATCH_BYTES, Some(views), Some((positions[0], threads)))
            }
        };
        let rows = (batch_bytes / self.row_bytes(&mask).max(1)).clamp(1, BATCH_ROWS) as usize;
        let metadata = self.metadata.metadata().clone();
        let pages = Pages { path: self.path.clone(), file: self.file.into(), metadata, threaded };
        let reader = guarded(&self.path, || {
            let levels = parquet_to_arrow_field_levels(schema, mask, types.as_ref())?;
            ParquetRecordBatchReader::try_new_with_row_groups(&levels, &pages, rows, None)
        })?;

        let mut sorted = positions.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let arrangement =
            positions.iter().map(|p| sorted.partition_point(|other| other < p)).collect();
        Ok(ParquetBatches { reader, arrangement, path: self.path })
    }

    /// The mean size of a row, in the row group where that is largest.
    fn row_bytes(&self, mask: &ProjectionMask) -> u64 {
        let size = |chunk: &ColumnChunkMetaData| {
            chunk.unencoded_byte_array_data_bytes().unwrap_or(0).max(chunk.uncompressed_size())
        };
        let means = self.metadata.metadata().row_groups().iter().map(|group| {
            let chunks =
                group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf));
            chunks.map(|(_, chunk)| size(chunk) as u64).sum::<u64>()
                / group.num_rows().max(1) as u64
        });
        means.max().unwrap_or(0)
    }
}

fn as_view(field: &FieldRef) -> Field {
    let field = Field::clone(field);
    match field.data_type() {
        DataType::Utf8 => field.with_data_type(DataType::Utf8View),
        DataType::Binary => field.with_data_type(DataType::BinaryView),
        _ => field,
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
