//! Remembers the ids of words, so that most text is tokenised by look-up alone.
//!
//! A word runs from one cut to the next, leading space and punctuation included. Short words live
//! in a table with one cache line a bucket. A text is taken in two sweeps, the first of which asks
//! for every bucket, so the second rarely waits for memory.

use rustc_hash::FxHashMap;

const MAX_BUCKETS: u64 = 1 << 17;
/// Words are keyed by their bytes and length in one `u128`.
const KEY_BYTES: usize = 15;
const SLOT_IDS: usize = 5;
const ID_BITS: u32 = 24;
/// How much text one pair of sweeps covers.
const STRETCH_BYTES: usize = 1024;
const LONG_WORDS_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Default)]
struct Slot {
    /// Zero, which is no word's key, when the slot is free.
    key: u128,
    /// Up to five ids of 24 bits, then their count.
    ids: u128,
}

/// The newer word first.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket([Slot; 2]);

#[derive(Clone, Copy)]
struct Word {
    /// Zero for a word too long to have one.
    key: u128,
    bucket: usize,
    end: usize,
}

pub(super) struct WordCache {
    buckets: Vec<Bucket>,
    /// Words that do not fit a slot. Emptied when full.
    long_words: FxHashMap<Box<str>, Box<[u32]>>,
    long_words_bytes: usize,
    cuts: Vec<usize>,
    words: Vec<Word>,
}

impl WordCache {
    pub fn new(text_bytes: u64) -> Self {
        let buckets = (text_bytes / 16).next_power_of_two().min(MAX_BUCKETS);
        Self {
            buckets: vec![Bucket::default(); buckets as usize],
            long_words: FxHashMap::default(),
            long_words_bytes: 0,
            cuts: Vec::new(),
            words: Vec::new(),
        }
    }

