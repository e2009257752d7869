//! The split patterns of byte-level tokenizers, written out.

use super::classes::Class::{self, Digit, Letter, Sign};

const BREAKS: [char; 2] = ['\r', '\n'];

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

fn contraction(word: &[u8], any_case: bool) -> Option<usize> {
    let rest = word.strip_prefix(b"'")?;
    let begins = |ending: &&str| {
        let start = rest.get(..ending.len()).unwrap_or_default();
        start == ending.as_bytes() || any_case && start.eq_ignore_ascii_case(ending.as_bytes())
    };
    ["s", "t", "re", "ve", "m", "ll", "d"].into_iter().find(begins).map(|ending| 1 + ending.len())
}

impl Rule {
    /// The length of the first piece of `word`, whose bytes have `classes`, none of them foreign.
    pub fn first_piece(self, word: &str, classes: &[Class]) -> usize {
        let is_qwen = matches!(self, Self::Qwen { .. });
        if let Some(len) = contraction(word.as_bytes(), is_qwen) {
            return len;
        }
        let run_from = |start: usize| {
            start + classes[start..].iter().take_while(|&&class| class == classes[start]).count()
        };
        let second = word.chars().next().map_or(0, char::len_utf8);
        let has_space = word.starts_with(' ');
        match (self, classes[0], classes.get(second)) {
            (_, Letter, _) | (Self::Gpt2, Digit, _) => run_from(0),
            (Self::DigitsThenGpt2, Digit, _) => 1,
            (Self::Qwen { digits }, Digit, _) => {
                classes.iter().take(digits).take_while(|&&class| class == Digit).count()
            }
            (_, _, Some(Letter)) if has_space || is_qwen && !word.starts_with(BREAKS) => {
                run_from(second)
            }
            (Self::Gpt2, _, Some(Digit)) if has_space => run_from(second),
            (_, Sign, _) => self.with_breaks(word, run_from(0)),
            (_, _, Some(Sign)) if has_space => self.with_breaks(word, run_from(second)),
            _ => {
                let end = run_from(0);
                self.of_spaces(&word[..end], classes.get(end))
            }
        }
    }

    /// Where a piece ends whose signs end at `end`.
    fn with_breaks(self, word: &str, end: usize) -> usize {
        match self {
            Self::Qwen { .. } => word.len() - word[end..].trim_start_matches(BREAKS).len(),
            _ => end,
        }
    }

    /// How much of a run of white space is one piece. Its last may have to lead the `next`.
    fn of_spaces(self, spaces: &str, next: Option<&Class>) -> usize {
        match (self, spaces.rfind(BREAKS), next) {
            (Self::Qwen { .. }, Some(last_break), _) => last_break + 1,
            (_, _, None) | (Self::DigitsThenGpt2, _, Some(Digit)) => spaces.len(),
            _ => spaces.char_indices().skip(1).last().map_or(spaces.len(), |(last, _)| last),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokenizers::utils::SysRegex;

    use super::*;
    use crate::testing::Random;
    use crate::tokenize::classes::classify;
    use crate::tokenize::recipe::{LLAMA_3, QWEN};

    const GPT_2: &str =
        r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

    #[test]
    fn fuzz_pieces_are_those_of_the_patterns() {
        let mut random = Random::new(9);
        let alphabet = "astRé猫''07!，😀\0   \t\r\n\u{a0}\u{3000}";
        let mut words: Vec<_> =
            (0..random.rounds(5000)).map(|_| random.text(alphabet, 12)).collect();
        words.extend(('\0'..='\u{1ffff}').map(|c| format!("a{c}!{c}1'{c}a  {c}")));
        let rules = [
            (Rule::Gpt2, GPT_2),
            (Rule::DigitsThenGpt2, GPT_2),
            (Rule::Qwen { digits: 1 }, QWEN),
            (Rule::Qwen { digits: 3 }, LLAMA_3),
        ];
        for (rule, pattern) in rules {
            let (pattern, mut classes) = (SysRegex::new(pattern).unwrap(), Vec::new());
            let stands_alone = |c: char| rule == Rule::DigitsThenGpt2 && c.is_numeric();
            for word in &words {
                if !classify(word, &mut classes) {
                    continue;
                }
                let parts = word.split_inclusive(stands_alone).flat_map(|part| {
                    let before = part.trim_end_matches(stands_alone);
                    [before, &part[before.len()..]]
                });
                let mut at = 0;
                for (start, end) in parts.flat_map(|part| pattern.find_iter(part)) {
                    let len = rule.first_piece(&word[at..], &classes[at..]);
                    assert_eq!(len, end - start, "{rule:?} at {at} of {word:?}");
                    at += len;
                }
            }
        }
    }
}
