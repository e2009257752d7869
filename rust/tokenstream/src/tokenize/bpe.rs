//! Byte-level BPE for the words that the lexicon lacks. Chinese has no spaces, so that is all of it.
//!
//! `tokenizers` spends most of its time on a word keeping track of offsets, which we do not need.

use std::borrow::Cow;
use std::sync::LazyLock;

use serde::Deserialize;
use unicode_normalization_alignments::is_nfc;

use super::classes::{CLASSES, Class, classify};
use super::merges::{MAX_PIECE, Merges, NONE, Piece};
use super::recipe::Recipe;
use super::split::Rule;

/// Bounds the memory that the pieces of one word take.
const MAX_WORD: usize = 1 << 15;
/// Merging a long piece takes quadratic time, so longer ones go to the reference.
const MAX_LONG_PIECE: usize = 1024;

/// Kinds of byte: one that the vocabulary lacks, and one that may begin an added token.
const LACKING: u8 = 1;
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
        let with_product = |(Text(left), Text(right)): &(Text, Text)| {
            Some([id(left)?, id(right)?, id(&[&**left, right].concat())?])
        };
        let merges: Vec<_> = pairs.iter().map(with_product).collect::<Option<_>>()?;

        let added: Vec<_> = recipe.added_tokens.iter().map(|token| token.content.clone()).collect();
        // Normalising changes added tokens too, into what we would not look for.
        if !added.iter().all(|token| is_nfc(token)) {
            return None;
        }
        let byte_ids =
            std::array::from_fn(|byte| id(&spelling(byte as u8).to_string()).unwrap_or(NONE));
        let kind = |byte: usize| {
            let begins = |token: &String| token.as_bytes().starts_with(&[byte as u8]);
            (LACKING * u8::from(byte_ids[byte] >= NONE))
                | (BEGINS_ADDED * u8::from(added.iter().any(begins)))
        };
        // Now, since a fork while a reader's thread was filling it would leave it locked.
        LazyLock::force(&CLASSES);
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
        classes: &mut Vec<Class>,
        pieces: &mut Vec<Piece>,
    ) -> usize {
        if !self.covers(word, classes) {
            return 0;
        }
        let before = pieces.len();
        while !word.is_empty() {
            let len = self.rule.first_piece(word, &classes[classes.len() - word.len()..]);
            let piece = &word.as_bytes()[..len];
            word = &word[len..];
            let spelt = || piece.iter().copied().map(spelling).collect::<String>();
            match self.ignore_merges.then(|| vocabulary_id(reference, &spelt())).flatten() {
                Some(id) => pieces.push(Piece::finished(&[id])),
                None if len <= MAX_PIECE => self.merges.begin(piece, pieces),
                None if len <= MAX_LONG_PIECE => {
                    pieces.extend(self.merges.alone(piece).chunks(MAX_PIECE).map(Piece::finished))
                }
                None => {
                    pieces.truncate(before);
                    break;
                }
            }
        }
        pieces.len() - before
    }

    /// Whether we can split `word` as the reference would. If so, `classes` are those of its bytes.
    fn covers(&self, word: &str, classes: &mut Vec<Class>) -> bool {
        let kinds = word.bytes().fold(0, |kinds, byte| kinds | self.byte_kinds[usize::from(byte)]);
        word.len() <= MAX_WORD
            && (!self.adds_space || word.starts_with(' '))
            && kinds & LACKING == 0
            && (kinds & BEGINS_ADDED == 0 || !self.added.iter().any(|token| word.contains(token)))
            && classify(word, classes)
    }
}

/// How byte-level vocabularies spell a byte. The invisible ones are numbered in order from U+0100.
fn spelling(byte: u8) -> char {
    let number = match byte {
        0..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 0x21,
        0xad => 0x43,
        _ => return char::from(byte),
    };
    char::from_u32(0x100 + u32::from(number)).expect("these are Latin letters")
}

/// The id of `token` in the model itself, added tokens aside.
fn vocabulary_id(reference: &tokenizers::Tokenizer, token: &str) -> Option<u32> {
    tokenizers::Model::token_to_id(reference.get_model(), token)
}
