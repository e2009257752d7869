//! Hands the parquet crate its pages, decompressing those of one column on several threads.
//!
//! Decompression is most of the work of reading text. Pages are shared out, not row groups: rows
//! are wanted in order, so a thread on a later row group would have to hold all of it.

use std::fs::File;
use std::iter::Peekable;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parquet::arrow::arrow_reader::RowGroups;
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use parquet::file::serialized_reader::SerializedPageReader;

use crate::pipeline::Pipeline;

/// A smaller column chunk has too few pages to share out.
const LEAST_CHUNK_BYTES: i64 = 2 << 20;
/// Writers put a thousand rows or more in a page, so longer rows make pages too large to queue.
const MOST_ROW_BYTES: i64 = 8 << 10;
/// More would only wait for the one thread that takes the pages.
const MOST_THREADS: usize = 4;

#[derive(Clone)]
pub(super) struct Pages {
    pub path: PathBuf,
    pub file: Arc<File>,
    pub metadata: Arc<ParquetMetaData>,
    /// A top-level column, and the threads that it may use.
    pub threaded: Option<(usize, usize)>,
}

impl Pages {
    fn chunk(&self, group: &RowGroupMetaData, leaf: usize) -> Result<Box<dyn PageReader>> {
        let root = group.schema_descr().get_column_root_idx(leaf);
        let bytes = group.column(leaf).uncompressed_size();
        let is_worthwhile =
            bytes >= LEAST_CHUNK_BYTES && bytes / MOST_ROW_BYTES <= group.num_rows();
        Ok(match self.threaded {
            Some((column, threads @ 2..)) if column == root && is_worthwhile => {
                Box::new(PagesAhead::start(&self.path, group, leaf, threads.min(MOST_THREADS))?)
            }
            _ => Box::new(page_reader(self.file.clone(), group, leaf)?),
        })
    }
}

impl RowGroups for Pages {
    fn num_rows(&self) -> usize {
        self.row_groups().map(|group| group.num_rows() as usize).sum()
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>> {
        let pages = self.clone();
        let chunk = move |group| pages.chunk(pages.metadata.row_group(group), leaf);
        Ok(Box::new(Chunks((0..self.metadata.num_row_groups()).map(chunk))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(self.metadata.row_groups().iter())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.metadata
    }
}

fn page_reader(
    file: Arc<File>,
    group: &RowGroupMetaData,
    leaf: usize,
) -> Result<SerializedPageReader<File>> {
    SerializedPageReader::new(file, group.column(leaf), group.num_rows() as usize, None)
}

struct Chunks<I>(I);

impl<I: Iterator> Iterator for Chunks<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}

impl<I: Iterator<Item = Result<Box<dyn PageReader>>> + Send> PageIterator for Chunks<I> {}

/// The pages of one column chunk. Each thread passes over those of the others.
struct PagesAhead(Peekable<Pipeline<Result<Page>>>);

impl PagesAhead {
    fn start(path: &Path, group: &RowGroupMetaData, leaf: usize, threads: usize) -> Result<Self> {
        // The crate seeks, so threads cannot share an open file.
        let open = |_| page_reader(Arc::new(File::open(path)?), group, leaf);
        let mut readers = (0..threads).map(open).collect::<Result<Vec<_>>>()?;
        let pipeline = Pipeline::start(threads, 1, || {
            let (mut reader, mut next) = (readers.pop().expect("one per thread"), 0);
            move |number| {
                let others = std::mem::replace(&mut next, number + 1)..number;
                read_after(&mut reader, others.count()).transpose().map(Ok)
            }
        });
        Ok(Self(pipeline.map_err(external)?.peekable()))
    }
}

fn read_after(reader: &mut impl PageReader, skipped: usize) -> Result<Option<Page>> {
    for _ in 0..skipped {
        if reader.peek_next_page()?.is_none() {
            return Ok(None);
        }
        reader.skip_next_page()?;
    }
    reader.get_next_page()
}

fn external(error: crate::Error) -> ParquetError {
    ParquetError::External(error.into())
}

impl Iterator for PagesAhead {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|page| page.map_err(external)?)
    }
}

impl PageReader for PagesAhead {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        self.next().transpose()
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        let Some(Ok(Ok(page))) = self.0.peek() else {
            // The end, or an error to take out of the queue.
            return self.get_next_page().map(|_| None);
        };
        let is_dict = page.is_dictionary_page();
        let num_levels = (!is_dict).then_some(page.num_values() as usize);
        Ok(Some(PageMetadata { num_rows: None, num_levels, is_dict }))
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.get_next_page().map(drop)
    }
}
