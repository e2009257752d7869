//! Tokenises the words that the lexicon lacks.

use std::sync::Arc;

use super::memo::Memo;
use super::merges::Piece;
use super::{Ragged, Tokenizer};

pub(super) struct Speller {
    tokenizer: Arc<Tokenizer>,
    pieces: Vec<Piece>,
    /// How many of the pieces are each word's; none if it needs the reference.
    piece_counts: Vec<usize>,
    memo: Memo,
}

impl Speller {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let (pieces, piece_counts, memo) = Default::default();
        Self { tokenizer, pieces, piece_counts, memo }
    }

    /// Adds the ids of each word to `spelt`.
    pub fn spell(&mut self, words: &[&str], spelt: &mut Ragged) -> tokenizers::Result<()> {
        self.pieces.clear();
        self.piece_counts.clear();
        if let Some(bpe) = &self.tokenizer.bpe {
            let split = |word: &&str| bpe.split(word, &self.tokenizer.reference, &mut self.pieces);
            self.piece_counts.extend(words.iter().map(split));
            bpe.merges.finish(&mut self.pieces);
        }
        let mut next = 0;
        for (at, word) in words.iter().enumerate() {
            match self.piece_counts.get(at) {
                Some(0) | None => self.ask_reference(word, &mut spelt.ids)?,
                Some(count) => {
                    self.pieces[next..][..*count].iter().for_each(|p| p.write(&mut spelt.ids));
                    next += count;
                }
            }
            spelt.end_row();
        }
        Ok(())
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
