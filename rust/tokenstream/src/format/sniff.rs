//! Works out a text file's dialect, its header, and where its rows begin.

use std::fs::File;
use std::path::Path;

use memchr::memchr_iter;

use super::delimited::{Dialect, Field, Quotes};
use super::keys::Keys;
use super::quoting::{self, Quoting};
use super::{Format, Parser, ReadOptions, SAMPLE_BYTES, Syntax, encoding, line_at, read_sample};
use crate::columns::{find_name, parse_float, same_name};
use crate::error::{Cause, Error, IoContext, Place, Result};

const MAX_TITLE_LINES: usize = 50;
const MAX_COLUMNS: usize = 100_000;
/// How many lines of a `.txt` file tell whether it is a table.
const TELLING_LINES: usize = 50;

pub(crate) struct Opening {
    pub parser: Parser,
    /// The position of the main column.
    pub column: usize,
    /// The offset of the first row.
    pub start: u64,
    /// If quoting was inferred: how many rows a record's quotes must enclose to be doubted.
    pub rows_in_doubt: Option<usize>,
}

/// Refuses what a download leaves in the place of a file that it did not get.
pub(crate) fn refuse_failed_download(
    path: &Path,
    head: &[u8],
    options: &ReadOptions,
) -> Result<()> {
    let start = head[encoding::marks(head)..].trim_ascii_start().to_ascii_lowercase();
    let is_page =
        ["<!doctype html", "<html>", "<html "].iter().any(|tag| start.starts_with(tag.as_bytes()));
    let cause = if head.starts_with(b"version https://git-lfs") {
        "the file is a Git LFS pointer; run git lfs pull".into()
    } else if is_page && options.format != Some(Format::Text) {
        let cause = "the file is a web page; download the raw file, \
                     or set format=\"text\" to take each line as a prompt";
        Cause::mended_by("format", cause)
    } else {
        return Ok(());
    };
    Err(Error::data(path, Place::File, cause))
}

