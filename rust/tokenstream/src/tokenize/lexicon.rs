//! The ids of the words that any thread has met.
//!
//! A slot is written once and never changes, so reading takes no lock and sees no half-made
//! entry. Frequent words tend to come first, so a full table holds the ones worth having.

use std::hint::select_unpredictable;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::hints::{prefer_huge_pages, prefetch};

/// Of the table for short words, which then takes 64 MiB, and a quarter more for long ones.
const MAX_LINES: u64 = 1 << 20;
const ID_BITS: u32 = 24;
/// In the last part of a slot's key, which for a word holds its length.
const FREE: u64 = 0;
const BEING_WRITTEN: u64 = 1;

pub(super) struct Lexicon {
    pub short: Table<2, 2>,
    pub long: Table<4, 1>,
}

impl Lexicon {
    /// `text_bytes` is how much text there may be.
    pub fn new(text_bytes: u64) -> Self {
        let lines = Self::lines_for(text_bytes);
        Self { short: Table::new(lines), long: Table::new(lines.div_ceil(4)) }
    }

    pub fn suits(&self, text_bytes: u64) -> bool {
        self.short.lines.len() >= Self::lines_for(text_bytes)
    }

    fn lines_for(text_bytes: u64) -> usize {
        (text_bytes / 256).next_power_of_two().clamp(4, MAX_LINES) as usize
    }
}

/// A word of fewer than `8 * N` bytes, with its length in the last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key<const N: usize>([u64; N]);

impl<const N: usize> Key<N> {
    pub const MAX_BYTES: usize = 8 * N - 1;
    /// Of every word that is too long. No slot holds it.
    const NONE: Self = Self([u64::MAX; N]);

    /// The key of the first `len` of `bytes`, which are not empty.
    #[inline]
    pub fn of(bytes: &[u8], len: usize) -> Self {
        const MASKS: [[u8; 32]; 2] = [[u8::MAX; 32], [0; 32]];
        if len > Self::MAX_BYTES {
            return Self::NONE;
        }
        let parts = |bytes: &[u8]| -> [u64; N] {
            std::array::from_fn(|part| u64::from_le_bytes(bytes.as_chunks().0[part]))
        };
        let mut key = bytes.get(..8 * N).map_or_else(|| parts(&padded::<32>(bytes)), parts);
        for (part, mask) in key.iter_mut().zip(parts(&MASKS.as_flattened()[32 - len..][..8 * N])) {
            *part &= mask;
        }
        key[N - 1] |= (len as u64) << 56;
        Self(key)
    }

    #[inline]
    fn hash(self) -> usize {
        let fold = |hash: u64, &[low, high]: &[u64; 2]| {
            let product = u128::from(hash ^ low) * u128::from(high ^ 0x9e37_79b9_7f4a_7c15);
            ((product >> 64) ^ product) as u64
        };
        self.0.as_chunks().0.iter().fold(0x243f_6a88_85a3_08d3, fold) as usize
    }
}

/// The first `N` bytes, with zeros for any that are lacking.
#[inline]
pub(super) fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    })
}

/// Up to `2 * N` ids, with their count above the last.
#[derive(Clone, Copy)]
pub(super) struct Packed<const N: usize>([[u32; 2]; N]);

impl<const N: usize> Packed<N> {
    /// Stands for ids that do not fit.
    pub const TOO_MANY: Self = Self([[u32::MAX; 2]; N]);

    pub fn new(ids: &[u32]) -> Option<Self> {
        let mut packed = [[0; 2]; N];
        packed.as_flattened_mut().get_mut(..ids.len())?.copy_from_slice(ids);
        let fits = packed[N - 1][1] >> ID_BITS == 0;
        packed[N - 1][1] |= (ids.len() as u32) << ID_BITS;
        fits.then_some(Self(packed))
    }

    #[inline]
    pub fn len(self) -> usize {
        (self.0[N - 1][1] >> ID_BITS) as usize
    }

    /// The ids, and zeros after them.
    #[inline]
    pub fn ids(mut self) -> [[u32; 2]; N] {
        self.0[N - 1][1] &= (1 << ID_BITS) - 1;
        self.0
    }
}

struct Slot<const N: usize> {
    key: [AtomicU64; N],
    ids: [AtomicU64; N],
}

impl<const N: usize> Slot<N> {
    #[inline]
    fn holds(&self, key: Key<N>) -> bool {
        // The last part is written last, so the rest is whole if that matches.
        let last = self.key[N - 1].load(Acquire) ^ key.0[N - 1];
        (0..N - 1).fold(last, |odd, part| odd | self.key[part].load(Relaxed) ^ key.0[part]) == 0
    }
}

/// One line of the processor's cache.
#[repr(align(64))]
pub(super) struct Line<const N: usize, const SLOTS: usize>([Slot<N>; SLOTS]);

impl<const N: usize, const SLOTS: usize> Line<N, SLOTS> {
    /// Whether the word is known, and its ids if so. It does not branch on the answer.
    #[inline]
    pub fn get(&self, key: Key<N>) -> (bool, Packed<N>) {
        let slot = select_unpredictable(self.0[0].holds(key), &self.0[0], &self.0[SLOTS - 1]);
        let is_known = slot.holds(key);
        let halves = |part: usize| {
            let both = slot.ids[part].load(Relaxed);
            [both as u32, (both >> 32) as u32]
        };
        (is_known, Packed(std::array::from_fn(halves)))
    }

    /// Does nothing if the line is full.
    pub fn insert(&self, key: Key<N>, ids: Packed<N>) {
        let claim = |slot: &&Slot<N>| {
            let state = &slot.key[N - 1];
            state.load(Relaxed) == FREE
                && state.compare_exchange(FREE, BEING_WRITTEN, Relaxed, Relaxed).is_ok()
        };
        let is_new = key != Key::NONE && !self.0[0].holds(key);
        if let Some(slot) = self.0.iter().filter(|_| is_new).find(claim) {
            for (part, [low, high]) in ids.0.into_iter().enumerate() {
                slot.ids[part].store(u64::from(high) << 32 | u64::from(low), Relaxed);
                slot.key[part].store(key.0[part], Release);
            }
        }
    }
}

pub(super) struct Table<const N: usize, const SLOTS: usize> {
    /// A power of two of them.
    lines: Vec<Line<N, SLOTS>>,
}

impl<const N: usize, const SLOTS: usize> Table<N, SLOTS> {
    fn new(count: usize) -> Self {
        let free = || std::array::from_fn(|_| AtomicU64::new(FREE));
        let mut lines = Vec::with_capacity(count);
        prefer_huge_pages(lines.spare_capacity_mut());
        lines.resize_with(count, || {
            Line(std::array::from_fn(|_| Slot { key: free(), ids: free() }))
        });
        Self { lines }
    }

    /// The only line that could hold `key`, which starts on its way from memory.
    #[inline]
    pub fn line(&self, key: Key<N>) -> &Line<N, SLOTS> {
        let line = &self.lines[key.hash() & (self.lines.len() - 1)];
        prefetch(line);
        line
    }
}
