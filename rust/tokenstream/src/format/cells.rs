//! The rows of our copy of a parquet file: each cell is a tag, then its little-endian value.
//!
//! A [`Cell::Bytes`] holds a whole stored cell, tag included, which [`open_bytes`] takes apart.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Decimal128Type, Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type,
    Int64Type, UInt8Type, UInt16Type, UInt32Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef, ArrowPrimitiveType};
use arrow_schema::DataType;

use crate::columns::Cell;

const NULL: u8 = 0;
const BOOL: u8 = 1;
const INT: u8 = 2;
const FLOAT: u8 = 3;
const TEXT: u8 = 4;
const NARROW_INTS: u8 = 5;
const WIDE_INTS: u8 = 6;
const BYTES: u8 = 7;
const JSON: u8 = 8;
const MARKED_JSON: u8 = 9;

/// The value in `row`, as one of the types that `columns` can have.
pub(crate) fn at(array: &ArrayRef, row: usize) -> Result<Cell<'_>, &'static str> {
    Ok(match array.data_type() {
        DataType::Null => Cell::Null,
        _ if array.is_null(row) => Cell::Null,
        DataType::Boolean => Cell::Bool(array.as_boolean().value(row)),
        DataType::Utf8 => Cell::Text(array.as_string::<i32>().value(row).into()),
        DataType::Utf8View => Cell::Text(array.as_string_view().value(row).into()),
        DataType::Float16 => Cell::Float(array.as_primitive::<Float16Type>().value(row).into()),
        DataType::Float32 => Cell::Float(array.as_primitive::<Float32Type>().value(row).into()),
        DataType::Float64 => Cell::Float(array.as_primitive::<Float64Type>().value(row)),
        &DataType::Decimal128(_, scale) => {
            let unscaled = array.as_primitive::<Decimal128Type>().value(row);
            if scale == 0 && unscaled as f64 as i128 != unscaled {
                return Err("holds an integer that a float would round; objects= keeps it exact");
            }
            Cell::Float(unscaled as f64 / 10f64.powi(scale.into()))
        }
        DataType::List(_) => Cell::Ints(integers(&array.as_list::<i32>().value(row))?),
        other if other.is_integer() => Cell::Int(integers(&array.slice(row, 1))?[0]),
        _ => {
            let bytes = binary_at(array, row).ok_or("holds a type that cannot be read")?;
            Cell::Text(simdutf8::basic::from_utf8(bytes).map_err(|_| "is not valid UTF-8")?.into())
        }
    })
}

/// The integer in `cell`, if no float equals it.
pub(crate) fn rounded_by_float(cell: &Cell) -> Option<i64> {
    let integer = match cell {
        Cell::Int(integer) => *integer,
        Cell::Untyped(text) if text.len() > f64::DIGITS as usize => text.trim().parse().ok()?,
        _ => return None,
    };
    (integer as f64 as i128 != i128::from(integer)).then_some(integer)
}

pub(crate) fn binary_at(array: &ArrayRef, row: usize) -> Option<&[u8]> {
    match array.data_type() {
        DataType::Binary => Some(array.as_binary::<i32>().value(row)),
        DataType::BinaryView => Some(array.as_binary_view().value(row)),
        DataType::FixedSizeBinary(_) => Some(array.as_fixed_size_binary().value(row)),
        _ => None,
    }
}

fn integers(array: &ArrayRef) -> Result<Vec<i64>, &'static str> {
    fn widen<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &ArrayRef) -> Vec<i64> {
        array.as_primitive::<T>().values().iter().map(|&value| value.into()).collect()
    }
    Ok(match array.data_type() {
        _ if array.null_count() > 0 => return Err("has a null inside its list"),
        DataType::Int8 => widen::<Int8Type>(array),
        DataType::Int16 => widen::<Int16Type>(array),
        DataType::Int32 => widen::<Int32Type>(array),
        DataType::Int64 => widen::<Int64Type>(array),
        DataType::UInt8 => widen::<UInt8Type>(array),
        DataType::UInt16 => widen::<UInt16Type>(array),
        DataType::UInt32 => widen::<UInt32Type>(array),
        _ => {
            let values = array.as_primitive::<UInt64Type>().values().iter();
            let signed: Result<_, _> = values.map(|&value| i64::try_from(value)).collect();
            signed.map_err(|_| "holds a number beyond int64; objects= reads it")?
        }
    })
}

