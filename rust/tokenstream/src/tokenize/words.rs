//! Remembers the ids of words, so that most text is tokenised by look-up alone.
//!
//! A word runs from one cut to the next, leading space and punctuation included. Short words live
//! in a table with one cache line a bucket. A stretch of text is taken in sweeps: ask for every
//! bucket, read them, spell all unknown words together, and write the ids. So no sweep waits long
//! for memory, or branches on whether a word was known.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::Ragged;
use crate::hints::{prefer_huge_pages, prefetch};

const MAX_BUCKETS: u64 = 1 << 18;
/// Words are keyed by their bytes and length in one `u128`.
const KEY_BYTES: usize = 15;
const SLOT_IDS: usize = 4;
const ID_BITS: usize = 24;
const STRETCH_BYTES: usize = 4096;
/// A generous guess, by which text that would be truncated is mostly left unread.
const BYTES_AN_ID: usize = 6;
/// One new word in this many displaces the first of its bucket, and the rest only the second.
/// Frequent words thus settle in first slots, where a long tail of rare ones seldom evicts them.
const PROMOTE_EVERY: usize = 16;

/// Up to four ids, with their count above the last.
#[derive(Clone, Copy, Default)]
struct Packed([u32; SLOT_IDS]);

impl Packed {
    const TOO_LONG: Self = Self([u32::MAX; SLOT_IDS]);

    fn new(ids: &[u32]) -> Self {
        let mut packed: [_; SLOT_IDS] = std::array::from_fn(|n| ids.get(n).copied().unwrap_or(0));
        if ids.len() > SLOT_IDS || packed[SLOT_IDS - 1] >> ID_BITS != 0 {
            return Self::TOO_LONG;
        }
        packed[SLOT_IDS - 1] |= (ids.len() as u32) << ID_BITS;
        Self(packed)
    }

    fn len(self) -> usize {
        (self.0[SLOT_IDS - 1] >> ID_BITS) as usize
    }

    fn ids(mut self) -> [u32; SLOT_IDS] {
        self.0[SLOT_IDS - 1] &= (1 << ID_BITS) - 1;
        self.0
    }
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// Zero, which is no word's key, when the slot is free.
    key: u128,
    ids: Packed,
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket([Slot; 2]);

/// The key of every word that is too long to have one of its own. No slot holds it.
const KEYLESS: u128 = u128::MAX;

pub(super) struct WordCache {
    buckets: Vec<Bucket>,
    learnt: usize,
    /// Word `i` of the stretch lies between cuts `i` and `i + 1`.
    cuts: Vec<usize>,
    words: Vec<Slot>,
    /// The numbers of the words that were not found, and their ids.
    unknown: Vec<usize>,
    spelt: Ragged,
}

impl WordCache {
    pub fn new(text_bytes: u64) -> Self {
        let count = (text_bytes / 64).next_power_of_two().min(MAX_BUCKETS) as usize;
        let mut buckets = Vec::with_capacity(count);
        prefer_huge_pages(buckets.spare_capacity_mut());
        buckets.resize(count, Bucket::default());
        let (cuts, words, unknown) = Default::default();
        Self { buckets, learnt: 0, cuts, words, unknown, spelt: Ragged::new() }
    }

    /// Appends the ids of `text`, perhaps stopping early once `ids` holds `enough`.
    pub fn encode<E>(
        &mut self,
        text: &str,
        enough: usize,
        ids: &mut Vec<u32>,
        mut spell: impl FnMut(&[&str], &mut Ragged) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut word_start, mut scanned) = (0, 0);
        while scanned < text.len() && ids.len() < enough {
            let wanted = (enough - ids.len()).saturating_mul(BYTES_AN_ID).clamp(64, STRETCH_BYTES);
            let stretch = scanned..text.len().min(scanned + wanted);
            scanned = stretch.end;
            self.find_cuts(text, word_start, stretch);
            word_start = self.cuts[self.cuts.len() - 1];
            self.look_up(text.as_bytes());
            let word = |&at: &usize| &text[self.cuts[at]..self.cuts[at + 1]];
            self.spelt.clear();
            spell(&self.unknown.iter().map(word).collect::<Vec<_>>(), &mut self.spelt)?;
            self.learn();
            self.write(ids);
        }
        Ok(())
    }

