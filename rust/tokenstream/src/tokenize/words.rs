//! Tokenises text word by word, mostly by look-up alone.
//!
//! A word runs from one cut to the next, leading space and punctuation included. Words are taken
//! in sweeps over several texts: ask for their lines of the lexicon, read them, spell all unknown
//! words together, and write the ids. So no sweep waits long for memory, or branches on whether a
//! word was known.

use std::ops::Range;

use super::Ragged;
use super::lexicon::{Key, Lexicon, Line, Packed, padded};

const STRETCH_BYTES: usize = 4096;
/// Enough for the unknown ones to overlap their waits, and few enough to stay in the cache.
const SWEEP_WORDS: usize = 1024;
/// A generous guess, by which text that would be truncated is mostly left unread.
const BYTES_AN_ID: usize = 6;
const SHORT_IDS: usize = 4;

/// Adds a row of ids for each of some words.
pub(super) trait Spell<E>: FnMut(&[&str], &mut Ragged) -> Result<(), E> {}
impl<E, F: FnMut(&[&str], &mut Ragged) -> Result<(), E>> Spell<E> for F {}

/// Adds the first `limit` ids of each text to `encoded`, as a row.
pub(super) fn encode<'a, E>(
    lexicon: &Lexicon,
    texts: impl Iterator<Item = &'a str>,
    limit: usize,
    encoded: &mut Ragged,
    mut spell: impl Spell<E>,
) -> Result<(), E> {
    let mut sweep = Sweep::new(lexicon, limit, encoded);
    for text in texts {
        let (mut word_start, mut scanned, mut wanted) = (0, 0, limit);
        while scanned < text.len() && wanted > 0 {
            let bytes = wanted.saturating_mul(BYTES_AN_ID).clamp(64, STRETCH_BYTES);
            let stretch = scanned..text.len().min(scanned + bytes);
            scanned = stretch.end;
            word_start = sweep.look_up(text, word_start, stretch);
            if scanned < text.len() {
                sweep.finish(&mut spell)?;
                wanted = limit.saturating_sub(sweep.encoded.open_row_len());
            }
        }
        sweep.row_ends.push(sweep.words.len());
        if sweep.words.len() >= SWEEP_WORDS {
            sweep.finish(&mut spell)?;
        }
    }
    sweep.finish(&mut spell)
}

