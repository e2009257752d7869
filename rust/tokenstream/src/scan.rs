//! Finds every row of a text file, on several threads.
//!
//! A newline may lie inside quotes, so a thread that starts in mid-file can only guess where its
//! first record begins. Blocks are merged in order, and a guess counts only if it is exactly where
//! the previous block ended; otherwise that block is scanned again from there. The result is
//! therefore always that of one sequential pass.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use memchr::memchr;
use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::columns::{Kind, Profile, Separators};
use crate::error::{Cause, Error, IoContext, Place, Result};
use crate::format::examine::{Examiner, Record};
use crate::format::keys::Keys;
use crate::format::sniff::Opening;
use crate::format::{Layout, ReadOptions, Syntax, line_at, read_at};
use crate::index::{Skipped, Span, row_number};
use crate::pipeline::Pipeline;

/// Small enough to stay in the processor's cache between reading, parsing and hashing.
pub(crate) const BLOCK_BYTES: u64 = 1 << 19;
const MAX_GUESSES: usize = 64;

pub(crate) struct Scan<'a> {
    pub path: &'a Path,
    pub file: File,
    pub opening: Opening,
    pub options: &'a ReadOptions,
    pub threads: usize,
    pub block_bytes: u64,
}

impl Scan<'_> {
    /// Hands each kept row and the hash of its bytes to `keep`, and tells `report` how far it is.
    pub fn run(
        self,
        mut keep: impl FnMut(Span, u64) -> Result<()>,
        report: impl Fn(u64, u64) -> Result<()>,
    ) -> Result<(Layout, Skipped)> {
        let Self { path, options, block_bytes, .. } = self;
        let Opening { column, start: first, .. } = self.opening;
        let size = self.file.metadata().reading(path)?.len();
        let mut scanner = Scanner {
            window: Window { file: Arc::new(self.file), size, start: 0, bytes: Vec::new() },
            examiner: Examiner::new(self.opening, options),
            slack: (block_bytes / 32).max(1) as usize,
        };
        let bounds = move |block: u64| {
            let start = first + block * block_bytes;
            (start, size.min(start + block_bytes))
        };
        let blocks = (size - first).div_ceil(block_bytes);
        let new_worker = || {
            let (mut scanner, path) = (scanner.clone(), path.to_owned());
            move |block| {
                (block < blocks).then(|| scanner.guess(bounds(block), block == 0).reading(&path))
            }
        };
        // A thread would cost a small file more than its scan.
        let guesses: Box<dyn Iterator<Item = Result<Option<Block>>>> = match blocks {
            0 | 1 => Box::new((0..).map_while(new_worker())),
            _ => {
                Box::new(Pipeline::start(self.threads.min(blocks as usize).max(1), 4, new_worker)?)
            }
        };

        let syntax = scanner.examiner.parser.syntax.clone();
        let is_json = matches!(syntax, Syntax::JsonLines { .. });
        let mut keys = scanner.examiner.parser.keys.clone();
        let mut profiles = vec![Profile::default(); keys.names.len()];
        let (mut position, mut rows, mut skipped) = (first, 0, Skipped::default());
        for (number, guess) in (0..).zip(guesses) {
            let stop = bounds(number).1;
            let block = match guess? {
                Some(block) if block.start == position => block,
                _ if position >= stop => continue,
                _ => scanner.scan(position, stop).reading(path)?,
            };
            if let Some((cause, is_one_row)) = block.failure {
                let place = line_at(&scanner.window.file, block.end, syntax.newline());
                return Err(match is_one_row {
                    true => Error::bad_row(path, place, cause),
                    false => Error::data(path, place, cause),
                });
            }
            for (span, hash) in block.kept {
                keep(Span { row: row_number(path, rows + u64::from(span.row))?, ..span }, hash)?;
            }
            for (mut at, name, profile) in block.columns {
                // Only JSON Lines blocks can differ in their columns.
                if is_json {
                    at = keys.position(&name).map_err(|why| Error::data(path, Place::File, why))?;
                    profiles.resize_with(keys.names.len(), Profile::default);
                }
                profiles[at].merge(profile);
            }
            keys.distinct.extend(block.distinct);
            rows += u64::from(block.rows);
            skipped.empty += block.skipped.empty;
            skipped.bad += block.skipped.bad;
            position = block.end;
            report(position, size)?;
        }

        let semicolons = matches!(syntax, Syntax::Delimited(dialect) if dialect.delimiter == b';');
        let decimal_comma = if is_json { Some(false) } else { options.decimal_comma };
        let separators = Separators::new(decimal_comma, semicolons, &profiles);
        let kept = rows - skipped.empty - skipped.bad;
        let finish = |(name, profile): (String, Profile)| profile.finish(name, kept, separators);
        let mut columns: Vec<_> = join_spellings(keys, profiles).map(finish).collect();
        // The main column is text whatever it looks like, unless it is JSON's own lists.
        if !(is_json && columns[column].kind == Kind::IntList) {
            columns[column].kind = Kind::Text;
        }
        Ok((Layout { syntax, columns }, skipped))
    }
}

