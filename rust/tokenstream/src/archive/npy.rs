//! NumPy's array files, as far as they hold a matrix of integers.

/// A matrix in row-major order.
#[derive(Debug, PartialEq, Eq)]
pub struct Codes {
    pub rows: u32,
    pub columns: u32,
    pub values: Vec<i64>,
}

pub(super) fn parse(file: &[u8]) -> Result<Codes, String> {
    let (header, data) = split(file).ok_or("is not a NumPy array file")?;
    let malformed = || format!("has a header that cannot be read: {}", header.trim());
    let kind = field(header, "'descr'", '\'', '\'').ok_or_else(malformed)?;
    let shape = field(header, "'shape'", '(', ')').ok_or_else(malformed)?;
    let is_fortran = field(header, "'fortran_order'", ':', ',').ok_or_else(malformed)? == "True";

    let sizes = shape.split_terminator(',').map(|size| size.trim().parse());
    let Ok(&[rows @ 1..=u32::MAX, columns @ 1..=u32::MAX]) =
        sizes.collect::<Result<Vec<u32>, _>>().as_deref()
    else {
        return Err(format!("has the shape ({shape}); expected (codebooks, frames), neither 0"));
    };
    let values = integers(kind, data)
        .ok_or_else(|| format!("holds values of the type {kind:?}; expected integers"))?;
    let (height, width) = (rows as usize, columns as usize);
    if values.len() != height * width {
        return Err(format!("holds {} values, but its shape is ({shape})", values.len()));
    }
    let transposed = |at| values[at % width * height + at / width];
    let values = if is_fortran { (0..values.len()).map(transposed).collect() } else { values };
    Ok(Codes { rows, columns, values })
}

fn split(file: &[u8]) -> Option<(&str, &[u8])> {
    let (length, rest) = match file.strip_prefix(b"\x93NUMPY")?.split_first_chunk()? {
        ([1, _], rest) => {
            rest.split_first_chunk().map(|(n, rest)| (u16::from_le_bytes(*n).into(), rest))?
        }
        (_, rest) => rest.split_first_chunk().map(|(n, rest)| (u32::from_le_bytes(*n), rest))?,
    };
    let (header, data) = rest.split_at_checked(length as usize)?;
    Some((str::from_utf8(header).ok()?, data))
}

/// What stands between `open` and `close` after `key`, in a header that is a Python dictionary.
fn field<'a>(header: &'a str, key: &str, open: char, close: char) -> Option<&'a str> {
    Some(header.split_once(key)?.1.split_once(open)?.1.split_once(close)?.0.trim())
}

fn integers(kind: &str, data: &[u8]) -> Option<Vec<i64>> {
    macro_rules! read {
        ($type:ty) => {{
            let chunks = data.as_chunks().0.iter();
            if kind.starts_with('>') {
                chunks.map(|&bytes| <$type>::from_be_bytes(bytes).into()).collect()
            } else {
                chunks.map(|&bytes| <$type>::from_le_bytes(bytes).into()).collect()
            }
        }};
    }
    Some(match kind.get(1..)? {
        "i1" => read!(i8),
        "u1" => read!(u8),
        "i2" => read!(i16),
        "u2" => read!(u16),
        "i4" => read!(i32),
        "u4" => read!(u32),
        "i8" => read!(i64),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    fn file(order: &str) -> Vec<u8> {
        let header = format!("{{'descr': '<i2', 'fortran_order': {order}, 'shape': (2, 3), }}\n");
        let length = (header.len() as u16).to_le_bytes();
        let values = [1i16, 2, 3, 4, 5, -6].map(i16::to_le_bytes).concat();
        [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), &values].concat()
    }

    #[test]
    fn both_orders_become_row_major() {
        assert_eq!(parse(&file("False")).unwrap().values, [1, 2, 3, 4, 5, -6]);
        assert_eq!(parse(&file("True")).unwrap().values, [1, 3, 5, 2, 4, -6]);
    }

    #[test]
    fn fuzz_a_damaged_file_is_refused_or_has_its_shape() {
        let mut random = Random::new(7);
        for _ in 0..random.rounds(50_000) {
            let mut bytes = file("True");
            let at = random.below(bytes.len());
            bytes[at] = random.below(256) as u8;
            bytes.truncate(bytes.len() - random.below(2) * random.below(bytes.len()));
            if let Ok(codes) = parse(&bytes) {
                assert_eq!(codes.values.len(), (codes.rows * codes.columns) as usize);
            }
        }
    }
}