    /// Lists `word_start`, and then the end of each word that ends within `stretch`.
    fn find_cuts(&mut self, text: &str, word_start: usize, stretch: Range<usize>) {
        let bytes = text.as_bytes();
        self.cuts.clear();
        self.cuts.push(word_start);
        for (block, offset) in bytes[stretch.clone()].chunks(64).zip((stretch.start..).step_by(64))
        {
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
        if stretch.end == bytes.len() {
            self.cuts.push(stretch.end);
        }
    }

    fn look_up(&mut self, text: &[u8]) {
        let buckets = &self.buckets[..];
        self.words.clear();
        self.words.extend(self.cuts.windows(2).map(|ends| {
            let key = key_of(&text[ends[0]..], ends[1] - ends[0]);
            prefetch(&buckets[bucket_of(key, buckets.len())]);
            Slot { key, ids: Packed::default() }
        }));

        let mut count = 0;
        self.unknown.resize(self.words.len(), 0);
        for (at, word) in self.words.iter_mut().enumerate() {
            let [first, second] = &buckets[bucket_of(word.key, buckets.len())].0;
            let slot = select_unpredictable(first.key == word.key, first, second);
            word.ids = slot.ids;
            self.unknown[count] = at;
            count += usize::from(slot.key != word.key);
        }
        self.unknown.truncate(count);
    }

    fn learn(&mut self) {
        for (&at, ids) in self.unknown.iter().zip(self.spelt.rows()) {
            let word = &mut self.words[at];
            word.ids = Packed::new(ids);
            if word.key != KEYLESS && word.ids.len() <= SLOT_IDS {
                let bucket = bucket_of(word.key, self.buckets.len());
                let slots = &mut self.buckets[bucket].0;
                self.learnt += 1;
                let is_promoted = slots[0].key == 0 || self.learnt.is_multiple_of(PROMOTE_EVERY);
                *slots = if is_promoted { [*word, slots[0]] } else { [slots[0], *word] };
            }
        }
    }

    fn write(&self, ids: &mut Vec<u32>) {
        let mut too_long = self.spelt.rows().filter(|ids| Packed::new(ids).len() > SLOT_IDS);
        let mut len = ids.len();
        ids.resize(len + SLOT_IDS * self.words.len() + self.spelt.ids.len(), 0);
        let room = &mut ids[..];
        for word in &self.words {
            if word.ids.len() > SLOT_IDS {
                let spelt = too_long.next().expect("only unknown words are too long");
                room[len..len + spelt.len()].copy_from_slice(spelt);
                len += spelt.len();
            } else {
                // Writing all four and overwriting the surplus beats a loop of unknown length.
                room[len..len + SLOT_IDS].copy_from_slice(&word.ids.ids());
                len += word.ids.len();
            }
        }
        ids.truncate(len);
    }
}

/// `buckets` is a power of two.
fn bucket_of(key: u128, buckets: usize) -> usize {
    let (low, high) =
        (key as u64 ^ 0x243f_6a88_85a3_08d3, (key >> 64) as u64 ^ 0x9e37_79b9_7f4a_7c15);
    let product = u128::from(low) * u128::from(high);
    ((product >> 64) ^ product) as usize & (buckets - 1)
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
        .map_or(KEYLESS, |mask| u128::from_le_bytes(padded(bytes)) & mask | (len as u128) << 120)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn fuzz_a_tiny_cache_returns_what_it_was_given() {
        // Each word's ids spell its bytes, so a whole text's ids must spell the text.
        let id = |byte: u8| u32::from(byte) << (byte % 3 * 9);
        let spell = |words: &[&str], spelt: &mut Ragged| -> Result<(), ()> {
            for word in words {
                spelt.ids.extend(word.bytes().map(id));
                spelt.end_row();
            }
            Ok(())
        };
        let (mut random, mut cache) = (Random::new(5), WordCache::new(256));
        for _ in 0..random.rounds(500) {
            let text = random.text("ab\0é\n!   ", 3 * STRETCH_BYTES);
            let (mut ids, enough) = (Vec::new(), random.below(2 * text.len() + 1));
            cache.encode(&text, enough, &mut ids, spell).unwrap();
            ids.truncate(enough);
            assert!(ids.into_iter().eq(text.bytes().map(id).take(enough)), "{text:?}");
        }
    }
}
