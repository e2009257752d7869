//! Byte-level BPE for short ASCII words, which are most of what a word cache misses.
//!
//! `tokenizers` spends most of its time on a word keeping track of offsets, which we do not need.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::recipe::Recipe;
use super::split::Rule;

/// Merging below takes quadratic time.
const MAX_WORD: usize = 64;
/// How byte-level vocabularies spell a space. Visible ASCII stands for itself.
const SPACE: &str = "Ġ";

/// A merge's rank in the high half and the id it makes in the low, so the least is the next.
type Merge = u64;
const NO_MERGE: Merge = Merge::MAX;

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

pub(super) struct ByteBpe {
    rule: Rule,
    adds_space: bool,
    /// A piece that is in the vocabulary is taken whole.
    ignore_merges: bool,
    /// `None` for a byte that is not in the vocabulary.
    byte_ids: [Option<u32>; 128],
    /// The first bytes of added tokens, which only the reference looks for.
    begins_added: [bool; 128],
    added: Vec<String>,
    merges: FxHashMap<u64, Merge>,
}

fn pair(left: u32, right: u32) -> u64 {
    u64::from(left) << 32 | u64::from(right)
}

impl ByteBpe {
    pub fn new(recipe: &Recipe, reference: &tokenizers::Tokenizer) -> Option<Self> {
        let (rule, adds_space) = recipe.byte_level_rule()?;
        let model = &recipe.model;
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        if affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
            return None;
        }
        let id = |token: &str| vocabulary_id(reference, token);

        // Newer files write a merge as a pair, and older ones as "left right".
        let json = model.merges?.get();
        let pairs: Vec<(Text, Text)> = serde_json::from_str(json).ok().or_else(|| {
            let lines: Vec<String> = serde_json::from_str(json).ok()?;
            let owned = |text: &str| Text(text.to_owned().into());
            lines
                .iter()
                .map(|line| line.split_once(' ').map(|(a, b)| (owned(a), owned(b))))
                .collect()
        })?;
        let mut merges = FxHashMap::default();
        for (rank, (Text(left), Text(right))) in (0..).zip(&pairs) {
            let merged = [&**left, right].concat();
            if merged.strip_prefix(SPACE).unwrap_or(&merged).is_ascii() {
                merges.insert(pair(id(left)?, id(right)?), pair(rank, id(&merged)?));
            }
        }

        let added: Vec<_> = recipe.added_tokens.iter().map(|token| token.content.clone()).collect();
        // Normalising can turn other characters into ASCII, in added tokens too.
        if added.iter().any(|token| token.contains(['\u{212a}', '\u{37e}', '\u{1fef}'])) {
            return None;
        }
        let spelling =
            |byte| if byte == 32 { SPACE.into() } else { char::from(byte as u8).to_string() };
        Some(Self {
            rule,
            adds_space,
            ignore_merges: model.ignore_merges == Some(true),
            byte_ids: std::array::from_fn(|byte| id(&spelling(byte))),
            begins_added: std::array::from_fn(|byte| {
                added.iter().any(|token| token.as_bytes().first() == Some(&(byte as u8)))
            }),
            added,
            merges,
        })
    }

    /// Appends the ids of `word`, or returns false if it needs the reference.
    pub fn encode(
        &self,
        mut word: &str,
        reference: &tokenizers::Tokenizer,
        ids: &mut Vec<u32>,
    ) -> bool {
        let is_covered = word.len() <= MAX_WORD
            && Rule::covers(word.as_bytes())
            && (!self.adds_space || word.starts_with(' '))
            && word.bytes().all(|byte| self.byte_ids[usize::from(byte)].is_some())
            && !(word.bytes().any(|byte| self.begins_added[usize::from(byte)])
                && self.added.iter().any(|token| word.contains(token)));
        while is_covered && !word.is_empty() {
            let piece;
            (piece, word) = word.split_at(self.rule.first_piece(word.as_bytes()));
            let whole =
                self.ignore_merges.then(|| vocabulary_id(reference, &piece.replace(' ', SPACE)));
            match whole.flatten() {
                Some(id) => ids.push(id),
                None => self.merge(piece.as_bytes(), ids),
            }
        }
        is_covered
    }

    fn merge(&self, piece: &[u8], ids: &mut Vec<u32>) {
        let lookup = |left, right| self.merges.get(&pair(left, right)).copied().unwrap_or(NO_MERGE);
        // `pending[i]` is the merge of symbols `i` and `i + 1`.
        let (mut symbols, mut pending, mut len) =
            ([0; MAX_WORD], [NO_MERGE; MAX_WORD], piece.len());
        for (symbol, &byte) in symbols.iter_mut().zip(piece) {
            *symbol = self.byte_ids[usize::from(byte)].unwrap_or_default();
        }
        for at in 1..len {
            pending[at - 1] = lookup(symbols[at - 1], symbols[at]);
        }
        while let Some((at, &merge)) =
            pending[..len - 1].iter().enumerate().min_by_key(|(_, merge)| **merge)
            && merge != NO_MERGE
        {
            symbols[at] = merge as u32;
            len -= 1;
            for later in at + 1..len {
                (symbols[later], pending[later]) = (symbols[later + 1], pending[later + 1]);
            }
            if at > 0 {
                pending[at - 1] = lookup(symbols[at - 1], symbols[at]);
            }
            if at + 1 < len {
                pending[at] = lookup(symbols[at], symbols[at + 1]);
            }
        }
        ids.extend_from_slice(&symbols[..len]);
    }
}

/// The id of `token` in the model itself, added tokens aside.
fn vocabulary_id(reference: &tokenizers::Tokenizer, token: &str) -> Option<u32> {
    tokenizers::Model::token_to_id(reference.get_model(), token)
}
