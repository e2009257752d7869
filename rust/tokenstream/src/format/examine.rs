//! Judges one text record: is it a row, and is it a good one?

use memchr::{memchr, memmem};

use super::encoding::unmarked;
use super::quoting::rows_within;
use super::sniff::Opening;
use super::{Cells, Flaw, Parser, ReadOptions, Syntax};
use crate::columns::{Cell, folded, same_name};
use crate::error::Cause;

/// What an interrupted download or a crash leaves in place of data. No text has it.
const HOLE: [u8; 16] = [0; 16];

pub(crate) enum Record<'a> {
    /// Not a row at all: a blank line, or the header again.
    Blank,
    Empty,
    Kept(&'a [u8], Cells<'a>),
    Bad(Cause),
    /// Puts other rows in doubt, so that skipping it would not help.
    Refused(Cause),
}

#[derive(Clone)]
pub(crate) struct Examiner {
    pub parser: Parser,
    column: usize,
    /// The header's width, without the unnamed columns that a trailing delimiter makes.
    named: usize,
    /// No longer text is a spelling of a column's name.
    longest_name: usize,
    rows_in_doubt: Option<usize>,
    pub options: ReadOptions,
}

impl Examiner {
    pub fn new(opening: Opening, options: &ReadOptions) -> Self {
        let Opening { parser, column, rows_in_doubt, .. } = opening;
        let names = &parser.keys.names;
        let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        // A letter's other case may take more bytes.
        let longest_name = 2 * names.iter().map(String::len).max().unwrap_or(0);
        Self { parser, column, named, longest_name, rows_in_doubt, options: options.clone() }
    }

