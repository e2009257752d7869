//! Seeded inputs for the fuzz tests.

use crate::order::mix;

pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(mix(seed))
    }

    /// `usual`, times the `FUZZ_FACTOR` of a longer run.
    pub fn rounds(&self, usual: usize) -> usize {
        usual * std::env::var("FUZZ_FACTOR").map_or(1, |factor| factor.parse().unwrap())
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0 += 1;
        mix(self.0) as usize % bound
    }

    pub fn text(&mut self, alphabet: &str, longest: usize) -> String {
        let alphabet: Vec<_> = alphabet.chars().collect();
        (0..self.below(longest + 1)).map(|_| alphabet[self.below(alphabet.len())]).collect()
    }

    /// `text` as a CSV field: quoted where it must be, and sometimes where it need not.
    pub fn csv_field(&mut self, text: &str) -> String {
        if text.contains([',', '"', '\r', '\n']) || self.below(4) == 0 {
            format!("\"{}\"", text.replace('"', "\"\""))
        } else {
            text.into()
        }
    }
}
