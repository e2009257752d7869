//! BPE's merges, applied to many short runs of bytes at once.
//!
//! Each merge of one word waits for the table look-ups of the last, so words take turns and their
//! waits overlap. A mispredicted branch would undo that, so a step has none: each pair has exactly
//! one place in a perfect hash table, and symbols never move.

use std::cmp::Reverse;
use std::hint::select_unpredictable;

use rustc_hash::FxHashMap;

use crate::hints::prefetch;

/// A piece's last place holds no symbol, and stands in for the missing neighbour at either end.
const PLACES: usize = u32::BITS as usize;
pub(super) const MAX_PIECE: usize = PLACES - 1;
/// Two ids and a rank share a `u64`.
const BITS: u32 = 21;
/// Neither an id nor a rank.
pub(super) const NONE: u32 = (1 << BITS) - 1;

/// A merge's rank above its place, so that the least is due. It is held as the bits of a positive
/// float, since every processor has a vector minimum for those.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Candidate(f32);

impl Candidate {
    const NONE: Self = Self::new(NONE, 0);

    const fn new(rank: u32, place: usize) -> Self {
        Self(f32::from_bits((1 << 30) + rank * PLACES as u32 + place as u32))
    }

    fn rank(self) -> usize {
        (self.0.to_bits() as usize / PLACES) & NONE as usize
    }

    fn place(self) -> usize {
        self.0.to_bits() as usize % PLACES
    }

    fn min(self, other: Self) -> Self {
        if self < other { self } else { other }
    }
}

/// A run of symbols, each at the place of its first byte.
pub(super) struct Piece {
    symbols: [u32; PLACES],
    /// The merge of each symbol with the next.
    candidates: [Candidate; PLACES],
    /// A bit for each place that holds a symbol.
    live: u32,
}

impl Piece {
    /// Up to `MAX_PIECE` ids that need no merging.
    #[inline]
    pub fn finished(ids: &[u32]) -> Self {
        let mut symbols = [NONE; PLACES];
        symbols[..ids.len()].copy_from_slice(ids);
        Self { symbols, candidates: [Candidate::NONE; PLACES], live: (1 << ids.len()) - 1 }
    }

    fn due(&self) -> Candidate {
        let mut least = self.candidates;
        for half in [16, 8, 4, 2, 1] {
            for at in 0..half {
                least[at] = least[at].min(least[at + half]);
            }
        }
        least[0]
    }

    /// Replaces the symbol at `place` and the next with `product`. Returns its two new pairs.
    fn merge(&mut self, place: usize, product: u32) -> [(usize, u64); 2] {
        let earlier = self.live & !(u32::MAX << place);
        let later = self.live & (u32::MAX - 1) << place;
        let before = MAX_PIECE.wrapping_sub(earlier.leading_zeros() as usize) % PLACES;
        let (absorbed, after) = (first(later), first(later & later.wrapping_sub(1)));
        self.live ^= 1 << absorbed;
        self.symbols[place] = product;
        self.candidates[absorbed] = Candidate::NONE;
        [(before, pair(self.symbols[before], product)), (place, pair(product, self.symbols[after]))]
    }

    pub fn write(&self, ids: &mut Vec<u32>) {
        let mut live = self.live;
        while live != 0 {
            ids.push(self.symbols[first(live)]);
            live &= live - 1;
        }
    }
}

/// The first of `places`, or the spare one.
fn first(places: u32) -> usize {
    (places | 1 << MAX_PIECE).trailing_zeros() as usize
}

pub(super) struct Merges {
    /// A pair above its rank.
    slots: Vec<u64>,
    /// For each group of pairs, the salt that gives them all free slots.
    salts: Vec<u16>,
    /// The id that each rank makes.
    products: Vec<u32>,
    byte_ids: [u32; 256],
    /// The rank of each pair of bytes.
    first_ranks: Vec<[u32; 256]>,
}

fn pair(left: u32, right: u32) -> u64 {
    u64::from(left) << BITS | u64::from(right)
}

/// Picks one of `len` by the high bits of `hash`.
fn pick(hash: u64, len: usize) -> usize {
    (((hash >> 32) * len as u64) >> 32) as usize
}

fn group_of(pair: u64, groups: usize) -> usize {
    pick(pair.wrapping_mul(0x9e37_79b9_7f4a_7c15), groups)
}

fn slot_of(pair: u64, salt: u16, slots: usize) -> usize {
    // No salt could move a product of zero.
    let spread = (pair + 1).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    pick(spread.wrapping_mul(2 * u64::from(salt) + 1), slots)
}

fn rank_in(slot: &u64, pair: u64) -> u32 {
    select_unpredictable(slot >> BITS == pair, *slot as u32 & NONE, NONE)
}

impl Merges {
    /// `merges` holds each one's left, right and product, first applied first.
    pub fn new(merges: &[[u32; 3]], byte_ids: [u32; 256]) -> Option<Self> {
        if merges.len() >= NONE as usize || merges.as_flattened().iter().any(|&id| id >= NONE) {
            return None;
        }
        let pairs = merges.iter().map(|&[left, right, _]| pair(left, right));
        let ranks: FxHashMap<u64, u64> = pairs.zip(0..).collect();
        let mut groups = vec![Vec::new(); ranks.len() / 3 + 1];
        let mut salts = vec![0; groups.len()];
        ranks.keys().for_each(|&pair| groups[group_of(pair, salts.len())].push(pair));

        // Large groups go first, while there is most room.
        groups.sort_unstable_by_key(|group| Reverse(group.len()));
        let (mut slots, mut places) = (vec![u64::MAX; ranks.len() * 5 / 4 + 16], Vec::new());
        for group in groups.iter().filter(|group| !group.is_empty()) {
            salts[group_of(group[0], groups.len())] = (0..u16::MAX).find(|&salt| {
                places.clear();
                group.iter().map(|&pair| slot_of(pair, salt, slots.len())).all(|place| {
                    let is_free = slots[place] == u64::MAX && !places.contains(&place);
                    places.push(place);
                    is_free
                })
            })?;
            for (pair, &place) in group.iter().zip(&places) {
                slots[place] = pair << BITS | ranks[pair];
            }
        }

        let products = merges.iter().map(|&[.., product]| product).collect();
        let mut table = Self { slots, salts, products, byte_ids, first_ranks: Vec::new() };
        table.first_ranks =
            byte_ids.map(|left| byte_ids.map(|right| table.rank(left, right))).into();
        Some(table)
    }

