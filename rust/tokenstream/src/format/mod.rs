//! File formats: recognising them, and turning the bytes of a row into cells.

pub(crate) mod cells;
pub(crate) mod delimited;
pub(crate) mod encoding;
pub(crate) mod examine;
pub(crate) mod json_array;
pub(crate) mod jsonl;
pub(crate) mod keys;
pub(crate) mod nested;
pub(crate) mod parquet;
mod quoting;
pub(crate) mod recode;
pub(crate) mod sniff;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memchr::{memchr, memchr_iter};
use serde::{Deserialize, Serialize};

use crate::cache::digest;
use crate::columns::{Cell, Column, DAMAGE, find_name};
use crate::error::{Cause, Error, Place, Result};
use delimited::{Dialect, Field};
use keys::Keys;

/// How much of a file is read to detect its dialect.
const SAMPLE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Csv,
    Tsv,
    Text,
    Jsonl,
    Parquet,
}

impl Format {
    /// The format that a file's name declares, under any compression suffix.
    pub fn from_name(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let suffix = match name.rsplit_once('.')? {
            (plain, packing) if recode::SUFFIXES.contains(&packing) => plain.rsplit_once('.')?.1,
            (_, suffix) => suffix,
        };
        match suffix {
            "csv" => Some(Self::Csv),
            "tsv" | "tab" => Some(Self::Tsv),
            "txt" => Some(Self::Text),
            "jsonl" | "ndjson" => Some(Self::Jsonl),
            "parquet" | "pq" => Some(Self::Parquet),
            _ => None,
        }
    }

    pub(crate) fn of(path: &Path, head: &[u8], options: &ReadOptions) -> Result<Self> {
        let by_content = || match head {
            [b'P', b'A', b'R', b'1', ..] => Some(Self::Parquet),
            _ => path
                .file_name()?
                .to_string_lossy()
                .to_lowercase()
                .contains(".json")
                .then_some(Self::Jsonl),
        };
        options.format.or_else(|| Self::from_name(path)).or_else(by_content).ok_or_else(|| {
            let cause = "its name does not say what it holds; set format to \"csv\", \"tsv\", \
                         \"text\", \"jsonl\" or \"parquet\"";
            Error::data(path, Place::File, Cause::mended_by("format", cause))
        })
    }
}

/// Everything that decides how a file is read, and so names its index. `None` means detect.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadOptions {
    /// The column of texts or token ids. Rows where it is empty are left out.
    pub column: String,
    /// Further columns that batches will hold; a parquet file's copy has only these.
    pub columns: Vec<String>,
    /// Further columns of any type, which a file may lack. Batches hold them as [`crate::Object`]s.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub objects: Vec<String>,
    pub format: Option<Format>,
    pub delimiter: Option<u8>,
    pub quoting: Option<bool>,
    /// Makes plain text of a quote, delimiter or line end that follows it, and of itself.
    pub escape: Option<char>,
    pub decimal_comma: Option<bool>,
    pub encoding: Option<String>,
    pub max_row_bytes: u32,
    pub skip_bad_rows: bool,
}

