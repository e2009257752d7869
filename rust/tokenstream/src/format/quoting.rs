//! Whether a TSV file follows CSV's quoting rules, or its quotes are just characters.

use std::fs::File;
use std::path::Path;

use memchr::{memchr, memchr_iter, memmem, memrchr};

use super::delimited::{Dialect, Field, Quotes};
use super::{Flaw, SAMPLE_BYTES, line_at, read_sample};
use crate::error::{Cause, Error, IoContext, Result};

/// What a file's own content says of its quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quoting {
    Plain,
    Likely,
    /// Some field is written as only a quoting program would write it.
    Shown,
}

impl Quoting {
    /// How many lines of one record must look like rows before we doubt its quotes. Source code
    /// in a quoted field may have a few such lines by chance.
    pub fn rows_in_doubt(self) -> Option<usize> {
        match self {
            Self::Plain => None,
            Self::Likely => Some(2),
            Self::Shown => Some(100),
        }
    }
}

/// How many rows `record` would be if its quotes were plain; 0 unless nearly all its lines fit.
pub(super) fn rows_within(record: &[u8], dialect: Dialect, width: usize) -> usize {
    if memchr(dialect.newline, record).is_none() {
        return 0;
    }
    let lines = record.split(|&byte| byte == dialect.newline);
    let fits = |line: &[u8]| memchr_iter(dialect.delimiter, line).count() + 1 == width;
    let fitting: Vec<_> = lines.filter(|line| !line.trim_ascii().is_empty()).map(fits).collect();
    let rows = fitting.iter().filter(|&&fits| fits).count();
    let is_table = matches!(fitting[..], [true, .., true]) && 10 * rows >= 9 * fitting.len();
    if is_table { rows } else { 0 }
}

/// Judges by the rows that follow the first quote after `start`.
pub(super) fn infer(
    path: &Path,
    file: &File,
    mut start: u64,
    dialect: Dialect,
    width: usize,
) -> Result<Quoting> {
    let mut sample = Vec::new();
    // Move to the first line with a quote.
    loop {
        read_sample(file, start, SAMPLE_BYTES, &mut sample).reading(path)?;
        let quote = memchr(b'"', &sample);
        if quote.is_none() && sample.len() < SAMPLE_BYTES {
            return Ok(Quoting::Plain);
        }
        match (memrchr(dialect.newline, &sample[..quote.unwrap_or(sample.len())]), quote) {
            (Some(line_end), _) => start += line_end as u64 + 1,
            (None, None) => start += sample.len() as u64,
            (None, Some(_)) => break,
        }
    }

    let (mut needed, mut misplaced, mut unclosed, mut enclosed) = (None, false, false, false);
    let (mut rest, mut fields, mut backslashed) = (&sample[..], Vec::new(), None);
    while !rest.is_empty() {
        let mut next = memchr(dialect.newline, rest).map_or(rest.len(), |end| end + 1);
        match dialect.split(rest, sample.len() < SAMPLE_BYTES, &mut fields) {
            _ if dialect.escape.is_none() && is_backslashed(&rest[..next], dialect, width) => {
                backslashed.get_or_insert(start + (sample.len() - rest.len()) as u64);
            }
            Ok(frame) if fields.len() == width => {
                let spans_lines = frame.next > next;
                next = frame.next;
                let may_be_rows = rows_within(&rest[..frame.len], dialect, width) > 0;
                if spans_lines && !may_be_rows {
                    needed = Some(Quoting::Shown);
                }
                for field in &fields {
                    let text = &rest[field.start..field.end];
                    match field.quotes {
                        Quotes::None => misplaced |= dialect.find(b'"', b'"', text, 0).is_some(),
                        Quotes::Escaping if !may_be_rows => return Ok(Quoting::Shown),
                        _ if text.is_empty() || text.iter().any(|b| b"\t\r\n,".contains(b)) => {
                            needed.get_or_insert(Quoting::Likely);
                        }
                        _ => enclosed = true,
                    }
                }
            }
            Ok(_) => misplaced |= fields.iter().any(|field| field.quotes != Quotes::None),
            Err(Flaw::TextAfterQuote) => misplaced = true,
            Err(Flaw::UnclosedQuote | Flaw::Incomplete) => unclosed = true,
        }
        rest = &rest[next..];
    }

    let refuse = |offset, option, cause: &str| {
        let place = line_at(file, offset, dialect.newline);
        Err(Error::data(path, place, Cause::mended_by(option, cause)))
    };
    match (backslashed, needed) {
        _ if misplaced => Ok(Quoting::Plain),
        (Some(offset), _) => refuse(
            offset,
            "escape",
            "a quoted field holds \\\"; set escape=\"\\\\\" if that stands for a quote, as in \
             Spark's files, or quoting=False to keep the field as it is",
        ),
        (_, Some(quoting)) => Ok(quoting),
        _ if unclosed => Ok(Quoting::Plain),
        _ if !enclosed => Ok(Quoting::Likely),
        _ => refuse(
            start,
            "quoting",
            "a field is in quotes that may or may not be part of it; set quoting=True to remove \
             them, or quoting=False to keep them",
        ),
    }
}

/// Whether `line` is a whole row once `\"` is taken for a quote inside a quoted field.
fn is_backslashed(line: &[u8], dialect: Dialect, width: usize) -> bool {
    let mut fields = Vec::new();
    let holds_escape = |field: &Field| {
        field.quotes != Quotes::None
            && memmem::find(&line[field.start..field.end], b"\\\"").is_some()
    };
    memchr(b'\\', line).is_some()
        && Dialect { escape: Some(b'\\'), ..dialect }.split(line, true, &mut fields).is_ok()
        && fields.len() == width
        && fields.iter().any(holds_escape)
}
