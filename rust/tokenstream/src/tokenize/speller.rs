//! Tokenises the words that the lexicon lacks.

use std::sync::Arc;

use super::classes::Class;
use super::memo::Memo;
use super::merges::Piece;
use super::{Ragged, Tokenizer};

/// Enough for their waits to overlap, and few enough to stay in the cache.
const PIECES_AT_ONCE: usize = 512;

pub(super) struct Speller {
    tokenizer: Arc<Tokenizer>,
    classes: Vec<Class>,
    pieces: Vec<Piece>,
    /// How many of the pieces are each word's; none if it needs the reference.
    piece_counts: Vec<usize>,
    memo: Memo,
}

impl Speller {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let (classes, pieces, piece_counts, memo) = Default::default();
        Self { tokenizer, classes, pieces, piece_counts, memo }
    }

    /// Adds the ids of each word to `spelt`.
    pub fn spell(&mut self, mut words: &[&str], spelt: &mut Ragged) -> tokenizers::Result<()> {
        while !words.is_empty() {
            self.merge_some(words);
            let (some, mut next) = (self.piece_counts.len(), 0);
            for (at, word) in words[..some].iter().enumerate() {
                match self.piece_counts[at] {
                    0 => self.ask_reference(word, &mut spelt.ids)?,
                    count => {
                        self.pieces[next..][..count].iter().for_each(|p| p.write(&mut spelt.ids));
                        next += count;
                    }
                }
                spelt.end_row();
            }
            words = &words[some..];
        }
        Ok(())
    }

    /// Fills `pieces` and `piece_counts` for the first few of `words`.
    fn merge_some(&mut self, words: &[&str]) {
        let Self { tokenizer, classes, pieces, piece_counts, .. } = self;
        pieces.clear();
        piece_counts.clear();
        let Some(bpe) = &tokenizer.bpe else { return piece_counts.resize(words.len(), 0) };
        for word in words {
            piece_counts.push(bpe.split(word, &tokenizer.reference, classes, pieces));
            if pieces.len() >= PIECES_AT_ONCE {
                break;
            }
        }
        bpe.merges.finish(pieces);
    }

    pub fn ask_reference(&mut self, word: &str, ids: &mut Vec<u32>) -> tokenizers::Result<()> {
        if let Some(known) = self.memo.get(word) {
            ids.extend_from_slice(known);
            return Ok(());
        }
        let encoding = self.tokenizer.reference.encode_fast(word, false)?;
        ids.extend_from_slice(encoding.get_ids());
        self.memo.insert(word, encoding.get_ids());
        Ok(())
    }
}