impl ReadOptions {
    pub(crate) fn too_long(&self) -> String {
        format!("the row is longer than max_row_bytes={}", self.max_row_bytes)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Syntax {
    Delimited(Dialect),
    Lines {
        newline: u8,
    },
    JsonLines {
        newline: u8,
    },
    /// Our copy of a parquet file, holding the columns at these positions.
    Cells(Vec<usize>),
}

impl Syntax {
    pub fn newline(&self) -> u8 {
        match *self {
            Self::Delimited(Dialect { newline, .. })
            | Self::Lines { newline }
            | Self::JsonLines { newline } => newline,
            Self::Cells(_) => b'\n',
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub syntax: Syntax,
    pub columns: Vec<Column>,
}

impl Layout {
    pub fn find(&self, name: &str) -> Result<usize, String> {
        find_name(self.columns.iter().map(|column| column.name.as_str()), name)
    }

    /// The offset of the first row that is damaged in this column alone, and what is wrong.
    /// Whoever reads the column must refuse it.
    pub fn damage(&self, name: &str) -> Option<(u64, String)> {
        let (offset, what) = self.columns[self.find(name).ok()?].first_text.as_ref()?;
        (what == DAMAGE).then(|| (*offset, format!("column {name:?} has {what}")))
    }

    /// A digest of the names in a header line. The other formats name each value in its row.
    pub fn header_digest(&self) -> u64 {
        let names = self.columns.iter().map(|column| &column.name);
        match self.syntax {
            Syntax::Delimited(_) => digest(&names.collect::<Vec<_>>()),
            _ => 0,
        }
    }

    pub fn parser(&self) -> Parser {
        let names = self.columns.iter().map(|column| column.name.clone()).collect();
        Parser::new(self.syntax.clone(), Keys::joined(names))
    }
}

/// The extent of the record at the start of a buffer, without and with its line end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub len: usize,
    pub next: usize,
}

impl Frame {
    /// A record that ends at `end`, the position of its newline or the end of the file.
    fn ending(buffer: &[u8], end: usize) -> Self {
        let returns = buffer[..end].iter().rev().take_while(|&&byte| byte == b'\r').count();
        Self { len: end - returns, next: buffer.len().min(end + 1) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// The record goes on past the buffer.
    Incomplete,
    UnclosedQuote,
    TextAfterQuote,
}

/// A record's values. A JSON record that lacks a key has `None` for it.
pub(crate) type Cells<'a> = Vec<Option<Cell<'a>>>;

#[derive(Clone, Debug)]
pub(crate) struct Parser {
    pub syntax: Syntax,
    pub keys: Keys,
    fields: Vec<Field>,
}

impl Parser {
    pub fn new(syntax: Syntax, keys: Keys) -> Self {
        Self { syntax, keys, fields: Vec::new() }
    }

    /// Finds the end of a text record. `at_end` says that the file ends with the buffer.
    pub fn frame(&mut self, buffer: &[u8], at_end: bool) -> Result<Frame, Flaw> {
        if let Syntax::Delimited(dialect) = &self.syntax {
            return dialect.split(buffer, at_end, &mut self.fields);
        }
        let end = memchr(self.syntax.newline(), buffer).or(at_end.then_some(buffer.len()));
        end.map(|end| Frame::ending(buffer, end)).ok_or(Flaw::Incomplete)
    }

    /// After a flaw in `buffer`, the end of the first two quotes of the field that has it.
    pub fn flawed_field(&self, buffer: &[u8]) -> usize {
        let start = self.fields.last().map_or(0, |field| buffer.len().min(field.end + 1));
        memchr_iter(b'"', &buffer[start..]).nth(1).map_or(0, |quote| start + quote + 1)
    }

    /// The cells of the record last framed.
    pub fn cells<'a>(&mut self, record: &'a str) -> Result<Cells<'a>, String> {
        match self.syntax {
            Syntax::Delimited(dialect) => {
                Ok(self.fields.iter().map(|field| Some(dialect.cell(field, record))).collect())
            }
            Syntax::JsonLines { .. } => jsonl::cells(record, &mut self.keys),
            _ => Ok(vec![Some(Cell::Text(encoding::unmarked(record).into()))]),
        }
    }

    /// The cells of a record in which some fields are not text; those are [`Cell::DAMAGED`].
    pub fn salvage(&mut self, record: &[u8]) -> Option<Cells<'static>> {
        let text = String::from_utf8_lossy(record);
        self.frame(text.as_bytes(), true).ok()?;
        let cells = match self.syntax {
            Syntax::JsonLines { .. } => jsonl::lossy_cells(&text, &mut self.keys),
            _ => self.cells(&text),
        };
        let mark = |cell| match cell {
            Cell::Text(text) | Cell::Untyped(text) if text.contains('\u{fffd}') => Cell::DAMAGED,
            _ => Cell::into_owned(cell),
        };
        let cells: Cells = cells.ok()?.into_iter().map(|cell| cell.map(mark)).collect();
        cells.contains(&Some(Cell::DAMAGED)).then_some(cells)
    }

    /// The cells of a record that an index points to, or `None` if it is not one.
    pub fn decode<'a>(&mut self, record: &'a [u8]) -> Option<Cells<'a>> {
        match &self.syntax {
            Syntax::Cells(stored) => return cells::read(record, stored, self.keys.names.len()),
            Syntax::Delimited(dialect) => drop(dialect.split(record, true, &mut self.fields).ok()?),
            _ => {}
        }
        let whole = simdutf8::basic::from_utf8(record).ok().and_then(|text| self.cells(text).ok());
        whole.or_else(|| self.salvage(record))
    }
}

/// Fills `buffer` with `len` bytes from `offset`, or as many as the file has.
pub(crate) fn read_at(
    file: &File,
    offset: u64,
    len: usize,
    buffer: &mut Vec<u8>,
) -> io::Result<()> {
    buffer.resize(len, 0);
    let mut filled = 0;
    while filled < len {
        match file.read_at(&mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    buffer.truncate(filled);
    Ok(())
}

/// As [`read_at`], without first clearing more of `buffer` than a small file can fill.
fn read_sample(file: &File, offset: u64, most: usize, buffer: &mut Vec<u8>) -> io::Result<()> {
    let left = file.metadata()?.len().saturating_sub(offset);
    read_at(file, offset, left.min(most as u64) as usize, buffer)
}

/// The line that holds `offset`. Only messages need lines, so they are counted on demand.
pub(crate) fn line_at(file: &File, offset: u64, newline: u8) -> Place {
    const STEP: u64 = 1 << 18;
    let mut buffer = Vec::new();
    let mut line = 1;
    for start in (0..offset).step_by(STEP as usize) {
        if read_at(file, start, STEP.min(offset - start) as usize, &mut buffer).is_err() {
            return Place::File;
        }
        line += memchr_iter(newline, &buffer).count() as u64;
    }
    Place::Line(line)
}
