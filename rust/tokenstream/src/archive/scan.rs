//! Reads a shard through once, checking each sample and its label, and writing its index.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use super::index::{IndexWriter, Sample};
use super::manifest::{ShardPaths, read_text};
use super::npy;
use crate::cache::Entry;
use crate::columns::Cell;
use crate::error::{Error, IoContext, Place, Result};
use crate::format::encoding::unmarked;
use crate::format::jsonl;
use crate::format::keys::Keys;
use crate::tasks::Watch;

const BLOCK: u64 = 512;
/// Hours of audio, and little enough that a damaged header cannot exhaust the memory.
const MAX_ARRAY_BYTES: u64 = 1 << 28;

pub(super) fn build_index(paths: &ShardPaths, entry: &Entry, watch: &Watch) -> Result<()> {
    let text = read_text(&paths.labels)?;
    let labels = labels_by_id(&paths.labels, &text)?;
    let refuse = |cause: String| Error::data(&paths.tar, Place::File, cause);
    let (input, size) = open_plain(&paths.tar)?;
    let mut archive = tar::Archive::new(input);
    let mut index = IndexWriter::new(entry)?;
    let (mut bytes, mut previous, mut end) = (Vec::new(), None::<String>, 0);
    let broken = |previous: &Option<String>| {
        refuse(match previous {
            Some(id) => format!("the tar is cut short or damaged after sample {id:?}"),
            None => "it is not a tar, or is cut short before its first sample".into(),
        })
    };

    for member in archive.entries().reading(&paths.tar)? {
        let mut member = member.map_err(|_| broken(&previous))?;
        let (offset, length) = (member.raw_file_position(), member.size());
        end = offset.saturating_add(length);
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        let Some((whole, short)) = ids_in(&name) else { continue };
        let id = if labels.contains_key(whole) { whole } else { short };
        let bad = |cause: &str| refuse(format!("sample {id:?} {cause}"));
        if end > size {
            return Err(refuse(format!("the tar is cut short in sample {id:?}")));
        }
        if !member.header().entry_type().is_file() || length > MAX_ARRAY_BYTES {
            return Err(bad("is a link, or is larger than 256 MiB"));
        }
        bytes.clear();
        member.read_to_end(&mut bytes).reading(&paths.tar)?;
        let codes = npy::parse(&bytes).map_err(|cause| bad(&cause))?;
        let unlabelled = || bad(&format!("has no label in {}", paths.labels.display()));
        let label = labels.get(id).ok_or_else(unlabelled)?.json;
        let (checksum, columns) = (xxh3_64(&bytes), codes.columns);
        let (bytes, label) = (length as u32, label.into());
        index.push(&Sample { offset, bytes, columns, checksum, id: id.into(), label }, &codes)?;
        previous = Some(id.into());
        watch.report(end, size)?;
    }
    // A tar that is cut between two members differs from a whole one only in its end mark.
    if end.div_ceil(BLOCK) >= size / BLOCK {
        return Err(broken(&previous));
    }
    index.finish(labels.len() as u64)
}

fn open_plain(path: &Path) -> Result<(BufReader<File>, u64)> {
    let file = File::open(path).reading(path)?;
    let size = file.metadata().reading(path)?.len();
    let mut input = BufReader::with_capacity(1 << 18, file);
    if let [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] = input.fill_buf().reading(path)? {
        return Err(Error::data(path, Place::File, "the tar is compressed; decompress it"));
    }
    Ok((input, size))
}

/// An array's id with and without its folders. macOS adds a `._NAME` beside each file.
fn ids_in(member: &str) -> Option<(&str, &str)> {
    let whole = member.trim_start_matches("./").strip_suffix(".npy")?;
    let short = whole.rsplit('/').next()?;
    (!short.starts_with("._")).then_some((whole, short))
}

struct Label<'a> {
    json: &'a str,
    line: u64,
}

fn labels_by_id<'a>(path: &Path, text: &'a str) -> Result<HashMap<Cow<'a, str>, Label<'a>>> {
    let mut labels = HashMap::new();
    // A first column is matched loosely, which these two must not be.
    let mut keys = Keys::new(["", "id", "text"].map(String::from).into());
    let lines = text.lines().map(|line| unmarked(line).trim());
    for (json, line) in lines.zip(1..).filter(|(json, _)| !json.is_empty()) {
        let refuse = |cause| Error::data(path, Place::Line(line), cause);
        let id = id_of(json, &mut keys).map_err(refuse)?;
        if let Some(earlier) = labels.insert(id.clone(), Label { json, line })
            && earlier.json != json
        {
            let cause = format!("sample {id:?} has another label on line {}", earlier.line);
            return Err(refuse(cause));
        }
    }
    Ok(labels)
}

fn id_of<'a>(json: &'a str, keys: &mut Keys) -> Result<Cow<'a, str>, String> {
    let mut cells = jsonl::cells(json, keys)?.into_iter().skip(1);
    let Some(Cell::Text(id) | Cell::Untyped(id)) = cells.next().flatten() else {
        return Err("the label has no \"id\"".into());
    };
    match cells.next().flatten() {
        Some(Cell::Text(_)) => Ok(id),
        _ => Err(format!("the label of sample {id:?} has no \"text\" that is a string")),
    }
}
