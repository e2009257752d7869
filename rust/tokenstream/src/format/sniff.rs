//! Works out a text file's dialect, its header, and where its rows begin.

use std::fs::File;
use std::path::Path;

use memchr::{memchr, memchr_iter, memrchr};

use super::delimited::{Dialect, Field, Quotes};
use super::{Flaw, Format, Parser, ReadOptions, Syntax, line_at, read_at};
use crate::columns::{find_name, same_name};
use crate::error::{Error, IoContext, Result};

const SAMPLE_BYTES: usize = 1 << 20;
const MAX_TITLE_LINES: usize = 50;
const BOM: &[u8] = b"\xef\xbb\xbf";

pub(crate) struct Opening {
    pub parser: Parser,
    /// The position of the main column.
    pub column: usize,
    /// The offset of the first row.
    pub start: u64,
}

pub(crate) fn open(
    path: &Path,
    file: &File,
    format: Format,
    options: &ReadOptions,
) -> Result<Opening> {
    let mut sample = Vec::new();
    read_at(file, 0, SAMPLE_BYTES, &mut sample).reading(path)?;
    let skip = sample.chunks(BOM.len()).take_while(|&bytes| bytes == BOM).count() * BOM.len();
    let head = &sample[skip..];
    // Old Macs end lines with a carriage return, though their cells may hold line feeds.
    let count = |byte| memchr_iter(byte, head).count();
    let is_old_mac = count(b'\r') > count(b'\n') && memchr::memmem::find(head, b"\r\n").is_none();
    let newline = if is_old_mac && !head.ends_with(b"\n") { b'\r' } else { b'\n' };

    let headerless = |syntax| {
        let parser = Parser::new(syntax, vec![options.column.clone()]);
        Ok(Opening { parser, column: 0, start: skip as u64 })
    };
    let usual = match format {
        Format::Jsonl => return headerless(Syntax::JsonLines { newline }),
        Format::Csv if !head.trim_ascii().is_empty() => b',',
        Format::Tsv if !head.trim_ascii().is_empty() => b'\t',
        _ => return headerless(Syntax::Lines { newline }),
    };
    let delimiters =
        options.delimiter.map_or(vec![usual, b',', b';', b'\t', b'|'], |given| vec![given]);
    let quoting = options.quoting.unwrap_or(true);
    let escape = options.escape.and_then(|escape| u8::try_from(escape).ok());
    let dialect = |delimiter| Dialect { delimiter, newline, quoting, escape, spaced: false };
    let dialects: Vec<_> = delimiters.into_iter().map(dialect).collect();

    let header = find_header(head, &dialects, &options.column);
    let column =
        find_name(header.names.iter().map(String::as_str), &options.column).map_err(|cause| {
            let hint = "set column, or format=\"text\" for a file without a header";
            Error::data(
                path,
                line_at(file, (skip + header.start) as u64, newline),
                format!("{cause}; {hint}"),
            )
        })?;
    let (mut dialect, start) = (header.dialect, (skip + header.next) as u64);
    let first_row = head[header.next..].trim_ascii_start();
    dialect.spaced = is_spaced(&head[header.start..], dialect) && is_spaced(first_row, dialect);
    if dialect.delimiter == b'\t' && options.quoting.is_none() && !header.quoted {
        dialect.quoting = uses_quoting(path, file, start, dialect, header.names.len())?;
    }
    Ok(Opening { parser: Parser::new(Syntax::Delimited(dialect), header.names), column, start })
}

/// A record near the top of the file, read as if it were the header.
struct Candidate {
    dialect: Dialect,
    names: Vec<String>,
    quoted: bool,
    start: usize,
    next: usize,
}

impl Candidate {
    fn read(head: &[u8], start: usize, dialect: Dialect) -> Self {
        let (record, mut fields) = (&head[start..], Vec::new());
        let frame = Dialect { spaced: true, ..dialect }.split(record, true, &mut fields);
        let name = |field: &Field| {
            let name = String::from_utf8_lossy(&record[field.start..field.end]);
            name.trim().replace("\"\"", "\"")
        };
        let names = if frame.is_ok() { fields.iter().map(name).collect() } else { Vec::new() };
        let quoted = fields.iter().any(|field| field.quotes != Quotes::None);
        Self { dialect, names, quoted, start, next: start + frame.map_or(0, |frame| frame.next) }
    }

    fn width(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }
}