pub(crate) fn write(cell: &Cell, record: &mut Vec<u8>) {
    let mut begin = |tag: u8, value: &[u8]| {
        record.push(tag);
        record.extend_from_slice(value);
    };
    match cell {
        Cell::Null => begin(NULL, &[]),
        Cell::Bool(value) => begin(BOOL, &[u8::from(*value)]),
        Cell::Int(value) => begin(INT, &value.to_le_bytes()),
        Cell::Float(value) => begin(FLOAT, &value.to_le_bytes()),
        Cell::Text(text) => write_sized(TEXT, text.as_bytes(), record),
        Cell::Untyped(json) => write_sized(JSON, json.as_bytes(), record),
        Cell::Bytes(stored) => record.extend_from_slice(stored),
        Cell::Ints(values) if values.iter().all(|&value| i32::try_from(value).is_ok()) => {
            begin(NARROW_INTS, &(values.len() as u32 * 4).to_le_bytes());
            record.extend(values.iter().flat_map(|&value| (value as i32).to_le_bytes()));
        }
        Cell::Ints(values) => {
            begin(WIDE_INTS, &(values.len() as u32 * 8).to_le_bytes());
            record.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
    }
}

pub(crate) fn write_bytes(bytes: &[u8], record: &mut Vec<u8>) {
    write_sized(BYTES, bytes, record);
}

/// JSON with marks for the types that it lacks, and the bytes that those marks point into.
pub(crate) fn write_marked(json: &str, bytes: &[u8], record: &mut Vec<u8>) {
    write_sized(MARKED_JSON, json.as_bytes(), record);
    write_bytes(bytes, record);
}

/// The marked JSON, if there is any, and the bytes of the cell that `record` begins with.
pub(crate) fn open_bytes<'a>(record: &mut &'a [u8]) -> Option<(Option<&'a str>, &'a [u8])> {
    match take(record)? {
        [BYTES] => Some((None, take_sized(record)?)),
        [MARKED_JSON] => {
            let json = simdutf8::basic::from_utf8(take_sized(record)?).ok()?;
            (take(record)? == [BYTES]).then_some((Some(json), take_sized(record)?))
        }
        _ => None,
    }
}

fn write_sized(tag: u8, bytes: &[u8], record: &mut Vec<u8>) {
    record.push(tag);
    record.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
    record.extend_from_slice(bytes);
}

/// A row of `width` columns, of which `record` holds those at `stored`.
pub(crate) fn read<'a>(
    mut record: &'a [u8],
    stored: &[usize],
    width: usize,
) -> Option<Vec<Option<Cell<'a>>>> {
    let mut cells = vec![None; width];
    for &column in stored {
        let (start, record) = (record, &mut record);
        cells[column] = Some(match take(record)? {
            [NULL] => Cell::Null,
            [BOOL] => Cell::Bool(take(record)? == [1]),
            [INT] => Cell::Int(i64::from_le_bytes(take(record)?)),
            [FLOAT] => Cell::Float(f64::from_le_bytes(take(record)?)),
            [TEXT] => Cell::Text(simdutf8::basic::from_utf8(take_sized(record)?).ok()?.into()),
            [JSON] => Cell::Untyped(simdutf8::basic::from_utf8(take_sized(record)?).ok()?.into()),
            [BYTES | MARKED_JSON] => {
                *record = start;
                open_bytes(record)?;
                Cell::Bytes(&start[..start.len() - record.len()])
            }
            [NARROW_INTS] => {
                let values = take_sized(record)?.as_chunks().0.iter();
                Cell::Ints(values.map(|&bytes| i32::from_le_bytes(bytes).into()).collect())
            }
            [WIDE_INTS] => {
                let values = take_sized(record)?.as_chunks().0.iter();
                Cell::Ints(values.map(|&bytes| i64::from_le_bytes(bytes)).collect())
            }
            _ => return None,
        });
    }
    Some(cells)
}

fn take<const N: usize>(record: &mut &[u8]) -> Option<[u8; N]> {
    record.split_off(..N)?.try_into().ok()
}

fn take_sized<'a>(record: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u32::from_le_bytes(take(record)?);
    record.split_off(..len as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn fuzz_cells_come_back_and_cut_records_are_refused() {
        let mut random = Random::new(4);
        for _ in 0..random.rounds(5_000) {
            let number = random.below(usize::MAX) as i64 >> random.below(64);
            let cells = [
                Cell::Text(random.text("aé\0", 5).into()),
                Cell::Null,
                Cell::Bool(number > 0),
                Cell::Int(number),
                Cell::Float(number as f64 / 7.0),
                Cell::Ints(vec![number; random.below(3)]),
            ];
            let (mut record, stored) = (Vec::new(), [0, 1, 2, 3, 4, 5]);
            cells.iter().for_each(|cell| write(cell, &mut record));
            assert_eq!(read(&record, &stored, 6).unwrap(), cells.map(Some));
            assert_eq!(read(&record[..random.below(record.len())], &stored, 6), None);
        }
    }
}
