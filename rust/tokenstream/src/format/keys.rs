//! The names of a text file's columns, which in JSON grow as rows bring new keys.
//!
//! Keys that differ only in case are one column, unless some row has both. Only the whole file can
//! tell, so a scan keeps each spelling apart, and joins them at its end.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::columns::folded;

/// Every row has a cell per key of the file, so rows that each bring new keys cost ever more.
const MAX_KEYS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Keys {
    pub names: Vec<String>,
    /// The folded names of which some row had two spellings.
    pub distinct: FxHashSet<String>,
    /// The spellings have been joined, so a new one means the column that it is like.
    is_joined: bool,
    exact: FxHashMap<String, usize>,
    alike: FxHashMap<String, usize>,
    /// For each name in the maps, the position of the first that is like it.
    firsts: Vec<usize>,
}

impl Keys {
    pub fn new(names: Vec<String>) -> Self {
        Self { names, ..Self::default() }
    }

    pub fn joined(names: Vec<String>) -> Self {
        Self { is_joined: true, ..Self::new(names) }
    }

    /// The column of `key`, which is added if it is new.
    pub fn position(&mut self, key: &str) -> Result<usize, String> {
        // The maps are filled on demand, since a file with a header never needs them.
        self.fill_maps();
        if let Some(&known) = self.exact.get(key) {
            return Ok(known);
        }
        if self.is_joined
            && let Some(&alike) = self.alike.get(&folded(key))
        {
            self.exact.insert(key.into(), alike);
            return Ok(alike);
        }
        self.names.push(key.into());
        self.fill_maps();
        self.check().map(|()| self.names.len() - 1)
    }

    pub fn check(&self) -> Result<(), String> {
        if self.firsts.len() <= MAX_KEYS {
            return Ok(());
        }
        Err(format!("the rows have more than {MAX_KEYS} different keys; nest those that vary"))
    }

    /// Notes the spellings that one row, with a cell per name, has side by side.
    pub fn observe<T>(&mut self, cells: &[Option<T>]) {
        if self.alike.len() == self.firsts.len() {
            return;
        }
        let mut seen = vec![false; self.firsts.len()];
        for (&first, _) in self.firsts.iter().zip(cells).filter(|(_, cell)| cell.is_some()) {
            if std::mem::replace(&mut seen[first], true) {
                self.distinct.insert(folded(&self.names[first]));
            }
        }
    }

    /// The column into which the one at `position` is to be joined, which may be itself.
    pub fn destination(&self, position: usize) -> usize {
        let first = self.firsts.get(position).copied().unwrap_or(position);
        let is_apart = first == position || self.distinct.contains(&folded(&self.names[first]));
        if is_apart { position } else { first }
    }

    fn fill_maps(&mut self) {
        for position in self.firsts.len()..self.names.len() {
            let name = &self.names[position];
            self.exact.insert(name.clone(), position);
            self.firsts.push(*self.alike.entry(folded(name)).or_insert(position));
        }
    }
}
