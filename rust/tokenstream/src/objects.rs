//! Values that are handed over as they are stored, without a kind that their column shares.

use crate::columns::Cell;
use crate::format::{Syntax, cells, nested};

/// Each owns its memory, so a batch of large values needs no buffer that is larger still.
pub enum Object {
    Bytes(Vec<u8>),
    Json(String),
    /// JSON with marks for dates and the like, and the bytes that marks for binaries point into.
    Marked(String, Vec<u8>),
}

impl Object {
    pub(crate) fn new(cell: &Cell, syntax: &Syntax) -> Self {
        let mut json = String::new();
        match (cell, syntax) {
            (&Cell::Bytes(mut stored), _) => {
                return match cells::open_bytes(&mut stored).expect("checked when it was read") {
                    (None, bytes) => Self::Bytes(bytes.into()),
                    (Some(json), bytes) => Self::Marked(json.into(), bytes.into()),
                };
            }
            (Cell::Untyped(text), Syntax::Delimited(_)) => {
                nested::write_cell(&Cell::Text(text.as_ref().into()), &mut json);
            }
            _ => nested::write_cell(cell, &mut json),
        }
        Self::Json(json)
    }
}
