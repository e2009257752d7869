//! The global order: a pure function from a position in the stream to a kept row.
//!
//! Saved states are positions in this order, so any change to it needs a new state version.

use serde::Deserialize;

use crate::error::{Error, Result};

/// No position lies beyond this one.
const END: u128 = 1 << 62;

/// SplitMix64's finaliser: every input bit reaches every output bit.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Where a keyed permutation of `0..len` sends `index`, with no table.
///
/// A Feistel network permutes the next power of two; results past `len` go round again.
fn permute(index: u64, len: u64, key: u64) -> u64 {
    // Halves of under four bits give visibly uneven permutations.
    let bits = len.next_power_of_two().trailing_zeros().max(8);
    let (low_bits, high_bits) = (bits / 2, bits - bits / 2);
    let mut x = index;
    loop {
        let (mut high, mut low) = (x >> low_bits, x & ((1 << low_bits) - 1));
        for round in 0..3 {
            high ^= mix(key ^ (low << 3 | round)) >> (64 - high_bits);
            low ^= mix(key ^ (high << 3 | round | 4)) >> (64 - low_bits);
        }
        x = high << low_bits | low;
        if x < len {
            return x;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    Train,
    Holdout,
}

/// A run of the dataset's kept rows, and its share of a mixture.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Source {
    pub rows: u64,
    pub weight: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct OrderOptions {
    pub sources: Vec<Source>,
    pub shuffle: bool,
    pub seed: u64,
    pub holdout: u64,
    pub split: Split,
}

/// The rows that one cursor goes round.
#[derive(Debug)]
struct Pool {
    /// The rank of its first row among the rows of the split.
    first: u64,
    rows: u64,
    weight: u64,
    /// Its weight and that of all later pools.
    weight_onwards: u64,
}

impl Pool {
    /// How many of the first `positions` left by earlier pools fall to this one.
    fn takes(&self, positions: u64) -> u64 {
        let whole = u128::from(self.weight_onwards);
        ((u128::from(positions) * u128::from(self.weight) + whole / 2) / whole) as u64
    }

    /// The fewest positions of which this pool takes `own`, and leaves `later` to the later pools.
    /// It inverts [`Self::takes`].
    fn positions_for(&self, own: u128, later: u128) -> u128 {
        let (weight, whole) = (u128::from(self.weight), u128::from(self.weight_onwards));
        let to_take = (own.min(END) * whole).saturating_sub(whole / 2).div_ceil(weight);
        let to_leave =
            later.checked_sub(1).map_or(0, |n| (n * whole + whole / 2) / (whole - weight) + 1);
        to_take.max(to_leave).min(END)
    }
}

#[derive(Debug)]
pub struct Order {
    pools: Vec<Pool>,
    key: Option<u64>,
    split: Split,
    /// Ascending. For the training split, each is the number of training rows before a held one.
    held: Vec<u64>,
}

impl Order {
    pub fn new(options: &OrderOptions) -> Result<Self> {
        let total: u64 = options.sources.iter().map(|source| source.rows).sum();
        if options.holdout > total {
            let holdout = options.holdout;
            return Err(Error::Settings(format!("holdout={holdout}, but there are {total} rows")));
        }
        let mut held: Vec<_> = (0..options.holdout).map(|i| permute(i, total, mix(0))).collect();
        held.sort_unstable();

        let mut pools = Vec::new();
        if options.split == Split::Holdout {
            pools.push(Pool { first: 0, rows: options.holdout, weight: 1, weight_onwards: 1 });
        } else {
            let training_before = |row| row - held.partition_point(|&held| held < row) as u64;
            let mut weight_onwards = options.sources.iter().map(|source| source.weight).sum();
            let mut start = 0;
            for &Source { rows, weight } in &options.sources {
                let first = training_before(start);
                start += rows;
                pools.push(Pool {
                    first,
                    rows: training_before(start) - first,
                    weight,
                    weight_onwards,
                });
                weight_onwards -= weight;
            }
            held.iter_mut().zip(0..).for_each(|(row, earlier)| *row -= earlier);
        }
        if pools.is_empty() || pools.iter().any(|pool| pool.rows == 0 || pool.weight == 0) {
            let holdout = options.holdout;
            return Err(Error::Settings(format!("holdout={holdout} leaves a source no rows")));
        }
        let key = options.shuffle.then(|| mix(options.seed));
        Ok(Self { pools, key, split: options.split, held })
    }

    /// The number of distinct rows.
    pub fn rows(&self) -> u64 {
        self.pools.iter().map(|pool| pool.rows).sum()
    }

    /// The dataset's kept row at `position`.
    pub(crate) fn row(&self, mut position: u64) -> u64 {
        // Pools are interleaved evenly, so each one's cursor follows from the position alone.
        for (number, pool) in (0..).zip(&self.pools) {
            let cursor = pool.takes(position);
            if pool.takes(position + 1) == cursor {
                position -= cursor;
                continue;
            }
            let (epoch, index) = (cursor / pool.rows, cursor % pool.rows);
            let shuffled = |key| permute(index, pool.rows, mix(mix(key ^ number) ^ epoch));
            let rank = pool.first + self.key.map_or(index, shuffled);
            return match self.split {
                Split::Holdout => self.held[rank as usize],
                Split::Train => rank + self.held.partition_point(|&before| before <= rank) as u64,
            };
        }
        unreachable!("the last pool takes every position left to it")
    }

    /// How many times every source has been read through before `position`.
    pub fn epoch_at(&self, mut position: u64) -> u64 {
        let epochs = self.pools.iter().map(|pool| {
            let taken = pool.takes(position);
            position -= taken;
            taken / pool.rows
        });
        epochs.min().expect("an order has a pool")
    }

    /// Whether there are several sources, whose epochs may differ in length.
    pub(crate) fn is_mixture(&self) -> bool {
        self.pools.len() > 1
    }

    /// The first position of an epoch.
    pub fn start_of(&self, epoch: u64) -> u64 {
        let including = |later, pool: &Pool| {
            pool.positions_for(u128::from(epoch) * u128::from(pool.rows), later)
        };
        self.pools.iter().rfold(0, including) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_is_permuted() {
        for len in (1..70).chain([255, 256, 257, 1000, 4097]) {
            let mut images: Vec<_> = (0..len).map(|i| permute(i, len, mix(len))).collect();
            images.sort_unstable();
            assert!(images.into_iter().eq(0..len));
        }
    }

    #[test]
    fn an_epoch_starts_where_the_one_before_it_ends() {
        for seed in 0..2000 {
            let source = |n: u64| {
                let bits = mix(seed << 8 | n);
                Source { rows: 1 + bits % 50, weight: 1 + (bits >> 32 >> (seed % 32)) }
            };
            let (sources, split) = ((0..=seed % 5).map(source).collect(), Split::Train);
            let options = OrderOptions { sources, shuffle: false, seed, holdout: 0, split };
            let order = Order::new(&options).unwrap();
            assert_eq!(order.start_of(0), 0);
            for epoch in [1, 2, 3, 1000] {
                let start = order.start_of(epoch);
                assert_eq!([start - 1, start].map(|at| order.epoch_at(at)), [epoch - 1, epoch]);
            }
        }
    }

    #[test]
    fn all_orders_of_four_rows_are_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for key in 0..24_000 {
            *counts.entry([0, 1, 2, 3].map(|i| permute(i, 4, mix(key)))).or_insert(0.0) += 1.0;
        }
        let chi_square: f64 = counts.values().map(|n: &f64| (n - 1000.0).powi(2) / 1000.0).sum();
        assert_eq!(counts.len(), 24);
        assert!(chi_square < 49.7, "{chi_square} is past the 0.1% point for 23 degrees of freedom");
    }
}