fn join_spellings(keys: Keys, profiles: Vec<Profile>) -> impl Iterator<Item = (String, Profile)> {
    let mut joined: Vec<Option<Profile>> = vec![None; profiles.len()];
    for (position, profile) in profiles.into_iter().enumerate() {
        joined[keys.destination(position)].get_or_insert_default().merge(profile);
    }
    keys.names.into_iter().zip(joined).filter_map(|(name, profile)| Some((name, profile?)))
}

/// The records that begin within one stretch of the file.
#[derive(Default)]
struct Block {
    start: u64,
    /// Where the next record begins, or the bad one if there is a failure.
    end: u64,
    rows: u32,
    kept: Vec<(Span, u64)>,
    skipped: Skipped,
    /// Those that a kept row has, each with its position in this thread's parser.
    columns: Vec<(usize, String, Profile)>,
    distinct: FxHashSet<String>,
    /// What ended the scan, and whether skipping one row would get past it.
    failure: Option<(Cause, bool)>,
}

/// The part of the file that is in memory.
#[derive(Clone)]
struct Window {
    file: Arc<File>,
    size: u64,
    start: u64,
    bytes: Vec<u8>,
}

impl Window {
    /// Holds at least `len` bytes from `start`, or all that the file has.
    fn load(&mut self, start: u64, len: usize) -> io::Result<()> {
        let len = len.min((self.size - start) as usize);
        if start < self.start || start + len as u64 > self.start + self.bytes.len() as u64 {
            self.start = start;
            read_at(&self.file, start, len, &mut self.bytes)?;
            if self.bytes.len() < len {
                return Err(io::Error::other("the file shrank while it was being read"));
            }
        }
        Ok(())
    }

    /// What is held from `offset` on, and whether that reaches the end of the file.
    fn from(&self, offset: u64) -> (&[u8], bool) {
        let at_end = self.start + self.bytes.len() as u64 == self.size;
        (&self.bytes[(offset - self.start) as usize..], at_end)
    }

    /// The start of the line after the one that holds `offset`.
    fn next_line(&mut self, mut offset: u64, newline: u8) -> io::Result<u64> {
        loop {
            let (bytes, at_end) = self.from(offset);
            match memchr(newline, bytes) {
                Some(end) => return Ok(offset + end as u64 + 1),
                None if at_end => return Ok(self.size),
                None => offset += bytes.len() as u64,
            }
            self.load(offset, BLOCK_BYTES as usize)?;
        }
    }
}

#[derive(Clone)]
struct Scanner {
    window: Window,
    examiner: Examiner,
    /// How far to read past a block, for its last record.
    slack: usize,
}

impl Scanner {
    /// Scans from the first line in `start..stop` that reads as a good record.
    fn guess(&mut self, (start, stop): (u64, u64), is_first: bool) -> io::Result<Option<Block>> {
        if is_first {
            return self.scan(start, stop).map(Some);
        }
        let mut offset = start - 1;
        self.window.load(offset, (stop - offset) as usize + self.slack)?;
        for _ in 0..MAX_GUESSES {
            let newline = self.examiner.parser.syntax.newline();
            match memchr(newline, self.window.from(offset).0) {
                Some(end) if offset + (end as u64) + 1 < stop => offset += end as u64 + 1,
                _ => break,
            }
            let (bytes, at_end) = self.window.from(offset);
            if !matches!(self.examiner.examine(bytes, at_end), Some((Record::Bad(_), _))) {
                return self.scan(offset, stop).map(Some);
            }
        }
        Ok(None)
    }

