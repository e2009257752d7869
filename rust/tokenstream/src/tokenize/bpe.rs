//! Byte-level BPE for short ASCII words, which are most of what the lexicon lacks.
//!
//! `tokenizers` spends most of its time on a word keeping track of offsets, which we do not need.

use std::borrow::Cow;

use serde::Deserialize;

use super::merges::{MAX_PIECE, Merges, NONE, Piece};
use super::recipe::Recipe;
use super::split::Rule;

/// Bounds the memory that the pieces of one word take.
const MAX_WORD: usize = 1024;
/// How byte-level vocabularies spell a space. Visible ASCII stands for itself.
const SPACE: &str = "Ġ";

/// Kinds of byte: one that only the reference handles, and one that may begin an added token.
const FOREIGN: u8 = 1;
const BEGINS_ADDED: u8 = 2;

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

pub(super) struct ByteBpe {
    rule: Rule,
    adds_space: bool,
    /// A piece that is in the vocabulary is taken whole.
    ignore_merges: bool,
    byte_kinds: [u8; 256],
    added: Vec<String>,
    pub merges: Merges,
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
        let mut merges = Vec::new();
        for (Text(left), Text(right)) in &pairs {
            let merged = [&**left, right].concat();
            if merged.strip_prefix(SPACE).unwrap_or(&merged).is_ascii() {
                merges.push([id(left)?, id(right)?, id(&merged)?]);
            }
        }

        let added: Vec<_> = recipe.added_tokens.iter().map(|token| token.content.clone()).collect();
        // Normalising can turn other characters into ASCII, in added tokens too.
        if added.iter().any(|token| token.contains(['\u{212a}', '\u{37e}', '\u{1fef}'])) {
            return None;
        }
        let spelling =
            |byte| if byte == 32 { SPACE.into() } else { char::from(byte as u8).to_string() };
        let byte_ids = std::array::from_fn(|byte| id(&spelling(byte)).unwrap_or(NONE));
        let kind = |byte: usize| match byte as u8 {
            b'!'..=b'~' if byte_ids[byte] < NONE => {
                BEGINS_ADDED
                    * u8::from(added.iter().any(|token| token.starts_with(byte as u8 as char)))
            }
            _ => FOREIGN,
        };
        id(SPACE).filter(|&space| space < NONE)?;
        Some(Self {
            rule,
            adds_space,
            ignore_merges: model.ignore_merges == Some(true),
            byte_kinds: std::array::from_fn(kind),
            added,
            merges: Merges::new(&merges, byte_ids)?,
        })
    }

    /// Adds the pieces of `word`, yet to be merged, and counts them: none if it needs the reference.
    pub fn split(
        &self,
        mut word: &str,
        reference: &tokenizers::Tokenizer,
        pieces: &mut Vec<Piece>,
    ) -> usize {
        let visible = word.strip_prefix(' ').unwrap_or(word);
        let kinds =
            visible.bytes().fold(0, |kinds, byte| kinds | self.byte_kinds[usize::from(byte)]);
        let is_covered = (1..=MAX_WORD).contains(&visible.len())
            && (!self.adds_space || word.starts_with(' '))
            && kinds & FOREIGN == 0
            && (kinds & BEGINS_ADDED == 0 || !self.added.iter().any(|token| word.contains(token)));
        let before = pieces.len();
        while is_covered && !word.is_empty() {
            let piece;
            (piece, word) = word.split_at(self.rule.first_piece(word.as_bytes()));
            let whole =
                self.ignore_merges.then(|| vocabulary_id(reference, &piece.replace(' ', SPACE)));
            match whole.flatten() {
                Some(id) => pieces.push(Piece::whole(id)),
                None if piece.len() <= MAX_PIECE => self.merges.begin(piece.as_bytes(), pieces),
                None => {
                    pieces.truncate(before);
                    break;
                }
            }
        }
        pieces.len() - before
    }
}

/// The id of `token` in the model itself, added tokens aside.
fn vocabulary_id(reference: &tokenizers::Tokenizer, token: &str) -> Option<u32> {
    tokenizers::Model::token_to_id(reference.get_model(), token)
}
