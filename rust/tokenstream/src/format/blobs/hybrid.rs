//! Parquet's small integers: runs of one value, between groups of bit-packed ones.

use std::io::{self, Cursor, Read};

use super::{invalid, read_array, read_varint};

pub(super) struct Hybrid {
    input: Cursor<Vec<u8>>,
    width: u8,
    left: u64,
    /// `None` in a bit-packed group.
    repeated: Option<u32>,
    bits: u64,
    bit_count: u8,
}

impl Hybrid {
    pub fn new(bytes: Vec<u8>, width: u8) -> io::Result<Self> {
        if width > 32 {
            return Err(invalid("indices are wider than 32 bits"));
        }
        Ok(Self {
            input: Cursor::new(bytes),
            width,
            left: 0,
            repeated: None,
            bits: 0,
            bit_count: 0,
        })
    }

    pub fn next(&mut self) -> io::Result<u32> {
        while self.left == 0 {
            let header = read_varint(&mut self.input)?;
            (self.left, self.repeated) = if header & 1 == 1 {
                ((header >> 1).saturating_mul(8), None)
            } else {
                let mut value = [0; 4];
                self.input.read_exact(&mut value[..self.width.div_ceil(8).into()])?;
                (header >> 1, Some(u32::from_le_bytes(value)))
            };
        }
        self.left -= 1;
        if let Some(value) = self.repeated {
            return Ok(value);
        }
        while self.bit_count < self.width {
            let [byte] = read_array(&mut self.input)?;
            self.bits |= u64::from(byte) << self.bit_count;
            self.bit_count += 8;
        }
        let value = self.bits & ((1 << self.width) - 1);
        self.bits >>= self.width;
        self.bit_count -= self.width;
        Ok(value as u32)
    }
}
