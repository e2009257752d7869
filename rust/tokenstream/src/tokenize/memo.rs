//! Remembers what the reference has answered, which is too slow to ask again.
//!
//! All answers share two buffers. Small allocations that outlive a batch would settle in the room
//! that batches free, and the allocator would have to find more and more for the next ones.

use std::ops::Range;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

const MAX_BYTES: usize = 3 << 20;
const MAX_WORD: usize = 256;

/// Where a word and its ids lie in the buffers.
type Place = [Range<u32>; 2];

/// Emptied when full.
#[derive(Default)]
pub(super) struct Memo {
    places: FxHashMap<u64, Place>,
    words: String,
    ids: Vec<u32>,
}

impl Memo {
    pub fn get(&self, word: &str) -> Option<&[u32]> {
        let place = self.places.get(&xxh3_64(word.as_bytes()))?;
        let [known, ids] = place.clone().map(|range| range.start as usize..range.end as usize);
        (self.words[known] == *word).then(|| &self.ids[ids])
    }

    pub fn insert(&mut self, word: &str, ids: &[u32]) {
        if word.len() > MAX_WORD {
            return;
        }
        if self.bytes() > MAX_BYTES {
            self.places.clear();
            self.words.clear();
            self.ids.clear();
        }
        let place = [(self.words.len(), word.len()), (self.ids.len(), ids.len())]
            .map(|(start, len)| start as u32..(start + len) as u32);
        self.places.insert(xxh3_64(word.as_bytes()), place);
        self.words.push_str(word);
        self.ids.extend_from_slice(ids);
    }

    fn bytes(&self) -> usize {
        self.places.len() * size_of::<(u64, Place)>() + self.words.len() + 4 * self.ids.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_memo_forgets_old_words_and_never_confuses_them() {
        let mut memo = Memo::default();
        let ids = |n: u32| vec![n; n as usize % 5];
        (0..200_000).for_each(|n| memo.insert(&format!("é{n}"), &ids(n)));
        let known = (0..200_000).filter_map(|n| Some((n, memo.get(&format!("é{n}"))?)));
        let known: Vec<_> = known.collect();
        assert!((1_000..100_000).contains(&known.len()));
        assert!(known.into_iter().all(|(n, found)| found == ids(n)));
    }
}
