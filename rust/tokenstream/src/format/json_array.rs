//! Copies a JSON file that is one array of objects or strings into the cache, as JSON Lines.

use std::fs::File;
use std::path::Path;

use super::{encoding, read_sample};
use crate::cache::{Draft, Entry};
use crate::error::{Error, IoContext, Place, Result};

const CHUNK: usize = 1 << 18;

/// Follows brackets and quotes only. Whether a record is valid is for the scan to judge.
#[derive(Default)]
struct Unwrapper {
    depth: u64,
    arrays: u64,
    in_string: bool,
    escaped: bool,
    /// Line ends of the source that the copy has yet to match, so that lines keep their numbers.
    lines_owed: u64,
}

impl Unwrapper {
    fn push(&mut self, byte: u8, lines: &mut Vec<u8>) {
        if self.in_string {
            self.in_string = self.escaped || byte != b'"';
            self.escaped = !self.escaped && byte == b'\\';
            return lines.push(byte);
        }
        match (byte, self.depth) {
            (b'\n', _) => self.lines_owed += 1,
            (b'\r', _) => {}
            (b'[', 0) => (self.depth, self.arrays) = (1, self.arrays + 1),
            (b']', 1) => self.depth = 0,
            (b',', 1) => self.lines_owed = self.lines_owed.max(1),
            _ => {
                if self.depth <= 1 {
                    let owed = std::mem::take(&mut self.lines_owed);
                    lines.extend((0..owed).map(|_| b'\n'));
                }
                match byte {
                    b'[' | b'{' => self.depth += 1,
                    b']' | b'}' => self.depth = self.depth.saturating_sub(1),
                    _ => self.in_string = byte == b'"',
                }
                lines.push(byte);
            }
        }
    }
}

/// `None` if `file` does not begin as such an array.
pub(crate) fn as_lines(path: &Path, file: &File, entry: &Entry) -> Result<Option<Draft>> {
    let mut chunk = Vec::new();
    read_sample(file, 0, CHUNK, &mut chunk).reading(path)?;
    let head = chunk[encoding::marks(&chunk)..].trim_ascii_start();
    let holds_strings = match head.strip_prefix(b"[").map(<[u8]>::trim_ascii_start) {
        Some([b'{', ..]) => false,
        Some([b'"', ..]) => true,
        _ => return Ok(None),
    };
    let refuse = |cause: &str| Err(Error::data(path, Place::File, cause));
    let mut copy = entry.draft("rows")?;
    let (mut unwrapper, mut lines, mut offset) = (Unwrapper::default(), Vec::new(), 0);
    while !chunk.is_empty() {
        lines.clear();
        chunk.iter().for_each(|&byte| unwrapper.push(byte, &mut lines));
        if holds_strings && unwrapper.arrays > 1 {
            return refuse("it holds several arrays of strings; make each row an object");
        }
        copy.write(&lines)?;
        offset += chunk.len() as u64;
        read_sample(file, offset, CHUNK, &mut chunk).reading(path)?;
    }
    if unwrapper.depth > 0 {
        return refuse("the array is never closed; is the file cut short?");
    }
    Ok(Some(copy))
}
