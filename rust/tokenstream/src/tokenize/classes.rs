//! The classes of character that byte-level split patterns tell apart.

use std::iter::once;
use std::sync::LazyLock;

use tokenizers::utils::SysRegex;
use unicode_normalization_alignments::char::canonical_combining_class;
use unicode_normalization_alignments::{IsNormalized, is_nfc_quick};

/// The first two planes, which hold every living script and the emoji.
const COVERED: usize = 0x2_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Letter,
    Digit,
    Space,
    Sign,
    /// Only the reference can say how a word with this character splits.
    Foreign,
}

/// By code point. The reference's own regex engine fills it, so that both know the same Unicode.
pub(super) static CLASSES: LazyLock<Vec<Class>> = LazyLock::new(|| {
    let all: String = (0..COVERED as u32).filter_map(char::from_u32).collect();
    let mut classes = vec![Class::Sign; COVERED];
    let patterns = [(r"\p{L}+", Class::Letter), (r"\p{N}+", Class::Digit), (r"\s+", Class::Space)];
    for (pattern, class) in patterns {
        for (start, end) in SysRegex::new(pattern).expect("it is valid").find_iter(&all) {
            all[start..end].chars().for_each(|character| classes[character as usize] = class);
        }
    }
    for character in all.chars().filter(|character| !character.is_ascii()) {
        let may_be_normalised = is_nfc_quick(once(character)) != IsNormalized::Yes
            || canonical_combining_class(character) != 0;
        let is_number = character.is_numeric() || classes[character as usize] == Class::Digit;
        // A long s is an s to a pattern that ignores case.
        if may_be_normalised || is_number || character == 'ſ' {
            classes[character as usize] = Class::Foreign;
        }
    }
    classes
});

/// Replaces `found` with the class of each byte's character, and says whether none is foreign.
pub(super) fn classify(word: &str, found: &mut Vec<Class>) -> bool {
    let classes = &**CLASSES;
    found.clear();
    if word.is_ascii() {
        found.extend(word.bytes().map(|byte| classes[usize::from(byte)]));
        return true;
    }
    word.chars().all(|character| {
        let class = classes.get(character as usize).copied().unwrap_or(Class::Foreign);
        (0..character.len_utf8()).for_each(|_| found.push(class));
        class != Class::Foreign
    })
}