/// The first line that names `column` and is not a title or a row; failing that, the widest.
fn find_header(head: &[u8], dialects: &[Dialect], column: &str) -> Candidate {
    let line_ends = memchr_iter(dialects[0].newline, head).map(|end| end + 1);
    let starts: Vec<_> = [0].into_iter().chain(line_ends).take(MAX_TITLE_LINES).collect();
    let candidates = || {
        let readings =
            |&start| dialects.iter().map(move |&dialect| Candidate::read(head, start, dialect));
        starts.iter().flat_map(readings)
    };
    let names_column = |line: &Candidate| line.names.iter().any(|name| same_name(name, column));
    // A title may be the column's name alone, above the real header.
    let is_title = |line: &Candidate| {
        line.width() == 1 && candidates().any(|other| other.width() > 1 && names_column(&other))
    };
    // A row may hold the column's name as a value, under a header that lacks it.
    let is_row = |line: &Candidate| {
        let mut above = starts.iter().filter(|&&start| start < line.start).peekable();
        let is_table = |&start: &usize| {
            Candidate::read(head, start, line.dialect).width() >= line.width().max(2)
                && !is_spaced(&head[start..], line.dialect)
        };
        above.peek().is_some() && above.all(is_table)
    };
    candidates().find(|line| names_column(line) && !is_title(line) && !is_row(line)).unwrap_or_else(
        || {
            let first_lines = candidates().filter(|line| line.width() > 0).take(dialects.len());
            let widest = first_lines.min_by_key(|line| std::cmp::Reverse(line.width()));
            widest.unwrap_or_else(|| Candidate::read(head, 0, dialects[0]))
        },
    )
}

/// Whether a space follows the first record's delimiters, except perhaps before quotes.
fn is_spaced(text: &[u8], dialect: Dialect) -> bool {
    let mut fields = Vec::new();
    let follows_space = |field: &Field| {
        let opening = field.start - usize::from(field.quotes != Quotes::None);
        text[opening - 1] == b' '
    };
    Dialect { spaced: true, ..dialect }.split(text, true, &mut fields).is_ok()
        && fields[1..].iter().any(follows_space)
        && fields[1..].iter().all(|field| field.quotes != Quotes::None || follows_space(field))
}

/// Whether a TSV file follows CSV's quoting rules, or its quotes are just characters.
fn uses_quoting(
    path: &Path,
    file: &File,
    mut start: u64,
    dialect: Dialect,
    width: usize,
) -> Result<bool> {
    let mut sample = Vec::new();
    // Move to the first line with a quote.
    loop {
        read_at(file, start, SAMPLE_BYTES, &mut sample).reading(path)?;
        let quote = memchr(b'"', &sample);
        if quote.is_none() && sample.len() < SAMPLE_BYTES {
            return Ok(false);
        }
        match (memrchr(dialect.newline, &sample[..quote.unwrap_or(sample.len())]), quote) {
            (Some(line_end), _) => start += line_end as u64 + 1,
            (None, None) => start += sample.len() as u64,
            (None, Some(_)) => break,
        }
    }

    let (mut needed, mut misplaced, mut unclosed) = (false, false, false);
    let (mut rest, mut fields) = (&sample[..], Vec::new());
    while !rest.is_empty() {
        let mut next = memchr(dialect.newline, rest).map_or(rest.len(), |end| end + 1);
        match dialect.split(rest, sample.len() < SAMPLE_BYTES, &mut fields) {
            Ok(frame) if fields.len() == width => {
                next = frame.next;
                for field in &fields {
                    let holds = |bytes: &[u8]| {
                        rest[field.start..field.end].iter().any(|b| bytes.contains(b))
                    };
                    match field.quotes {
                        Quotes::Escaping => return Ok(true),
                        Quotes::Enclosing => {
                            needed |= field.start == field.end || holds(b"\t\r\n,")
                        }
                        Quotes::None => misplaced |= holds(b"\""),
                    }
                }
            }
            Ok(_) => misplaced |= fields.iter().any(|field| field.quotes != Quotes::None),
            Err(Flaw::TextAfterQuote) => misplaced = true,
            Err(Flaw::UnclosedQuote | Flaw::Incomplete) => unclosed = true,
        }
        rest = &rest[next..];
    }
    if misplaced || needed || unclosed {
        return Ok(needed && !misplaced);
    }
    let cause = "a field is in quotes that may or may not be part of it; set quoting=True to \
                 remove them, or quoting=False to keep them";
    Err(Error::data(path, line_at(file, start, dialect.newline), cause))
}