    fn scan(&mut self, start: u64, stop: u64) -> io::Result<Block> {
        let mut block = Block { start, end: start, ..Block::default() };
        let mut profiles: Vec<Profile> = Vec::new();
        self.window.load(start, (stop - start) as usize + self.slack)?;
        while block.end < stop {
            let offset = block.end;
            let (bytes, at_end) = self.window.from(offset);
            let Some((record, mut next)) = self.examiner.examine(bytes, at_end) else {
                let len = (2 * bytes.len()).max((stop - offset) as usize + self.slack);
                self.window.load(offset, len)?;
                continue;
            };
            let is_row = !matches!(record, Record::Blank);
            match record {
                Record::Blank => {}
                Record::Empty => block.skipped.empty += 1,
                Record::Kept(bytes, cells) => {
                    let (len, hash) = (bytes.len() as u32, xxh3_64(bytes));
                    block
                        .kept
                        .push((Span { offset, len, row: block.rows, check: hash as u16 }, hash));
                    profiles.resize_with(profiles.len().max(cells.len()), Profile::default);
                    for (profile, cell) in profiles.iter_mut().zip(&cells) {
                        cell.iter().for_each(|cell| profile.observe(cell, offset));
                    }
                }
                Record::Bad(cause) if !self.examiner.options.skip_bad_rows => {
                    block.failure = Some((cause, true));
                    break;
                }
                Record::Refused(cause) => {
                    block.failure = Some((cause, false));
                    break;
                }
                Record::Bad(_) => {
                    block.skipped.bad += 1;
                    if next == 0 {
                        let newline = self.examiner.parser.syntax.newline();
                        next = (self.window.next_line(offset, newline)? - offset) as usize;
                    }
                }
            }
            block.rows += u32::from(is_row);
            block.end += next as u64;
        }
        let keys = &self.examiner.parser.keys;
        let columns = keys.names.iter().zip(profiles).enumerate();
        let used = columns.filter(|(_, (_, profile))| !profile.is_unused());
        block.columns = used.map(|(at, (name, profile))| (at, name.clone(), profile)).collect();
        block.distinct = keys.distinct.clone();
        Ok(block)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::format::{Format, sniff};
    use crate::testing::Random;

    /// The kept records of `text` with their row numbers, and what was skipped; or the error.
    type Outcome = Result<(Vec<(u32, String)>, Skipped), String>;

    fn scan(
        name: &str,
        text: &str,
        skip_bad_rows: bool,
        threads: usize,
        block_bytes: u64,
    ) -> Outcome {
        let path = &std::env::temp_dir().join(format!("tokenstream-{}-{name}", std::process::id()));
        fs::write(path, text).unwrap();
        let file = File::open(path).unwrap();
        fs::remove_file(path).unwrap();
        let options = serde_json::json!({
            "column": "caption", "columns": [], "max_row_bytes": 60, "skip_bad_rows": skip_bad_rows,
        });
        let options = &serde_json::from_value(options).unwrap();
        let mut kept = Vec::new();
        let keep = |span: Span, _| {
            kept.push((span.row, text[span.offset as usize..span.end() as usize].to_owned()));
            Ok(())
        };
        let opening = sniff::open(path, &file, Format::Csv, options).unwrap();
        let outcome =
            Scan { path, file, opening, options, threads, block_bytes }.run(keep, |_, _| Ok(()));
        outcome.map(|(_, skipped)| (kept, skipped)).map_err(|error| error.to_string())
    }

    #[test]
    fn fuzz_quoted_newlines_survive_any_block_boundary() {
        let mut random = Random::new(6);
        for _ in 0..random.rounds(400) {
            // Captions hold lines that look like rows, to mislead the guesses.
            let record = |row| {
                let caption = "x".to_owned() + &random.text("1,\n\n\"é", 12);
                (row, format!("{row},{}", random.csv_field(&caption)))
            };
            let records: Vec<_> = (0..20).map(record).collect();
            let lines: String = records.iter().map(|(_, record)| format!("\r\n{record}")).collect();
            let (threads, block_bytes) = (1 + random.below(3), 1 + random.below(70) as u64);
            let outcome = scan("valid", &format!("id,caption{lines}"), false, threads, block_bytes);
            assert_eq!(outcome, Ok((records, Skipped::default())));
        }
    }

    #[test]
    fn fuzz_any_bytes_scan_as_they_do_in_one_block() {
        let mut random = Random::new(7);
        for _ in 0..random.rounds(1_000) {
            let alphabet =
                ["aaaa,,\n\n\"\r é", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaa,\n\""][random.below(2)];
            let text = "id,caption\n".to_owned() + &random.text(alphabet, 300) + "\n";
            let (skip, block_bytes) = (random.below(4) > 0, 1 + random.below(70) as u64);
            let whole = scan("any", &text, skip, 1, BLOCK_BYTES);
            assert_eq!(
                scan("any", &text, skip, 2, block_bytes),
                whole,
                "{text:?} by {block_bytes}"
            );
        }
    }
}
