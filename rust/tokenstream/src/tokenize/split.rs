//! The split patterns of byte-level tokenizers, written out for printable ASCII.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    Gpt2,
    /// SmolLM2: each digit stands alone.
    DigitsThenGpt2,
    /// Qwen and Llama 3, which differ in how many digits go together.
    Qwen {
        digits: usize,
    },
}

fn run(bytes: &[u8], belongs: fn(&u8) -> bool) -> usize {
    bytes.iter().take_while(|byte| belongs(byte)).count()
}

fn contraction(word: &[u8], any_case: bool) -> Option<usize> {
    let rest = word.strip_prefix(b"'")?;
    let begins = |ending: &&str| {
        let start = rest.get(..ending.len()).unwrap_or_default();
        start == ending.as_bytes() || any_case && start.eq_ignore_ascii_case(ending.as_bytes())
    };
    ["s", "t", "re", "ve", "m", "ll", "d"].into_iter().find(begins).map(|ending| 1 + ending.len())
}

impl Rule {
    /// The length of the first piece of `word`: one space at most, then visible characters.
    pub fn first_piece(self, word: &[u8]) -> usize {
        let is_qwen = matches!(self, Self::Qwen { .. });
        if let Some(len) = contraction(word, is_qwen) {
            return len;
        }
        let space = usize::from(word[0] == b' ');
        let rest = &word[space..];
        match (self, rest) {
            (_, [first, ..]) if first.is_ascii_alphabetic() => {
                space + run(rest, u8::is_ascii_alphabetic)
            }
            (Self::Gpt2, [b'0'..=b'9', ..]) => space + run(rest, u8::is_ascii_digit),
            (Self::Qwen { digits }, [b'0'..=b'9', ..]) if space == 0 => {
                digits.min(run(rest, u8::is_ascii_digit))
            }
            (_, [b'0'..=b'9', ..]) => 1,
            // One sign may lead a run of letters, as a space may.
            (Self::Qwen { .. }, [_, next, ..]) if space == 0 && next.is_ascii_alphabetic() => {
                1 + run(&rest[1..], u8::is_ascii_alphabetic)
            }
            _ => space + run(rest, u8::is_ascii_punctuation),
        }
    }
}
