//! Reads a binary parquet column one value at a time, however large its pages are.
//!
//! Writers check a page's size only every thousand values or so, which for tensors or pictures
//! makes pages of gigabytes. The parquet crate holds such a page two or three times over. Here it
//! is decompressed as it is read, and a dictionary waits on disk.

mod header;
mod hybrid;
mod snappy;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use flate2::CrcReader;
use flate2::bufread::MultiGzDecoder;
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};

use super::read_at;
use crate::cache::Entry;
use crate::error::{Error, Result};
use header::{PageHeader, PageKind};
use hybrid::Hybrid;
use snappy::Snappy;

const READ_BYTES: usize = 1 << 16;

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn read_varint(input: &mut impl Read) -> io::Result<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let [byte] = read_array(input)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(invalid("a number is too long"))
}

/// Appends `len` bytes. Memory grows with what is there, not with what a damaged file claims.
fn append(input: &mut impl Read, len: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
    let found = input.take(len).read_to_end(bytes)? as u64;
    if found == len { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn read_sized(input: &mut impl Read, bytes: &mut Vec<u8>) -> io::Result<()> {
    bytes.clear();
    let len = u32::from_le_bytes(read_array(input)?);
    append(input, len.into(), bytes)
}

struct Chunk {
    /// Its pages that are still unread.
    bytes: Range<u64>,
    compression: Compression,
}

impl Chunk {
    fn new(chunk: &ColumnChunkMetaData) -> Option<Self> {
        use {Compression::*, Encoding::*};
        let is_known = |kind| matches!(kind, PLAIN | PLAIN_DICTIONARY | RLE_DICTIONARY | RLE);
        let compression = chunk.compression();
        let first = chunk.dictionary_page_offset().filter(|&offset| offset > 0);
        let start = u64::try_from(first.unwrap_or(chunk.data_page_offset())).ok()?;
        let bytes = start..start + u64::try_from(chunk.compressed_size()).ok()?;
        let streams = matches!(compression, UNCOMPRESSED | SNAPPY | GZIP(_) | ZSTD(_));
        (streams && chunk.encodings().all(is_known)).then_some(Self { bytes, compression })
    }

    fn decompress(&self, input: impl BufRead + 'static) -> io::Result<Box<dyn Read>> {
        Ok(match self.compression {
            Compression::SNAPPY => Box::new(Snappy::new(input)),
            Compression::GZIP(_) => Box::new(MultiGzDecoder::new(input)),
            Compression::ZSTD(_) => Box::new(zstd::Decoder::with_buffer(input)?),
            _ => Box::new(input),
        })
    }
}

struct Page {
    rows_left: u64,
    /// 0 for each null and 1 for each value, if the column may have nulls.
    presence: Option<Hybrid>,
    values: Values,
}

enum Values {
    Plain(Box<dyn Read>),
    Indices(Hybrid),
}

struct Dictionary {
    file: File,
    ends: Vec<u64>,
}

pub(crate) struct BlobColumn {
    path: PathBuf,
    entry: Entry,
    is_optional: bool,
    /// Last first.
    chunks: Vec<Chunk>,
    dictionary: Option<Dictionary>,
    page: Option<Page>,
}

impl BlobColumn {
    /// The top-level column number `root`, or `None` if it is stored in a way that only the parquet
    /// crate reads.
    pub fn open(
        path: &Path,
        metadata: &ParquetMetaData,
        root: usize,
        entry: &Entry,
    ) -> Option<Self> {
        let schema = metadata.file_metadata().schema_descr();
        let leaf = (0..schema.num_columns()).find(|&at| schema.get_column_root_idx(at) == root)?;
        let groups = metadata.row_groups().iter().rev().filter(|group| group.num_rows() > 0);
        Some(Self {
            path: path.into(),
            entry: entry.clone(),
            is_optional: schema.column(leaf).max_def_level() > 0,
            chunks: groups.map(|group| Chunk::new(group.column(leaf))).collect::<Option<_>>()?,
            dictionary: None,
            page: None,
        })
    }

    /// The next row's value, kept in `buffer`; `None` for a null.
    pub fn next<'a>(&mut self, buffer: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        while self.page.as_ref().is_none_or(|page| page.rows_left == 0) {
            self.page = None;
            let (header, levels, mut body) = self.next_page().map_err(|e| self.damaged(e))?;
            match header.kind {
                PageKind::Dictionary => {
                    self.dictionary = Some(self.spill(&mut body, header.values)?)
                }
                PageKind::Other => {}
                _ => {
                    self.page =
                        Some(self.begin(&header, levels, body).map_err(|e| self.damaged(e))?)
                }
            }
        }
        let is_present = self.read_value(buffer).map_err(|error| self.damaged(error))?;
        Ok(is_present.then_some(buffer))
    }

    fn damaged(&self, cause: io::Error) -> Error {
        super::parquet::damaged(&self.path, cause)
    }

    /// A page's header, the levels that stand uncompressed before its body, and that body.
    fn next_page(&mut self) -> io::Result<(PageHeader, Vec<u8>, Box<dyn Read>)> {
        while self.chunks.pop_if(|chunk| chunk.bytes.is_empty()).is_some() {
            self.dictionary = None;
        }
        let chunk = self.chunks.last_mut().ok_or_else(|| invalid("a column ends early"))?;
        let mut file = BufReader::with_capacity(READ_BYTES, File::open(&self.path)?);
        file.seek(SeekFrom::Start(chunk.bytes.start))?;
        let header = PageHeader::read(&mut file)?;
        let start = file.stream_position()?;
        chunk.bytes.start = start + header.stored_bytes;
        if let Some(expected) = header.checksum {
            let mut page = CrcReader::new(file.by_ref().take(header.stored_bytes));
            io::copy(&mut page, &mut io::sink())?;
            if page.crc().sum() != expected {
                return Err(invalid("a page does not match its checksum"));
            }
            file.seek(SeekFrom::Start(start))?;
        }
        let (mut page, mut levels) = (file.take(header.stored_bytes), Vec::new());
        if let PageKind::DataV2 { level_bytes } = header.kind {
            append(&mut page, level_bytes, &mut levels)?;
        }
        let is_compressed = header.is_compressed && page.limit() > 0;
        let body = if is_compressed { chunk.decompress(page)? } else { Box::new(page) };
        Ok((header, levels, body))
    }

    fn spill(&self, body: &mut impl Read, values: u64) -> Result<Dictionary> {
        // A draft that is never published has no name once it is dropped, but stays readable.
        let mut draft = self.entry.draft("dictionary")?;
        let (mut value, mut ends) = (Vec::new(), vec![0]);
        for _ in 0..values {
            read_sized(body, &mut value).map_err(|error| self.damaged(error))?;
            draft.write(&value)?;
            ends.push(draft.len());
        }
        Ok(Dictionary { file: draft.reopen()?, ends })
    }

    fn begin(
        &self,
        header: &PageHeader,
        mut levels: Vec<u8>,
        mut body: Box<dyn Read>,
    ) -> io::Result<Page> {
        if self.is_optional && header.kind == PageKind::Data {
            read_sized(&mut body, &mut levels)?;
        }
        let values = if header.has_indices {
            let mut indices = Vec::new();
            body.read_to_end(&mut indices)?;
            let width = if indices.is_empty() { 0 } else { indices.remove(0) };
            Values::Indices(Hybrid::new(indices, width)?)
        } else {
            Values::Plain(body)
        };
        let presence = self.is_optional.then(|| Hybrid::new(levels, 1)).transpose()?;
        Ok(Page { rows_left: header.values, presence, values })
    }

    fn read_value(&mut self, buffer: &mut Vec<u8>) -> io::Result<bool> {
        let page = self.page.as_mut().expect("a page with rows left");
        page.rows_left -= 1;
        if page.presence.as_mut().map(Hybrid::next).transpose()? == Some(0) {
            return Ok(false);
        }
        match &mut page.values {
            Values::Plain(body) => read_sized(body, buffer)?,
            Values::Indices(indices) => {
                let index = indices.next()? as usize;
                let known = self.dictionary.as_ref().filter(|found| index + 1 < found.ends.len());
                let Dictionary { file, ends } =
                    known.ok_or_else(|| invalid("an index has no value"))?;
                read_at(file, ends[index], (ends[index + 1] - ends[index]) as usize, buffer)?;
            }
        }
        Ok(true)
    }
}
