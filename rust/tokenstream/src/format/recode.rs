//! Copies compressed or non-UTF-8 text into the cache as plain UTF-8, which can be read anywhere.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;
use memchr::memchr_iter;

use super::{ReadOptions, encoding};
use crate::cache::{Draft, Entry};
use crate::error::{Error, IoContext, Place, Result};
use crate::tasks::Watch;

pub(super) const SUFFIXES: [&str; 3] = ["gz", "zst", "zstd"];
const CHUNK: u64 = 1 << 18;
/// A copy may take this much of the cache, and `MAX_RATIO` more per byte of the file read so far.
/// Real text packs about 3 to 30 times.
const FREE_BYTES: u64 = 256 << 20;
const MAX_RATIO: u64 = 250;

/// Goes by content, since browsers unpack a download and keep its name, and tools do the reverse.
fn decompressor<'a>(file: &'a File, head: &[u8]) -> io::Result<Option<Box<dyn Read + 'a>>> {
    let input = BufReader::with_capacity(CHUNK as usize, file);
    Ok(match head {
        [0x1f, 0x8b, ..] => Some(Box::new(MultiGzDecoder::new(input))),
        // The second is a skippable frame, with which parallel compressors begin.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(input)?;
            decoder.window_log_max(31)?;
            Some(Box::new(decoder))
        }
        _ => None,
    })
}

fn encoding_of(path: &Path, head: &[u8], options: &ReadOptions) -> Result<&'static Encoding> {
    let unsupported = match head {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Some("UTF-32; save it as UTF-8"),
        [b'P', b'K', 3, 4, ..] => Some("a zip archive or a workbook; unpack it or save it as CSV"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Some("compressed with xz; use gzip or zstd"),
        _ => None,
    };
    if let Some(what) = unsupported {
        return Err(Error::data(path, Place::File, format!("the file is {what}")));
    }
    Ok(encoding::of(head, options.encoding.as_deref().map(encoding::named).transpose()?))
}

/// Appends the UTF-8 of `input`. What cannot be decoded becomes a byte that is never UTF-8, so the
/// scan reports or skips that row like any other badly encoded one. A decoding reader such as
/// `encoding_rs_io` would write U+FFFD, which sound files hold too.
fn decode(decoder: &mut Decoder, mut input: &[u8], last: bool, copy: &mut Draft) -> Result<()> {
    let mut output = [0; 1 << 14];
    loop {
        let (result, read, written) =
            decoder.decode_to_utf8_without_replacement(input, &mut output, last);
        copy.write(&output[..written])?;
        input = &input[read..];
        match result {
            DecoderResult::InputEmpty => return Ok(()),
            DecoderResult::OutputFull => {}
            DecoderResult::Malformed(..) => copy.write(&[0xff])?,
        }
    }
}

/// A plain copy of `file`, or `None` if the file is plain already.
pub(crate) fn plain_copy(
    path: &Path,
    mut file: &File,
    head: &[u8],
    options: &ReadOptions,
    entry: &Entry,
    watch: &Watch,
) -> Result<Option<Draft>> {
    let is_packed = |suffix| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(suffix));
    if head.len() < 4 && SUFFIXES.into_iter().any(is_packed) {
        return Err(Error::data(path, Place::File, "the compressed data is cut short"));
    }
    let mut input = match decompressor(file, head).reading(path)? {
        Some(decompressed) => decompressed,
        None if encoding_of(path, head, options)? == UTF_8 => return Ok(None),
        None => Box::new(file),
    };
    let size = file.metadata().reading(path)?.len();
    let mut copy = entry.draft("rows")?;
    let (mut chunk, mut decoder, mut line) = (Vec::new(), None, 1);
    for number in 0.. {
        chunk.clear();
        let outcome = input.by_ref().take(CHUNK).read_to_end(&mut chunk);
        line += memchr_iter(b'\n', &chunk).count() as u64;
        if let Err(error) = outcome {
            let cause = format!("the compressed data is cut short or damaged ({error})");
            return Err(Error::data(path, Place::Line(line), cause));
        }
        if number == 0 {
            let encoding = encoding_of(path, &chunk, options)?;
            decoder = (encoding != UTF_8).then(|| encoding.new_decoder_with_bom_removal());
        }
        match &mut decoder {
            Some(decoder) => decode(decoder, &chunk, chunk.is_empty(), &mut copy)?,
            None => copy.write(&chunk)?,
        }
        if chunk.is_empty() {
            break;
        }
        let done = file.stream_position().reading(path)?;
        if copy.len() > FREE_BYTES + MAX_RATIO * done {
            let cause = format!(
                "it unpacks to more than {MAX_RATIO} times its size, and could fill the cache's \
                 disk; if that is as it should be, unpack it yourself"
            );
            return Err(Error::data(path, Place::File, cause));
        }
        // Scanning the copy is the second half of the work.
        watch.report(done, size * 2)?;
    }
    Ok(Some(copy))
}
