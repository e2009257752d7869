//! The rows of our copy of a parquet file: each cell is a tag, then its little-endian value.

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
        Cell::Bytes(bytes) => write_sized(BYTES, bytes, record),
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
        let record = &mut record;
        cells[column] = Some(match take(record)? {
            [NULL] => Cell::Null,
            [BOOL] => Cell::Bool(take(record)? == [1]),
            [INT] => Cell::Int(i64::from_le_bytes(take(record)?)),
            [FLOAT] => Cell::Float(f64::from_le_bytes(take(record)?)),
            [TEXT] => Cell::Text(simdutf8::basic::from_utf8(take_sized(record)?).ok()?.into()),
            [JSON] => Cell::Untyped(simdutf8::basic::from_utf8(take_sized(record)?).ok()?.into()),
            [BYTES] => Cell::Bytes(take_sized(record)?),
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
