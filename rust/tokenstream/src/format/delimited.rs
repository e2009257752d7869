//! Splits one CSV or TSV record into fields, without copying.
//!
//! This is RFC 4180, plus two things that people type: a quote inside an unquoted field
//! (`a 12" pizza`), and a field that merely begins with a quotation (`"Stop" on a sign`).
//! `csv-core` would accept any misplaced quote and drop it, which changes a caption in silence.

use memchr::{memchr2, memchr3};
use serde::{Deserialize, Serialize};

use super::{Flaw, Frame};
use crate::columns::Cell;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Dialect {
    pub delimiter: u8,
    pub newline: u8,
    pub quoting: bool,
    pub escape: Option<u8>,
    /// Spaces after a delimiter belong to it.
    pub spaced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quotes {
    None,
    Enclosing,
    /// Enclosing, with doubled or escaped quotes inside.
    Escaping,
}

/// A field's content within its record, enclosing quotes left out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub start: usize,
    pub end: usize,
    pub quotes: Quotes,
}

impl Dialect {
    pub fn cell<'a>(&self, field: &Field, record: &'a str) -> Cell<'a> {
        let text = &record[field.start..field.end];
        if text.is_empty() {
            Cell::Null
        } else if field.quotes == Quotes::Escaping || self.escape.is_some() {
            Cell::Untyped(self.unescape(text, field.quotes).into())
        } else {
            Cell::Untyped(text.into())
        }
    }

    fn unescape(&self, mut text: &str, quotes: Quotes) -> String {
        let mut plain = String::with_capacity(text.len());
        while let Some(at) = memchr2(b'"', self.escape.unwrap_or(b'"'), text.as_bytes()) {
            let is_doubled = quotes == Quotes::Escaping && text.as_bytes()[at] == b'"';
            let dropped = usize::from(is_doubled || self.escapes(&text.as_bytes()[at..]));
            plain.push_str(&text[..at]);
            plain.push_str(&text[at + dropped..=at + dropped]);
            text = &text[at + dropped + 1..];
        }
        plain + text
    }

    /// Whether `bytes` begin with an escape that has something to do. Spark leaves the backslashes
    /// of an unquoted `C:\data` as they are.
    fn escapes(&self, bytes: &[u8]) -> bool {
        matches!(*bytes, [first, next, ..] if Some(first) == self.escape
            && [first, self.delimiter, b'"', b'\r', b'\n'].contains(&next))
    }

    /// The first of `a` and `b` from `start` on that is not escaped.
    #[inline]
    pub fn find(&self, a: u8, b: u8, buffer: &[u8], mut start: usize) -> Option<usize> {
        let Some(escape) = self.escape else {
            return memchr2(a, b, &buffer[start..]).map(|at| start + at);
        };
        loop {
            start += memchr3(a, b, escape, &buffer[start..])?;
            if buffer[start] != escape {
                return Some(start);
            }
            start += 1 + usize::from(self.escapes(&buffer[start..]));
        }
    }

    pub fn split(
        &self,
        buffer: &[u8],
        at_end: bool,
        fields: &mut Vec<Field>,
    ) -> Result<Frame, Flaw> {
        fields.clear();
        let mut start = 0;
        loop {
            while self.spaced && start > 0 && buffer.get(start) == Some(&b' ') {
                start += 1;
            }
            let (field, stop) = if self.quoting && buffer.get(start) == Some(&b'"') {
                self.quoted(buffer, start, at_end)?
            } else {
                self.bare(buffer, start, at_end)?
            };
            fields.push(field);
            if buffer.get(stop) != Some(&self.delimiter) {
                return Ok(Frame::ending(buffer, stop));
            }
            start = stop + 1;
        }
    }

    /// An unquoted field, and the position of whatever ends it.
    fn bare(&self, buffer: &[u8], start: usize, at_end: bool) -> Result<(Field, usize), Flaw> {
        let stop = self.find(self.delimiter, self.newline, buffer, start);
        let stop = stop.or(at_end.then_some(buffer.len())).ok_or(Flaw::Incomplete)?;
        let is_last = buffer.get(stop) != Some(&self.delimiter);
        let end = if is_last { Frame::ending(buffer, stop).len } else { stop };
        Ok((Field { start, end, quotes: Quotes::None }, stop))
    }

    fn quoted(&self, buffer: &[u8], open: usize, at_end: bool) -> Result<(Field, usize), Flaw> {
        let mut quotes = Quotes::Enclosing;
        let mut close = open + 1;
        loop {
            let unclosed = if at_end { Flaw::UnclosedQuote } else { Flaw::Incomplete };
            close = self.find(b'"', b'"', buffer, close).ok_or(unclosed)?;
            if buffer.get(close + 1) != Some(&b'"') {
                break;
            }
            quotes = Quotes::Escaping;
            close += 2;
        }
        if self.escape.is_some() && buffer[open + 1..close].contains(&b'"') {
            quotes = Quotes::Escaping;
        }

        let ends_field = |byte: u8| byte == self.delimiter || byte == self.newline;
        let is_padding = |byte: &&u8| matches!(byte, b' ' | b'\r') && !ends_field(**byte);
        let stop = close + 1 + buffer[close + 1..].iter().take_while(is_padding).count();
        match buffer.get(stop) {
            None if !at_end => return Err(Flaw::Incomplete),
            Some(&byte) if !ends_field(byte) => {}
            _ => return Ok((Field { start: open + 1, end: close, quotes }, stop)),
        }

        // Text follows the closing quote. That is a quotation in an unquoted field, unless the
        // quotes hide a delimiter or could as well enclose the field.
        let (field, stop) = self.bare(buffer, open, at_end)?;
        let is_quotation = close < field.end && buffer[field.end - 1] != b'"';
        if is_quotation { Ok((field, stop)) } else { Err(Flaw::TextAfterQuote) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    const CSV: Dialect =
        Dialect { delimiter: b',', newline: b'\n', quoting: true, escape: None, spaced: false };

    fn parse(text: &str) -> Result<Vec<String>, Flaw> {
        let mut fields = Vec::new();
        let frame = CSV.split(text.as_bytes(), true, &mut fields)?;
        let content = |field: &Field| match CSV.cell(field, &text[..frame.len]) {
            Cell::Untyped(text) => text.into_owned(),
            _ => String::new(),
        };
        Ok(fields.iter().map(content).collect())
    }

    #[test]
    fn misplaced_quotes_are_kept_or_refused() {
        assert_eq!(parse("a 12\" pizza,b").unwrap(), ["a 12\" pizza", "b"]);
        assert_eq!(parse("\"Stop\" on a sign,b").unwrap(), ["\"Stop\" on a sign", "b"]);
        assert_eq!(parse("\"a\" ,b\r\r\n").unwrap(), ["a", "b"]);
        assert_eq!(parse("\"a 12\" pizza\",b"), Err(Flaw::TextAfterQuote));
        assert_eq!(parse("\"open\n2,\"next\"\n"), Err(Flaw::TextAfterQuote));
        assert_eq!(parse("1,\"cut sho"), Err(Flaw::UnclosedQuote));
    }

    #[test]
    fn fuzz_written_records_come_back() {
        let mut random = Random::new(1);
        for _ in 0..random.rounds(50_000) {
            let count = 1 + random.below(4);
            let fields: Vec<_> = (0..count).map(|_| random.text("a é,\"\r\n", 6)).collect();
            let written: Vec<_> = fields.iter().map(|field| random.csv_field(field)).collect();
            let record = written.join(",") + ["", "\n", "\r\nnext"][random.below(3)];
            assert_eq!(parse(&record).as_ref(), Ok(&fields), "{record:?}");
        }
    }

    #[test]
    fn fuzz_a_buffer_cut_anywhere_asks_for_more_or_agrees() {
        let mut random = Random::new(2);
        let mut fields = Vec::new();
        for _ in 0..random.rounds(50_000) {
            let text = random.text("a ,\"\"\\\r\n", 14);
            let escape = [None, Some(b'\\')][random.below(2)];
            let dialect = Dialect { spaced: random.below(2) == 0, escape, ..CSV };
            let whole = dialect.split(text.as_bytes(), true, &mut fields);
            if let Ok(frame) = whole {
                fields.iter().for_each(|field| drop(dialect.cell(field, &text[..frame.len])));
            }
            for cut in 0..=text.len() {
                let part = dialect.split(&text.as_bytes()[..cut], false, &mut fields);
                assert!(part == Err(Flaw::Incomplete) || part == whole, "{text:?} cut at {cut}");
            }
        }
    }
}
