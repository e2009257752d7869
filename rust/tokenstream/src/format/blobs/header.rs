//! A parquet page's header, which is a struct in Thrift's compact encoding.

use std::collections::HashMap;
use std::io::{self, Read};

use super::{invalid, read_array, read_varint};

const MAX_DEPTH: usize = 8;
const PLAIN: i64 = 0;
const PLAIN_DICTIONARY: i64 = 2;
const RLE_DICTIONARY: i64 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PageKind {
    Data,
    DataV2 { level_bytes: u64 },
    Dictionary,
    Other,
}

pub(super) struct PageHeader {
    pub kind: PageKind,
    pub stored_bytes: u64,
    pub checksum: Option<u32>,
    /// Nulls included.
    pub values: u64,
    pub has_indices: bool,
    pub is_compressed: bool,
}

impl PageHeader {
    /// The paths are the field numbers of `parquet.thrift`.
    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut numbers = HashMap::new();
        read_struct(input, &[], &mut numbers)?;
        let get = |path: &[i64]| numbers.get(path).copied();
        let size = |path: &[i64]| {
            let size = get(path).and_then(|number| u32::try_from(number).ok());
            size.map(u64::from).ok_or_else(|| invalid("a page header lacks a size"))
        };
        let (kind, values, encoding) = match get(&[1]) {
            Some(0) => (PageKind::Data, size(&[5, 1])?, get(&[5, 2])),
            Some(2) => (PageKind::Dictionary, size(&[7, 1])?, Some(PLAIN)),
            Some(3) => {
                (PageKind::DataV2 { level_bytes: size(&[8, 5])? }, size(&[8, 1])?, get(&[8, 4]))
            }
            _ => (PageKind::Other, 0, Some(PLAIN)),
        };
        let has_indices = match encoding {
            Some(PLAIN) => false,
            Some(PLAIN_DICTIONARY | RLE_DICTIONARY) => true,
            _ => return Err(invalid("a page has an encoding that its column does not list")),
        };
        Ok(Self {
            kind,
            stored_bytes: size(&[3])?,
            checksum: get(&[4]).map(|checksum| checksum as u32),
            values,
            has_indices,
            is_compressed: get(&[8, 7]) != Some(0),
        })
    }
}

/// Collects the integers and booleans by their paths, and skips the statistics' strings.
fn read_struct(
    input: &mut impl Read,
    parent: &[i64],
    numbers: &mut HashMap<Vec<i64>, i64>,
) -> io::Result<()> {
    let mut field = 0i64;
    loop {
        let [tag] = read_array(input)?;
        field = match tag >> 4 {
            _ if tag == 0 => return Ok(()),
            0 => read_signed(input)?,
            step => field.wrapping_add(step.into()),
        };
        let path = [parent, &[field]].concat();
        match tag & 0xf {
            truth @ (1 | 2) => drop(numbers.insert(path, (truth == 1).into())),
            4..=6 => drop(numbers.insert(path, read_signed(input)?)),
            8 => {
                let len = read_varint(input)?;
                io::copy(&mut input.take(len), &mut io::sink())?;
            }
            12 if path.len() < MAX_DEPTH => read_struct(input, &path, numbers)?,
            _ => return Err(invalid("a page header has a field of an unknown type")),
        }
    }
}

fn read_signed(input: &mut impl Read) -> io::Result<i64> {
    read_varint(input).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}