    /// Appends the ids of `text`, perhaps stopping early once `ids` holds `enough`.
    pub fn encode<E>(
        &mut self,
        text: &str,
        enough: usize,
        ids: &mut Vec<u32>,
        afresh: impl Fn(&str, &mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut start = 0;
        for stretch in (0..text.len()).step_by(STRETCH_BYTES) {
            self.find_words(text, start, stretch);
            for at in 0..self.words.len() {
                if ids.len() >= enough {
                    return Ok(());
                }
                let word = self.words[at];
                let slots = &self.buckets[word.bucket].0;
                let slot = &slots[usize::from(slots[0].key != word.key)];
                if slot.key == word.key && word.key != 0 {
                    // Writing all five and dropping the surplus is quicker than a loop of unknown length.
                    let len = ids.len() + (slot.ids >> 120) as usize;
                    let id =
                        |n: usize| (slot.ids >> (n as u32 * ID_BITS)) as u32 & ((1 << ID_BITS) - 1);
                    ids.extend_from_slice(&std::array::from_fn::<_, SLOT_IDS, _>(id));
                    ids.truncate(len);
                } else {
                    self.learn(&text[start..word.end], word, ids, &afresh)?;
                }
                start = word.end;
            }
        }
        Ok(())
    }

    /// Lists the words from `start` on that end within the stretch at `stretch`.
    fn find_words(&mut self, text: &str, mut start: usize, stretch: usize) {
        let bytes = text.as_bytes();
        let stop = bytes.len().min(stretch + STRETCH_BYTES);
        self.cuts.clear();
        for (block, offset) in bytes[stretch..stop].chunks(64).zip((stretch..).step_by(64)) {
            let mut spaces = space_bits(block);
            while spaces != 0 {
                let space = offset + spaces.trailing_zeros() as usize;
                spaces &= spaces - 1;
                if space > 0
                    && (bytes[space - 1].is_ascii_graphic()
                        || text[..space].ends_with(char::is_alphanumeric))
                {
                    self.cuts.push(space);
                }
            }
        }
        if stop == bytes.len() {
            self.cuts.push(stop);
        }

        let buckets = &self.buckets[..];
        self.words.clear();
        self.words.extend(self.cuts.iter().map(|&end| {
            let key = key_of(&bytes[start..], end - start);
            let product = u128::from(key as u64 ^ 0x243f_6a88_85a3_08d3)
                * ((key >> 64) ^ 0x9e37_79b9_7f4a_7c15);
            let bucket = ((product >> 64) ^ product) as usize & (buckets.len() - 1);
            prefetch(&buckets[bucket]);
            start = end;
            Word { key, bucket, end }
        }));
    }

    #[inline(never)]
    fn learn<E>(
        &mut self,
        text: &str,
        word: Word,
        ids: &mut Vec<u32>,
        afresh: impl Fn(&str, &mut Vec<u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        if let Some(known) = self.long_words.get(text) {
            ids.extend_from_slice(known);
            return Ok(());
        }
        let before = ids.len();
        afresh(text, ids)?;
        let new = &ids[before..];
        if word.key != 0 && new.len() <= SLOT_IDS && new.iter().all(|id| id >> ID_BITS == 0) {
            let packed = new.iter().rev().fold(0, |packed, &id| packed << ID_BITS | u128::from(id));
            let slots = &mut self.buckets[word.bucket].0;
            *slots = [Slot { key: word.key, ids: packed | (new.len() as u128) << 120 }, slots[0]];
        } else if text.len() <= 256 {
            if self.long_words_bytes > LONG_WORDS_BYTES {
                self.long_words.clear();
                self.long_words_bytes = 0;
            }
            self.long_words_bytes += text.len() + 4 * new.len() + 64;
            self.long_words.insert(text.into(), new.into());
        }
        Ok(())
    }
}

/// The key of the first `len` bytes.
fn key_of(bytes: &[u8], len: usize) -> u128 {
    const MASKS: [u128; KEY_BYTES + 1] = {
        let (mut masks, mut len) = ([0; KEY_BYTES + 1], 0);
        while len <= KEY_BYTES {
            masks[len] = (1 << (8 * len)) - 1;
            len += 1;
        }
        masks
    };
    MASKS
        .get(len)
        .map_or(0, |mask| u128::from_le_bytes(padded(bytes)) & mask | (len as u128) << 120)
}

/// The first `N` bytes, with zeros for any that are lacking.
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    })
}

/// One bit for each space among up to 64 bytes, found eight at a time.
fn space_bits(block: &[u8]) -> u64 {
    const ONES: u64 = 0x0101_0101_0101_0101;
    padded::<64>(block).as_chunks().0.iter().rev().fold(0, |bits, &eight| {
        let x = u64::from_le_bytes(eight) ^ (ONES * 0x20);
        let zero_bytes = !(((x & (ONES * 0x7f)) + ONES * 0x7f) | x) & (ONES * 0x80);
        bits << 8 | (zero_bytes >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56
    })
}

#[cfg(target_arch = "x86_64")]
fn prefetch(bucket: &Bucket) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: a prefetch changes nothing that the program can see, and all x86-64 has SSE.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(bucket).cast()) };
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch(_: &Bucket) {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn fuzz_a_tiny_cache_returns_what_it_was_given() {
        // Each word's ids spell its bytes, so a whole text's ids must spell the text.
        let spell = |word: &str, ids: &mut Vec<u32>| -> Result<(), ()> {
            ids.extend(word.bytes().map(|byte| u32::from(byte) << (byte % 3 * 9)));
            Ok(())
        };
        let (mut random, mut cache) = (Random::new(5), WordCache::new(64));
        for _ in 0..random.rounds(2_000) {
            let text = random.text("ab\0é\n!   ", 3 * STRETCH_BYTES);
            let (mut ids, mut expected) = (Vec::new(), Vec::new());
            cache.encode(&text, usize::MAX, &mut ids, spell).unwrap();
            spell(&text, &mut expected).unwrap();
            assert_eq!(ids, expected, "{text:?}");
        }
    }
}
