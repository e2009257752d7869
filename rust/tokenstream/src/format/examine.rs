//! Judges one text record: is it a row, and is it a good one?

use memchr::{memchr, memmem};

use super::{Flaw, Parser, ReadOptions, Syntax};
use crate::columns::Cell;

/// What an interrupted download or a crash leaves in place of data. No text has it.
const HOLE: [u8; 16] = [0; 16];

pub(crate) enum Record<'a> {
    /// Not a row at all: a blank line, or the header again.
    Blank,
    Empty,
    Kept(&'a str, Vec<Option<Cell<'a>>>),
    Bad(String),
}

#[derive(Clone)]
pub(crate) struct Examiner {
    pub parser: Parser,
    column: usize,
    /// The header's width, without the unnamed columns that a trailing delimiter makes.
    named: usize,
    pub options: ReadOptions,
}

impl Examiner {
    pub fn new(parser: Parser, column: usize, options: &ReadOptions) -> Self {
        let named =
            parser.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Self { parser, column, named, options: options.clone() }
    }

    /// The record at the start of `bytes` and its length with its line end, which is 0 if it has
    /// no clear end. `None` asks for more bytes.
    pub fn examine<'a>(&mut self, bytes: &'a [u8], at_end: bool) -> Option<(Record<'a>, usize)> {
        let limit = self.options.max_row_bytes as usize;
        // Looking no further than the limit makes the verdict the same however much is in memory.
        let visible = &bytes[..bytes.len().min(limit + 2)];
        let cause = match self.parser.frame(visible, at_end && visible.len() < limit + 2) {
            Ok(frame) if frame.len <= limit => {
                let record = self.judge(&bytes[..frame.len]).unwrap_or_else(Record::Bad);
                return Some((record, frame.next));
            }
            Err(Flaw::Incomplete) if visible.len() < limit + 2 => return None,
            Ok(_) | Err(Flaw::Incomplete) => match self.parser.syntax {
                Syntax::Delimited(_) => self.options.too_long() + "; is a quote left unclosed?",
                _ => self.options.too_long(),
            },
            Err(Flaw::UnclosedQuote) => "a quote is never closed: the file is cut short, or its \
                                         quotes are plain characters and it needs quoting=False"
                .into(),
            Err(Flaw::TextAfterQuote) => "a quote is unclosed, or is not doubled inside a quoted \
                                          field; if quotes are plain characters, set quoting=False"
                .into(),
        };
        Some((Record::Bad(cause), 0))
    }

    fn judge<'a>(&mut self, record: &'a [u8]) -> Result<Record<'a>, String> {
        let text = simdutf8::compat::from_utf8(record).map_err(|error| {
            let (column, encoding) = (error.valid_up_to() + 1, self.options.encoding.as_deref());
            let encoding = encoding.unwrap_or("UTF-8 or UTF-16");
            format!("byte {column} is not valid {encoding}; set encoding, such as \"cp1252\"")
        })?;
        if memchr(0, record).is_some_and(|_| memmem::find(record, &HOLE).is_some()) {
            return Err("the row has a run of zero bytes; is the file only partly written?".into());
        }
        let delimiter = match self.parser.syntax {
            Syntax::Delimited(dialect) => Some(char::from(dialect.delimiter)),
            _ => None,
        };
        let is_filler =
            |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\x1a') || Some(c) == delimiter;
        if text.chars().all(is_filler) {
            return Ok(Record::Blank);
        }

        let cells = self.parser.cells(text)?;
        if delimiter.is_some() {
            let names = &self.parser.names;
            let mut beyond_header = cells.iter().skip(names.len()).flatten();
            if cells.len() < self.named || beyond_header.any(|cell| !cell.is_empty()) {
                let (found, expected) = (cells.len(), self.named);
                let hint = match found < expected {
                    true => "is the file cut short?",
                    false => "quote fields that hold the delimiter, or set delimiter or format",
                };
                return Err(format!(
                    "the row has {found} fields and the header {expected}; {hint}"
                ));
            }
            let is_name = |(cell, name): (&Option<Cell>, &String)| match cell {
                Some(Cell::Untyped(text)) => text.trim_start_matches('\u{feff}').trim() == name,
                _ => name.is_empty(),
            };
            let is_void = || cells.iter().flatten().all(Cell::is_empty);
            if self.named > 1 && (cells.iter().zip(names).all(is_name) || is_void()) {
                return Ok(Record::Blank);
            }
        }
        match &cells[self.column] {
            Some(cell) if cell.is_empty() => Ok(Record::Empty),
            Some(_) => Ok(Record::Kept(text, cells)),
            None => {
                let present =
                    self.parser.names.iter().zip(&cells).filter(|(_, cell)| cell.is_some());
                let keys: Vec<_> = present.map(|(name, _)| name).collect();
                Err(format!("no key {:?} among {keys:?}; set column", self.options.column))
            }
        }
    }
}
