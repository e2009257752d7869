//! Tokenising. The `tokenizers` crate defines the result, and does whatever the faster paths in
//! front of it cannot prove that they would do identically.

mod bpe;
mod classes;
mod lexicon;
mod memo;
mod merges;
mod padding;
mod recipe;
mod speller;
mod split;
mod words;

use std::sync::{Arc, Mutex};

use tokenizers::{Encoding, Token};

use crate::error::{Error, Result, contain};
use bpe::ByteBpe;
use lexicon::Lexicon;
use padding::Specials;
pub use padding::{Padding, Side, Tokens};
use recipe::Recipe;
use speller::Speller;

/// The place in its batch of the text that failed, and why.
pub(crate) type RowFault = (usize, String);

pub struct Tokenizer {
    reference: tokenizers::Tokenizer,
    pub(crate) specials: Specials,
    pad_id: Option<u32>,
    /// A text's ids are those of its words, one after another.
    by_word: bool,
    bpe: Option<ByteBpe>,
    /// Outlives a stream's threads, so that the next epoch does not learn its words again.
    lexicon: Mutex<Option<Arc<Lexicon>>>,
}

impl Tokenizer {
    /// Reads the contents of a `tokenizer.json`. Its own padding and truncation are not applied.
    /// With `split_special_tokens`, one that is typed in a text is spelt out as any other word is.
    pub fn from_json(json: &[u8], split_special_tokens: bool) -> Result<Self> {
        let load = || -> tokenizers::Result<Self> {
            let mut reference = tokenizers::Tokenizer::from_bytes(json)?;
            let pad_id = reference.get_padding().map(|padding| padding.pad_id);
            reference.with_padding(None).with_truncation(None)?;
            reference.set_encode_special_tokens(split_special_tokens);
            let recipe: Recipe = serde_json::from_slice(json)?;
            if recipe.is_random() {
                return Err("its BPE dropout makes ids random; set dropout to null".into());
            }
            let by_word = recipe.tokenises_by_word();
            let bpe = by_word.then(|| ByteBpe::new(&recipe, &reference)).flatten();
            let (specials, lexicon) = (specials_of(&reference)?, Mutex::default());
            Ok(Self { specials, reference, pad_id, by_word, bpe, lexicon })
        };
        contain(load)
            .and_then(|loaded| loaded.map_err(|error| error.to_string()))
            .map_err(Error::Tokenizer)
    }

    /// The pad id that the file itself declares.
    pub fn pad_id(&self) -> Option<u32> {
        self.pad_id
    }

    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.reference.token_to_id(token)
    }

    /// How many ids `add_special_tokens` adds to each text.
    pub fn special_count(&self) -> usize {
        self.specials.before.len() + self.specials.after.len()
    }

    /// The first `limit` ids of each text, without special tokens, on the calling thread.
    pub fn encode(self: &Arc<Self>, texts: &[&str], limit: Option<usize>) -> Result<Ragged> {
        let text_bytes = texts.iter().map(|text| text.len() as u64).sum();
        let mut encoder = self.encoder(text_bytes);
        encoder.encode(texts.iter().copied(), limit).map_err(naming_text)?;
        Ok(encoder.encoded)
    }

    pub fn encode_padded(self: &Arc<Self>, texts: &[&str], padding: Padding) -> Result<Tokens> {
        self.pad(&self.encode(texts, padding.length)?, padding).map_err(naming_text)
    }

    /// `text_bytes` is how much text there may be, which sizes the lexicon.
    pub(crate) fn encoder(self: &Arc<Self>, text_bytes: u64) -> Encoder {
        let new = || Arc::new(Lexicon::new(text_bytes));
        // Waiting for the lock could take for ever, if a fork left its holder behind.
        let shared = || match self.lexicon.try_lock() {
            Ok(mut kept) => {
                kept.take_if(|lexicon| !lexicon.suits(text_bytes));
                kept.get_or_insert_with(new).clone()
            }
            Err(_) => new(),
        };
        let (speller, lexicon) = (Speller::new(self.clone()), self.by_word.then(shared));
        Encoder { speller, lexicon, encoded: Ragged::new() }
    }

    pub(crate) fn pad(&self, encoded: &Ragged, padding: Padding) -> Result<Tokens, RowFault> {
        padding.apply(encoded.rows(), &self.specials)
    }
}

fn naming_text((row, cause): RowFault) -> Error {
    Error::Tokenizer(format!("text {row}: {cause}"))
}

/// What the post-processor puts around a text, found by giving it a marked one.
fn specials_of(reference: &tokenizers::Tokenizer) -> tokenizers::Result<Specials> {
    let marked = Encoding::from_tokens(vec![Token::new(u32::MAX, "x".into(), (0, 1))], 0);
    let processed = reference.post_process(marked, None, true)?;
    match processed.get_ids().split(|&id| id == u32::MAX).collect::<Vec<_>>()[..] {
        [before, after] => Ok(Specials { before: before.into(), after: after.into() }),
        _ => Err("its template does not hold the text exactly once".into()),
    }
}

/// The ids of several texts; those of text `i` lie between offsets `i` and `i + 1`.
pub struct Ragged {
    pub ids: Vec<u32>,
    pub offsets: Vec<usize>,
}

impl Ragged {
    fn new() -> Self {
        Self { ids: Vec::new(), offsets: vec![0] }
    }

    fn clear(&mut self) {
        self.ids.clear();
        self.offsets.truncate(1);
    }

    fn end_row(&mut self) {
        self.offsets.push(self.ids.len());
    }

    fn open_row_len(&self) -> usize {
        self.ids.len() - self.offsets[self.offsets.len() - 1]
    }

    fn rows(&self) -> impl ExactSizeIterator<Item = &[u32]> + Clone {
        self.offsets.windows(2).map(|ends| &self.ids[ends[0]..ends[1]])
    }
}

/// One thread's tokenizer.
pub(crate) struct Encoder {
    speller: Speller,
    lexicon: Option<Arc<Lexicon>>,
    encoded: Ragged,
}

impl Encoder {
    pub fn encode<'a>(
        &mut self,
        texts: impl Iterator<Item = &'a str> + Clone,
        limit: Option<usize>,
    ) -> Result<&Ragged, RowFault> {
        let (Self { speller, lexicon, encoded }, limit) = (self, limit.unwrap_or(usize::MAX));
        encoded.clear();
        if let Some(lexicon) = lexicon {
            let spell = |new: &[&str], spelt: &mut Ragged| speller.spell(new, spelt);
            if words::encode(lexicon, texts.clone(), limit, encoded, spell).is_ok() {
                return Ok(encoded);
            }
            // A sweep spans several texts, so it cannot tell which has failed.
            encoded.clear();
        }
        for (row, text) in texts.enumerate() {
            let enough = encoded.ids.len().saturating_add(limit);
            let failure = |error| (row, format!("cannot tokenise: {error}"));
            speller.ask_reference(text, &mut encoded.ids).map_err(failure)?;
            encoded.ids.truncate(enough);
            encoded.end_row();
        }
        Ok(encoded)
    }
}