    /// The record at the start of `bytes` and its length with its line end, which is 0 if it has
    /// no clear end. `None` asks for more bytes.
    pub fn examine<'a>(&mut self, bytes: &'a [u8], at_end: bool) -> Option<(Record<'a>, usize)> {
        let limit = self.options.max_row_bytes as usize;
        // Looking no further than the limit makes the verdict the same however much is in memory.
        let visible = &bytes[..bytes.len().min(limit + 2)];
        let cause = match self.parser.frame(visible, at_end && visible.len() < limit + 2) {
            Ok(frame) if frame.len <= limit => {
                return Some((self.judge(&bytes[..frame.len]), frame.next));
            }
            Err(Flaw::Incomplete) if visible.len() < limit + 2 => return None,
            Ok(_) | Err(Flaw::Incomplete) => {
                let hint = match self.parser.syntax {
                    Syntax::Delimited(_) => "; is a quote left unclosed?",
                    _ => "",
                };
                Cause::mended_by("max_row_bytes", self.options.too_long() + hint)
            }
            Err(Flaw::UnclosedQuote) => Cause::mended_by(
                "quoting",
                "a quote is never closed: the file is cut short, or its quotes are plain \
                 characters and it needs quoting=False",
            ),
            Err(Flaw::TextAfterQuote) => Cause::mended_by(
                "quoting",
                "a quote is unclosed, or is not doubled inside a quoted field; if quotes are \
                 plain characters, set quoting=False",
            ),
        };
        let line = memchr(self.parser.syntax.newline(), visible).unwrap_or(visible.len());
        let seen = self.parser.flawed_field(visible).max(line);
        Some((Record::Bad(self.suggest_escape(cause, &visible[..seen])), 0))
    }

    fn judge<'a>(&mut self, record: &'a [u8]) -> Record<'a> {
        if memchr(0, record).is_some_and(|_| memmem::find(record, &HOLE).is_some()) {
            let cause = "the row has a run of zero bytes; is the file only partly written?";
            return Record::Bad(cause.into());
        }
        if let Some(cause) = self.swallowed_rows(record) {
            return Record::Refused(cause);
        }
        let cause = match simdutf8::compat::from_utf8(record) {
            Ok(text) if self.is_blank(text) => return Record::Blank,
            Ok(text) => match self.parser.cells(text) {
                Ok(cells) => return self.judge_cells(record, cells),
                Err(cause) => cause.into(),
            },
            Err(error) => self.badly_encoded(error.valid_up_to() + 1),
        };
        if let Err(cause) = self.parser.keys.check() {
            return Record::Refused(cause.into());
        }
        // Which rows are skipped must not depend on the columns that are read.
        let salvaged = (!self.options.skip_bad_rows).then(|| self.parser.salvage(record)).flatten();
        let has_main = |cells: &Cells| cells.get(self.column) != Some(&Some(Cell::DAMAGED));
        match salvaged.filter(has_main).map(|cells| self.judge_cells(record, cells)) {
            None | Some(Record::Bad(_)) => Record::Bad(cause),
            Some(record) => record,
        }
    }

    fn is_blank(&self, text: &str) -> bool {
        let delimiter = match self.parser.syntax {
            Syntax::Delimited(dialect) => Some(char::from(dialect.delimiter)),
            _ => None,
        };
        let is_filler =
            |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\x1a') || Some(c) == delimiter;
        text.chars().all(is_filler)
    }

    fn judge_cells<'a>(&self, record: &'a [u8], cells: Cells<'a>) -> Record<'a> {
        let names = &self.parser.keys.names;
        if let Syntax::Delimited(_) = self.parser.syntax {
            let mut beyond_header = cells.iter().skip(names.len()).flatten();
            if cells.len() < self.named || beyond_header.any(|cell| !cell.is_empty()) {
                return Record::Bad(self.suggest_escape(self.wrong_width(cells.len()), record));
            }
            if self.named > 1 && cells.iter().flatten().all(Cell::is_empty) {
                return Record::Blank;
            }
            if let Some(verdict) = self.repeated_header(&cells) {
                return verdict;
            }
        }
        match &cells[self.column] {
            Some(cell) if cell.is_empty() => Record::Empty,
            Some(_) => Record::Kept(record, cells),
            None => {
                let present = names.iter().zip(&cells).filter(|(_, cell)| cell.is_some());
                let keys: Vec<_> = present.map(|(name, _)| name).collect();
                let cause = format!("no key {:?} among {keys:?}; set column", self.options.column);
                Record::Bad(Cause::mended_by("column", cause))
            }
        }
    }

    fn repeated_header(&self, cells: &Cells) -> Option<Record<'static>> {
        fn as_name<'c>(cell: &'c Option<Cell>) -> &'c str {
            match cell {
                // After a byte-order mark, quotes have not been recognised.
                Some(Cell::Untyped(text)) if unmarked(text).len() < text.len() => {
                    unmarked(text).trim_matches('"')
                }
                Some(Cell::Untyped(text)) => text.trim(),
                Some(Cell::Null) => "",
                _ => "\u{fffd}",
            }
        }
        let (names, main) = (&self.parser.keys.names[..self.named], as_name(&cells[self.column]));
        if main.len() > self.longest_name || !names.iter().any(|name| same_name(name, main)) {
            return None;
        }
        let mut found: Vec<_> = cells[..self.named].iter().map(as_name).map(folded).collect();
        let mut expected: Vec<_> = names.iter().map(|name| folded(name)).collect();
        if found == expected {
            return Some(Record::Blank);
        }
        found.sort();
        expected.sort();
        let cause = "the header is repeated with its columns in another order; if files were \
                     joined, pass them as separate files";
        (found == expected).then(|| Record::Refused(cause.into()))
    }

    fn swallowed_rows(&self, record: &[u8]) -> Option<Cause> {
        let (fewest, Syntax::Delimited(dialect)) = (self.rows_in_doubt?, &self.parser.syntax)
        else {
            return None;
        };
        let rows = rows_within(record, *dialect, self.parser.keys.names.len());
        (rows >= fewest).then(|| {
            let cause = format!(
                "a quote joins {rows} lines that each look like a row; set quoting=False if they \
                 are rows, or quoting=True if they are one"
            );
            Cause::mended_by("quoting", cause)
        })
    }

    fn wrong_width(&self, found: usize) -> Cause {
        let widths = format!("the row has {found} fields and the header {}", self.named);
        if found < self.named {
            return format!("{widths}; is the file cut short?").into();
        }
        let hint = "quote fields that hold the delimiter, or set delimiter or format";
        Cause::mended_by("delimiter", format!("{widths}; {hint}"))
    }

    fn badly_encoded(&self, byte: usize) -> Cause {
        let encoding = self.options.encoding.as_deref().unwrap_or("UTF-8 or UTF-16");
        let cause = format!(
            "byte {byte} is not valid {encoding}; convert this file to UTF-8, or set encoding, \
             such as \"cp1252\", if all the files are alike: it applies to every file, and would \
             garble those in UTF-8"
        );
        Cause::mended_by("encoding", cause)
    }

    /// `cause`, with the likelier remedy if the bad record has Spark's escapes.
    fn suggest_escape(&self, cause: Cause, record: &[u8]) -> Cause {
        let is_delimited = matches!(self.parser.syntax, Syntax::Delimited(_));
        if !is_delimited || self.options.escape.is_some() || memmem::find(record, b"\\\"").is_none()
        {
            return cause;
        }
        let hint = "if \\\" stands for a quote, as in Spark's files, set escape=\"\\\\\"";
        Cause::mended_by("escape", format!("{}; {hint}", cause.text))
    }
}