struct Sweep<'a, 'b> {
    lexicon: &'a Lexicon,
    limit: usize,
    encoded: &'b mut Ragged,
    /// Word `i` of the last stretch lies between cuts `i` and `i + 1`, and has key and line `i`.
    cuts: Vec<usize>,
    keys: Vec<(Key<2>, &'a Line<2, 2>)>,
    missed: Vec<usize>,
    /// The ids of each word that is yet to be written, and after which words a text ends.
    words: Vec<Packed<2>>,
    row_ends: Vec<usize>,
    unknown: Vec<Unknown<'a>>,
    spelt: Ragged,
    /// The ids of the words that have too many to be packed.
    overflow: Ragged,
}

/// A word that is not among the short ones.
struct Unknown<'a> {
    number: usize,
    text: &'a str,
    short: (Key<2>, &'a Line<2, 2>),
    long: Option<(Key<4>, &'a Line<4, 1>)>,
}

impl<'a, 'b> Sweep<'a, 'b> {
    fn new(lexicon: &'a Lexicon, limit: usize, encoded: &'b mut Ragged) -> Self {
        let (cuts, keys, missed, words, row_ends, unknown) = Default::default();
        let (spelt, overflow) = (Ragged::new(), Ragged::new());
        Self {
            lexicon,
            limit,
            encoded,
            cuts,
            keys,
            missed,
            words,
            row_ends,
            unknown,
            spelt,
            overflow,
        }
    }

    /// Takes the words from `word_start` on that end within `stretch`, and returns where they end.
    fn look_up(&mut self, text: &'a str, word_start: usize, stretch: Range<usize>) -> usize {
        let Self { lexicon, cuts, keys, missed, words, .. } = self;
        find_cuts(text, word_start, stretch, cuts);
        keys.clear();
        keys.extend(cuts.windows(2).map(|ends| {
            let key = Key::of(&text.as_bytes()[ends[0]..], ends[1] - ends[0]);
            (key, lexicon.short.line(key))
        }));

        let (first, mut count) = (words.len(), 0);
        missed.resize(missed.len().max(keys.len()), 0);
        words.resize(first + keys.len(), Packed::TOO_MANY);
        for (at, (&(key, line), word)) in keys.iter().zip(&mut words[first..]).enumerate() {
            let is_known;
            (is_known, *word) = line.get(key);
            missed[count] = at;
            count += usize::from(!is_known);
        }

        self.unknown.extend(missed[..count].iter().map(|&at| {
            let (rest, len) = (&text[cuts[at]..], cuts[at + 1] - cuts[at]);
            let key = (len > Key::<2>::MAX_BYTES).then(|| Key::of(rest.as_bytes(), len));
            let long = key.map(|key| (key, lexicon.long.line(key)));
            Unknown { number: first + at, text: &rest[..len], short: keys[at], long }
        }));
        cuts[cuts.len() - 1]
    }

    fn finish<E>(&mut self, spell: &mut impl Spell<E>) -> Result<(), E> {
        let known_as_long = |word: &Unknown| {
            let (is_known, ids) = word.long.map(|(key, line)| line.get(key))?;
            is_known.then_some(ids)
        };
        let known: Vec<_> = self.unknown.iter().map(known_as_long).collect();
        let new = self.unknown.iter().zip(&known).filter(|(_, known)| known.is_none());
        self.spelt.clear();
        spell(&new.map(|(word, _)| word.text).collect::<Vec<_>>(), &mut self.spelt)?;
        self.learn(known);
        self.write();
        Ok(())
    }

    /// Gives each unknown word its ids: those `known` from the long words, or else those spelt.
    fn learn(&mut self, known: Vec<Option<Packed<4>>>) {
        let mut spelt = self.spelt.rows();
        self.overflow.clear();
        for (word, known) in self.unknown.drain(..).zip(known) {
            let known = known.map(|packed| (packed.ids(), packed.len()));
            let ids = match &known {
                Some((ids, len)) => &ids.as_flattened()[..*len],
                None => spelt.next().expect("every new word was spelt"),
            };
            let packed = Packed::new(ids);
            self.words[word.number] = packed.unwrap_or(Packed::TOO_MANY);
            match (word.long, word.short) {
                (Some((key, line)), _) => Packed::new(ids).map(|ids| line.insert(key, ids)),
                (None, (key, line)) => packed.map(|ids| line.insert(key, ids)),
            };
            if packed.is_none() {
                self.overflow.ids.extend_from_slice(ids);
                self.overflow.end_row();
            }
        }
    }

    fn write(&mut self) {
        let Ragged { ids, offsets } = self.encoded;
        let (mut overflow, mut len, mut first) = (self.overflow.rows(), ids.len(), 0);
        ids.resize(len + SHORT_IDS * self.words.len() + self.overflow.ids.len(), 0);
        for end in self.row_ends.drain(..).map(Some).chain([None]) {
            let (room, last) = (&mut ids[..], end.unwrap_or(self.words.len()));
            for word in &self.words[first..last] {
                if word.len() > SHORT_IDS {
                    let many = overflow.next().expect("only unknown words have too many");
                    room[len..len + many.len()].copy_from_slice(many);
                    len += many.len();
                } else {
                    // Writing all four and overwriting the surplus beats a loop of unknown length.
                    room[len..len + SHORT_IDS].copy_from_slice(word.ids().as_flattened());
                    len += word.len();
                }
            }
            if end.is_some() {
                len = len.min(offsets[offsets.len() - 1].saturating_add(self.limit));
                offsets.push(len);
            }
            first = last;
        }
        ids.truncate(len);
        self.words.clear();
    }
}

/// Lists `word_start`, and then the end of each word that ends within `stretch`: the spaces that
/// follow a letter, a digit or a visible ASCII sign.
fn find_cuts(text: &str, word_start: usize, stretch: Range<usize>, cuts: &mut Vec<usize>) {
    let (bytes, start) = (text.as_bytes(), stretch.start.max(1));
    cuts.clear();
    cuts.push(word_start);
    for offset in (start..stretch.end).step_by(64) {
        let (before, block) = (padded(&bytes[offset - 1..]), padded(&bytes[offset..stretch.end]));
        let mut spaces = bits_where(&block, |byte| byte == b' ');
        let mut doubtful = spaces & !bits_where(&before, |byte| byte.is_ascii_graphic());
        while doubtful != 0 {
            let at = doubtful.trailing_zeros();
            doubtful &= doubtful - 1;
            spaces ^=
                u64::from(!text[..offset + at as usize].ends_with(char::is_alphanumeric)) << at;
        }
        // As with ids, writing too many costs less than a loop of unknown length.
        let count = cuts.len() + spaces.count_ones() as usize;
        while cuts.len() < count {
            cuts.extend(std::array::from_fn::<_, 12, _>(|_| {
                let space = offset + spaces.trailing_zeros() as usize;
                spaces &= spaces.wrapping_sub(1);
                space
            }));
        }
        cuts.truncate(count);
    }
    if stretch.end == bytes.len() {
        cuts.push(stretch.end);
    }
}

/// One bit for each byte that passes. The compiler does the tests sixteen at a time.
#[inline]
fn bits_where(block: &[u8; 64], passes: impl Fn(u8) -> bool) -> u64 {
    let flags = block.map(|byte| u8::from(passes(byte)));
    let gather = |eight| u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |bits, &eight| bits << 8 | gather(eight))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn fuzz_threads_that_share_a_lexicon_get_what_it_was_given() {
        // Each word's ids spell its bytes, so a whole text's ids must spell the text.
        let ids_of = |text: &str| -> Vec<u32> {
            let id = |byte: u8| u32::from(byte) << (byte % 3 * 9);
            text.bytes().filter(|&byte| byte != b'c').map(id).collect()
        };
        let spell = |words: &[&str], spelt: &mut Ragged| -> Result<(), ()> {
            for word in words {
                spelt.ids.extend(ids_of(word));
                spelt.end_row();
            }
            Ok(())
        };
        let fuzz = |lexicon, seed| {
            let mut random = Random::new(seed);
            for round in 0..random.rounds(150) {
                let alphabet = ["ab\0é\n!   ", "ccccccccccccccccccccab "][round % 2];
                let most = [40, 3 * STRETCH_BYTES][usize::from(round % 3 == 0)];
                let texts: Vec<_> = (0..9).map(|_| random.text(alphabet, most)).collect();
                let (mut encoded, limit) = (Ragged::new(), random.below(2 * most));
                encode(lexicon, texts.iter().map(|text| &**text), limit, &mut encoded, spell)
                    .unwrap();
                assert_eq!(encoded.rows().len(), texts.len());
                for (text, row) in texts.iter().zip(encoded.rows()) {
                    assert!(
                        row.iter().copied().eq(ids_of(text).into_iter().take(limit)),
                        "{text:?}"
                    );
                }
            }
        };
        for lexicon in &[Lexicon::new(0), Lexicon::new(1 << 22)] {
            std::thread::scope(|scope| {
                scope.spawn(|| fuzz(lexicon, 4));
                fuzz(lexicon, 5);
            });
        }
    }
}