    /// The only slot that `pair` could be in.
    fn slot(&self, pair: u64) -> &u64 {
        let salt = self.salts[group_of(pair, self.salts.len())];
        &self.slots[slot_of(pair, salt, self.slots.len())]
    }

    fn rank(&self, left: u32, right: u32) -> u32 {
        rank_in(self.slot(pair(left, right)), pair(left, right))
    }

    /// The ids of a run that is too long for a `Piece`, by the plain algorithm.
    pub fn alone(&self, bytes: &[u8]) -> Vec<u32> {
        let mut ids: Vec<_> = bytes.iter().map(|&byte| self.byte_ids[usize::from(byte)]).collect();
        let first_rank = |pair: &[u8]| self.first_ranks[usize::from(pair[0])][usize::from(pair[1])];
        let mut ranks: Vec<_> = bytes.windows(2).map(first_rank).collect();
        while let Some(due) = ranks.iter().copied().min().filter(|&rank| rank < NONE) {
            let place = ranks.iter().position(|&rank| rank == due).expect("just found");
            ids[place] = self.products[due as usize];
            ids.remove(place + 1);
            ranks.remove(place);
            for at in place.saturating_sub(1)..ranks.len().min(place + 1) {
                ranks[at] = self.rank(ids[at], ids[at + 1]);
            }
        }
        ids
    }

    /// The unmerged symbols of 1 to `MAX_PIECE` bytes, all of which have ids.
    pub fn begin(&self, bytes: &[u8], pieces: &mut Vec<Piece>) {
        pieces.push(Piece::finished(&[self.byte_ids[usize::from(bytes[0])]]));
        let piece = pieces.last_mut().expect("just pushed");
        piece.live = (1 << bytes.len()) - 1;
        for (place, pair) in bytes.windows(2).enumerate() {
            let (left, right) = (usize::from(pair[0]), usize::from(pair[1]));
            piece.symbols[place + 1] = self.byte_ids[right];
            piece.candidates[place] = Candidate::new(self.first_ranks[left][right], place);
        }
    }

    /// Merges until no piece has a merge left.
    pub fn finish(&self, pieces: &mut [Piece]) {
        let mut turns: Vec<_> = (0..pieces.len()).map(|number| (number, Candidate::NONE)).collect();
        let mut new_pairs = Vec::with_capacity(turns.len());
        while !turns.is_empty() {
            let mut unfinished = 0;
            for at in 0..turns.len() {
                let (number, due) = (turns[at].0, pieces[turns[at].0].due());
                prefetch(self.products.as_ptr().wrapping_add(due.rank()));
                turns[unfinished] = (number, due);
                unfinished += usize::from(due < Candidate::NONE);
            }
            turns.truncate(unfinished);

            new_pairs.clear();
            for &(number, due) in &turns {
                let pairs = pieces[number].merge(due.place(), self.products[due.rank()]);
                let slots = [self.slot(pairs[0].1), self.slot(pairs[1].1)];
                slots.into_iter().for_each(|slot| prefetch(slot));
                new_pairs.push((number, pairs, slots));
            }
            for &(number, pairs, slots) in &new_pairs {
                for ((place, pair), slot) in pairs.into_iter().zip(slots) {
                    pieces[number].candidates[place] = Candidate::new(rank_in(slot, pair), place);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn fuzz_random_merges_agree_with_the_plain_algorithm() {
        let mut random = Random::new(8);
        for _ in 0..random.rounds(300) {
            let mut merges: Vec<[u32; 3]> = Vec::new();
            for product in 4..random.below(300) as u32 {
                let mut id = || {
                    let bound = 1 + random.below(product as usize);
                    random.below(bound) as u32
                };
                let (left, right) = (id(), id());
                if !merges.iter().any(|merge| merge[..2] == [left, right]) {
                    merges.push([left, right, product]);
                }
            }
            let table = Merges::new(&merges, std::array::from_fn(|byte| byte as u32)).unwrap();
            let piece: Vec<_> =
                (0..=random.below(MAX_PIECE)).map(|_| random.below(4) as u8).collect();

            let mut expected: Vec<_> = piece.iter().map(|&byte| u32::from(byte)).collect();
            while let Some((at, product)) = merges.iter().find_map(|merge| {
                Some((expected.windows(2).position(|pair| *pair == merge[..2])?, merge[2]))
            }) {
                expected.splice(at..at + 2, [product]);
            }
            let (mut pieces, mut ids) = (vec![Piece::finished(&[0])], Vec::new());
            table.begin(&piece, &mut pieces);
            table.finish(&mut pieces);
            pieces[1].write(&mut ids);
            assert_eq!(ids, expected, "{piece:?} under {merges:?}");
            assert_eq!(table.alone(&piece), expected);
        }
    }
}