pub(crate) fn open(
    path: &Path,
    file: &File,
    format: Format,
    options: &ReadOptions,
) -> Result<Opening> {
    let mut sample = Vec::new();
    read_sample(file, 0, SAMPLE_BYTES, &mut sample).reading(path)?;
    let skip = encoding::marks(&sample);
    let head = &sample[skip..];
    // Old Macs end lines with a carriage return, though their cells may hold line feeds.
    let count = |byte| memchr_iter(byte, head).count();
    let is_old_mac = count(b'\r') > count(b'\n') && memchr::memmem::find(head, b"\r\n").is_none();
    let newline = if is_old_mac && !head.ends_with(b"\n") { b'\r' } else { b'\n' };

    let headerless = |syntax| {
        let parser = Parser::new(syntax, Keys::new(vec![options.column.clone()]));
        Ok(Opening { parser, column: 0, start: skip as u64, rows_in_doubt: None })
    };
    let usual = match format {
        Format::Jsonl => return headerless(Syntax::JsonLines { newline }),
        _ if head.trim_ascii().is_empty() => return headerless(Syntax::Lines { newline }),
        Format::Csv => b',',
        Format::Tsv => b'\t',
        _ if options.format.is_none() => b'\t',
        _ => return headerless(Syntax::Lines { newline }),
    };
    let likely = vec![declared_delimiter(head).unwrap_or(usual), usual, b',', b';', b'\t', b'|'];
    let delimiters = options.delimiter.map_or(likely, |given| vec![given]);
    let quoting = options.quoting.unwrap_or(true);
    let escape = options.escape.and_then(|escape| u8::try_from(escape).ok());
    let dialect = |delimiter| Dialect { delimiter, newline, quoting, escape, spaced: false };
    let dialects: Vec<_> = delimiters.into_iter().map(dialect).collect();

    let header = find_header(head, &dialects, &options.column);
    let refuse = |cause: Cause| {
        Error::data(path, line_at(file, (skip + header.start) as u64, newline), cause)
    };
    if format == Format::Text {
        let first =
            serde_json::Deserializer::from_slice(head).into_iter::<serde_json::Value>().next();
        if first.is_some_and(|row| row.is_ok_and(|row| row.get(&options.column).is_some())) {
            let cause = "this looks like JSON Lines; set format=\"jsonl\" to read its fields, \
                         or format=\"text\" to take each line as a prompt";
            return Err(Error::data(path, Place::Line(1), Cause::mended_by("format", cause)));
        }
        if !header.heads_table(head, &options.column) {
            return headerless(Syntax::Lines { newline });
        }
        let table = if header.dialect.delimiter == b'\t' { "tsv" } else { "csv" };
        let cause = format!(
            "this looks like the header of a table; set format=\"{table}\" to read its columns, \
             or format=\"text\" to take each line as a prompt"
        );
        return Err(refuse(Cause::mended_by("format", cause)));
    }
    if header.names.len() > MAX_COLUMNS || skip + header.next == SAMPLE_BYTES {
        let limits = format!("{MAX_COLUMNS} columns, and must end within the file's first MiB");
        return Err(refuse(format!("a header may have at most {limits}").into()));
    }
    let column =
        find_name(header.names.iter().map(String::as_str), &options.column).map_err(|cause| {
            let hint = "set column, or format=\"text\" for a file without a header";
            refuse(Cause::mended_by("column", format!("{cause}; {hint}")))
        })?;

    let (mut dialect, start) = (header.dialect, (skip + header.next) as u64);
    let first_row = head[header.next..].trim_ascii_start();
    dialect.spaced = is_spaced(&head[header.start..], dialect) && is_spaced(first_row, dialect);
    let mut rows_in_doubt = None;
    if dialect.delimiter == b'\t' && options.quoting.is_none() {
        let inferred = match header.quoted {
            true => Quoting::Shown,
            false => quoting::infer(path, file, start, dialect, header.names.len())?,
        };
        (dialect.quoting, rows_in_doubt) = (inferred != Quoting::Plain, inferred.rows_in_doubt());
    }
    let parser = Parser::new(Syntax::Delimited(dialect), Keys::new(header.names));
    Ok(Opening { parser, column, start, rows_in_doubt })
}

/// The delimiter that a line such as Excel's `sep=;` names.
fn declared_delimiter(line: &[u8]) -> Option<u8> {
    match *line.strip_prefix(b"\"").unwrap_or(line) {
        [s, e, p, b'=', delimiter, b'"' | b'\r' | b'\n', ..]
            if [s, e, p].eq_ignore_ascii_case(b"sep") && !b"\"\r\n".contains(&delimiter) =>
        {
            Some(delimiter)
        }
        _ => None,
    }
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

    /// Whether this is a header with rows below it. Prompts may hold tabs and commas too, so it
    /// must also name `column`, or stand as words above a column of numbers.
    fn heads_table(&self, head: &[u8], column: &str) -> bool {
        let is_prose =
            self.dialect.delimiter == b',' && is_spaced(&head[self.start..], self.dialect);
        if self.width() < 2 || is_prose {
            return false;
        }
        let lines = head[self.next..].split(|&byte| byte == self.dialect.newline);
        let lines = lines.filter(|line| !line.trim_ascii().is_empty()).take(TELLING_LINES);
        let (rows, others): (Vec<_>, Vec<_>) = lines
            .map(|line| Self::read(line, 0, self.dialect).names)
            .partition(|row| row.len() == self.names.len());
        let is_number = |text: &String| parse_float(text).is_some();
        let holds_numbers = |at: usize| rows.iter().all(|row| is_number(&row[at]));
        let heads_numbers = rows.len() > 1
            && !self.names.iter().any(is_number)
            && (0..self.names.len()).any(holds_numbers);
        rows.len() > others.len()
            && (heads_numbers || self.names.iter().any(|name| same_name(name, column)))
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
            let has_names = |line: &Candidate| {
                line.width() > 0 && declared_delimiter(&head[line.start..]).is_none()
            };
            let first_lines = candidates().filter(has_names).take(dialects.len());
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
