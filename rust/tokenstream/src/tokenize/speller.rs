//! Tokenises the words that a thread's word cache lacks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::merges::Piece;
use super::{Ragged, Tokenizer};

const MEMO_BYTES: usize = 4 << 20;
const MAX_MEMO_WORD: usize = 256;

pub(super) struct Speller {
    tokenizer: Arc<Tokenizer>,
    pieces: Vec<Piece>,
    /// How many of the pieces are each word's; none if it needs the reference.
    piece_counts: Vec<usize>,
    /// What the reference has answered, which is too slow to ask again. Emptied when full.
    memo: FxHashMap<Box<str>, Box<[u32]>>,
    memo_bytes: usize,
}

impl Speller {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let (pieces, piece_counts, memo) = Default::default();
        Self { tokenizer, pieces, piece_counts, memo, memo_bytes: 0 }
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
        if word.len() <= MAX_MEMO_WORD {
            if self.memo_bytes > MEMO_BYTES {
                self.memo.clear();
                self.memo_bytes = 0;
            }
            self.memo_bytes += word.len() + 4 * encoding.len() + 64;
            self.memo.insert(word.into(), encoding.get_ids().into());
        }
        Ok(())
    }
}
