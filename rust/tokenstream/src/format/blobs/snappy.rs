//! One raw Snappy block as a stream. The `snap` crate needs all of a block in memory.

use std::io::{self, BufRead, Read};

use super::{invalid, read_array, read_varint};

/// How far back a copy may reach. Google's compressor, and its ports, stay within 64 KiB.
const HISTORY: usize = 1 << 20;
const STEP: usize = 4 << 20;

pub(super) struct Snappy<R> {
    input: R,
    /// Earlier output, then output that has not been read from `at` on.
    window: Vec<u8>,
    at: usize,
    /// Of the whole block, once its first bytes have said; and of a literal that was cut off.
    block_left: Option<u64>,
    literal_left: usize,
}

impl<R: BufRead> Snappy<R> {
    pub fn new(input: R) -> Self {
        Self { input, window: Vec::new(), at: 0, block_left: None, literal_left: 0 }
    }

    fn refill(&mut self) -> io::Result<()> {
        let left = self.block_left.map_or_else(|| read_varint(&mut self.input), Ok)?;
        self.window.drain(..self.window.len().saturating_sub(HISTORY));
        self.at = self.window.len();
        let goal = self.at + left.min(STEP as u64) as usize;
        while self.window.len() < goal {
            if self.literal_left == 0 {
                self.read_element()?;
                continue;
            }
            let ready = self.input.fill_buf()?;
            let len = ready.len().min(self.literal_left);
            if len == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            self.window.extend_from_slice(&ready[..len]);
            self.input.consume(len);
            self.literal_left -= len;
        }
        let left = left.checked_sub((self.window.len() - self.at) as u64);
        self.block_left = Some(left.ok_or_else(|| invalid("Snappy data overruns its length"))?);
        Ok(())
    }

    /// Carries out a copy, or begins a literal.
    fn read_element(&mut self) -> io::Result<()> {
        let [tag] = read_array(&mut self.input)?;
        let upper = usize::from(tag >> 2);
        let (len, distance) = match tag & 3 {
            0 => {
                self.literal_left = 1 + if upper < 60 { upper } else { self.number(upper - 59)? };
                return Ok(());
            }
            1 => (4 + (upper & 7), (upper >> 3) << 8 | self.number(1)?),
            2 => (1 + upper, self.number(2)?),
            _ => (1 + upper, self.number(4)?),
        };
        let start = self.window.len().checked_sub(distance).filter(|_| distance > 0);
        let start = start.ok_or_else(|| invalid("a Snappy copy reaches too far back"))?;
        // A copy may overlap its own output, and then repeats it.
        let end = self.window.len() + len;
        while self.window.len() < end {
            let part = (end - self.window.len()).min(self.window.len() - start);
            self.window.extend_from_within(start..start + part);
        }
        Ok(())
    }

    fn number(&mut self, bytes: usize) -> io::Result<usize> {
        (0..bytes).try_fold(0, |number, place| {
            read_array(&mut self.input).map(|[byte]| number | usize::from(byte) << (8 * place))
        })
    }
}

impl<R: BufRead> Read for Snappy<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        if self.at == self.window.len() {
            self.refill()?;
        }
        let len = (&self.window[self.at..]).read(output)?;
        self.at += len;
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    fn decompress(block: &[u8]) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        Snappy::new(block).read_to_end(&mut output).map(|_| output)
    }

    fn compress(text: &str) -> Vec<u8> {
        snap::raw::Encoder::new().compress_vec(text.as_bytes()).unwrap()
    }

    #[test]
    fn a_block_larger_than_the_window_comes_back() {
        let mut random = Random::new(1);
        let mut text = String::new();
        while text.len() < 2 * STEP + HISTORY {
            text += &random.text("abcdefghijklmnopqrstuvwxyz", 400).repeat(1 + random.below(3));
        }
        assert!(decompress(&compress(&text)).unwrap() == text.as_bytes());
    }

    #[test]
    fn fuzz_damaged_blocks_agree_with_snap() {
        let mut random = Random::new(2);
        for _ in 0..random.rounds(20_000) {
            let mut block = compress(&random.text("aab", 120));
            let at = random.below(block.len());
            block[at] ^= random.below(3) as u8;
            let ours = decompress(&block);
            // Not the reverse: what follows the promised length is never looked at here.
            if let Ok(theirs) = snap::raw::Decoder::new().decompress_vec(&block) {
                assert_eq!(ours.unwrap(), theirs);
            }
        }
    }
}
