//! Parquet values of any type, in the form in which they cross to a batch.
//!
//! That is JSON. A type that JSON lacks is marked as `{"\u0000TYPE": [arguments]}`, and `_batch.py`
//! turns each mark into a Python value.

use std::fmt::{Arguments, Write};

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Decimal256Type, Time32MillisecondType, Time64MicrosecondType,
    Time64NanosecondType, TimestampMicrosecondType, TimestampMillisecondType,
    TimestampNanosecondType, UInt64Type,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType};
use arrow_schema::DataType;
use arrow_schema::TimeUnit::{Microsecond, Millisecond, Nanosecond};

use super::cells;
use crate::columns::Cell;

/// Appends the value in `row` to a stored row.
pub(crate) fn write_object(
    array: &ArrayRef,
    row: usize,
    record: &mut Vec<u8>,
) -> Result<(), &'static str> {
    if array.is_null(row) {
        cells::write(&Cell::Null, record);
    } else if let Some(bytes) = cells::binary_at(array, row) {
        cells::write_bytes(bytes, record);
    } else {
        let mut object = Writer::default();
        if object.write_compound(array, row)? {
            object.finish(record);
        } else {
            cells::write(&cells::at(array, row)?, record);
        }
    }
    Ok(())
}

#[derive(Default)]
struct Writer {
    json: String,
    bytes: Vec<u8>,
    has_marks: bool,
}

impl Writer {
    fn finish(self, record: &mut Vec<u8>) {
        if self.has_marks {
            cells::write_marked(&self.json, &self.bytes, record);
        } else {
            cells::write(&Cell::Untyped(self.json.into()), record);
        }
    }

    fn write(&mut self, array: &ArrayRef, row: usize) -> Result<(), &'static str> {
        if array.is_null(row) {
            self.json.push_str("null");
        } else if let Some(bytes) = cells::binary_at(array, row) {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(bytes);
            self.mark("bytes", format_args!("{start},{}", start + bytes.len()));
        } else if !self.write_compound(array, row)? {
            write_cell(&cells::at(array, row)?, &mut self.json);
        }
        Ok(())
    }

    /// Writes the value only if no plain cell holds it, and says whether it did.
    fn write_compound(&mut self, array: &ArrayRef, row: usize) -> Result<bool, &'static str> {
        match array.data_type() {
            DataType::List(_) => self.write_list(&array.as_list::<i32>().value(row))?,
            DataType::Struct(fields) => {
                self.json.push('{');
                for (position, field) in fields.iter().enumerate() {
                    self.json.push_str(if position > 0 { "," } else { "" });
                    write_cell(&Cell::Text(field.name().into()), &mut self.json);
                    self.json.push(':');
                    self.write(array.as_struct().column(position), row)?;
                }
                self.json.push('}');
            }
            DataType::Map(..) => {
                let entries = array.as_map().value(row);
                self.open_mark("map");
                self.write_list(entries.column(0))?;
                self.json.push(',');
                self.write_list(entries.column(1))?;
                self.json.push_str("]}");
            }
            DataType::Date32 => {
                self.mark("date", format_args!("{}", value::<Date32Type>(array, row)));
            }
            DataType::Time32(_) | DataType::Time64(_) => {
                self.mark("time", format_args!("{}", nanoseconds(array, row)?));
            }
            DataType::Timestamp(_, zone) => {
                let is_utc = zone.is_some();
                self.mark("timestamp", format_args!("{},{is_utc}", nanoseconds(array, row)?));
            }
            DataType::Decimal128(_, scale)
                if !fits_float(value::<Decimal128Type>(array, row), *scale) =>
            {
                let unscaled = value::<Decimal128Type>(array, row);
                self.mark("decimal", format_args!("{unscaled},{scale}"));
            }
            DataType::Decimal256(_, scale) => {
                let unscaled = value::<Decimal256Type>(array, row);
                self.mark("decimal", format_args!("{unscaled},{scale}"));
            }
            DataType::UInt64 if i64::try_from(value::<UInt64Type>(array, row)).is_err() => {
                self.json.push_str(&value::<UInt64Type>(array, row).to_string());
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn write_list(&mut self, items: &ArrayRef) -> Result<(), &'static str> {
        self.json.push('[');
        for item in 0..items.len() {
            self.json.push_str(if item > 0 { "," } else { "" });
            self.write(items, item)?;
        }
        self.json.push(']');
        Ok(())
    }

    fn open_mark(&mut self, name: &str) {
        self.has_marks = true;
        self.json.extend([r#"{"\u0000"#, name, r#"":["#]);
    }

    fn mark(&mut self, name: &str, arguments: Arguments) {
        self.open_mark(name);
        write!(self.json, "{arguments}]}}").expect("a string can be written to");
    }
}

fn value<T: ArrowPrimitiveType>(array: &ArrayRef, row: usize) -> T::Native {
    array.as_primitive::<T>().value(row)
}

fn nanoseconds(array: &ArrayRef, row: usize) -> Result<i128, &'static str> {
    let (count, unit) = match array.data_type() {
        DataType::Time32(Millisecond) => {
            (value::<Time32MillisecondType>(array, row).into(), 1_000_000)
        }
        DataType::Time64(Microsecond) => (value::<Time64MicrosecondType>(array, row), 1_000),
        DataType::Time64(Nanosecond) => (value::<Time64NanosecondType>(array, row), 1),
        DataType::Timestamp(Millisecond, _) => {
            (value::<TimestampMillisecondType>(array, row), 1_000_000)
        }
        DataType::Timestamp(Microsecond, _) => {
            (value::<TimestampMicrosecondType>(array, row), 1_000)
        }
        DataType::Timestamp(Nanosecond, _) => (value::<TimestampNanosecondType>(array, row), 1),
        _ => return Err("counts time in a unit that parquet does not have"),
    };
    Ok(i128::from(count) * unit)
}

/// Whether a float keeps all the digits of a decimal.
fn fits_float(unscaled: i128, scale: i8) -> bool {
    let digits = unscaled.unsigned_abs().to_string();
    let whole = digits.len().saturating_sub(scale as usize);
    match scale {
        0 => unscaled as f64 as i128 == unscaled,
        _ => digits.trim_end_matches('0').len().max(whole) <= f64::DIGITS as usize,
    }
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
