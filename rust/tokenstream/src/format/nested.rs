//! Parquet's lists and structs as JSON, the form in which they cross to a batch.

use std::fmt::Write;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};

use super::parquet::cell_at;
use crate::columns::Cell;

pub(crate) fn write_value(
    array: &ArrayRef,
    row: usize,
    json: &mut String,
) -> Result<(), &'static str> {
    let is_present = array.is_valid(row);
    if let Some(lists) = array.as_list_opt::<i32>().filter(|_| is_present) {
        let items = lists.value(row);
        json.push('[');
        for item in 0..items.len() {
            json.push_str(if item > 0 { "," } else { "" });
            write_value(&items, item, json)?;
        }
        json.push(']');
    } else if let Some(structs) = array.as_struct_opt().filter(|_| is_present) {
        json.push('{');
        for (position, field) in structs.fields().iter().enumerate() {
            json.push_str(if position > 0 { "," } else { "" });
            write_cell(&Cell::Text(field.name().into()), json);
            json.push(':');
            write_value(structs.column(position), row, json)?;
        }
        json.push('}');
    } else {
        write_cell(&cell_at(array, row)?, json);
    }
    Ok(())
}

/// An untyped cell is taken to be JSON already. Numbers that JSON lacks are spelled as in Python.
pub(crate) fn write_cell(cell: &Cell, json: &mut String) {
    let written = match cell {
        Cell::Null | Cell::Bytes(_) => json.write_str("null"),
        Cell::Untyped(text) => json.write_str(text),
        Cell::Text(text) => write!(json, "{}", serde_json::Value::from(&**text)),
        Cell::Bool(value) => write!(json, "{value}"),
        Cell::Int(value) => write!(json, "{value}"),
        Cell::Float(f64::INFINITY) => json.write_str("Infinity"),
        Cell::Float(f64::NEG_INFINITY) => json.write_str("-Infinity"),
        Cell::Float(value) => write!(json, "{value:?}"),
        Cell::Ints(values) => write!(json, "{values:?}"),
    };
    written.expect("a string can be written to");
}
