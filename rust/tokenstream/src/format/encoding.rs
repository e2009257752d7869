//! The one rule for turning bytes into text, in data files, manifests and labels alike.

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::error::{Error, Result};

pub(super) fn named(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        let hint = "use a name such as \"cp1252\", \"gbk\" or \"shift_jis\"";
        Error::Settings(format!("unknown encoding {label:?}; {hint}"))
    })
}

/// The encoding of a file that begins with `head`: that of its byte-order mark, or else the
/// `given` one, or else UTF-8.
pub(crate) fn of(head: &[u8], given: Option<&'static Encoding>) -> &'static Encoding {
    // Our only guess: UTF-16 without a mark shows in the zero halves of its Latin letters.
    let zeros = |first| head.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count();
    let guess = || match (zeros(0), zeros(1)) {
        (even, odd) if odd > head.len() / 8 && even <= odd / 8 => UTF_16LE,
        (even, odd) if even > head.len() / 8 && odd <= even / 8 => UTF_16BE,
        _ => UTF_8,
    };
    Encoding::for_bom(head).map(|(marked, _)| marked).or(given).unwrap_or_else(guess)
}

/// The length of the byte-order marks that begin `line`. UTF-8 is read in place, so no decoder has
/// removed them, and files joined with `cat` have them in the middle.
pub(crate) fn marks(line: &[u8]) -> usize {
    let mark = "\u{feff}".as_bytes();
    line.chunks(mark.len()).take_while(|&bytes| bytes == mark).count() * mark.len()
}

pub(crate) fn unmarked(line: &str) -> &str {
    &line[marks(line.as_bytes())..]
}
