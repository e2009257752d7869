//! Values that are handed over as they are stored, without a kind that their column shares.

use crate::columns::Cell;
use crate::format::{Syntax, nested};

/// Each owns its memory, so a batch of large values needs no buffer that is larger still.
pub enum Object {
    Bytes(Vec<u8>),
    Json(String),
}

impl Object {
    pub(crate) fn new(cell: &Cell, syntax: &Syntax) -> Self {
        let mut json = String::new();
        match (cell, syntax) {
            (Cell::Bytes(bytes), _) => return Self::Bytes(bytes.to_vec()),
            (Cell::Untyped(text), Syntax::Delimited(_)) => {
                nested::write_cell(&Cell::Text(text.as_ref().into()), &mut json);
            }
            _ => nested::write_cell(cell, &mut json),
        }
        Self::Json(json)
    }
}
