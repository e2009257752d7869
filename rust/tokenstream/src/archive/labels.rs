//! A shard's labels, by id.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;

use crate::columns::Cell;
use crate::error::{Error, Place, Result};
use crate::format::encoding::unmarked;
use crate::format::jsonl;
use crate::format::keys::Keys;

pub(super) struct Label<'a> {
    pub json: &'a str,
    line: u64,
}

pub(super) fn by_id<'a>(path: &Path, text: &'a str) -> Result<HashMap<Cow<'a, str>, Label<'a>>> {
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
