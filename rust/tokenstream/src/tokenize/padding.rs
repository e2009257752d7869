//! Lays rows of ids out as one rectangle, or end to end.

use serde::Deserialize;

use super::RowFault;

/// The most padding that one long row may force on its batch: 1 GiB, with the mask.
const MAX_PADDING: usize = 1 << 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Left,
    Right,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Padding {
    /// `None` pads to the longest row of each batch. Longer rows keep their first ids, and their
    /// special tokens, which must fit.
    pub length: Option<usize>,
    pub side: Side,
    pub pad_id: i64,
    pub add_special_tokens: bool,
    /// With it, rows are not padded, but joined, each ending with this id.
    pub eos_id: Option<i64>,
}

pub enum Tokens {
    /// Row-major ids and mask, `width` to a row.
    Padded { ids: Vec<i64>, mask: Vec<i64>, rows: usize, width: usize },
    /// The ids of row `i` lie between offsets `i` and `i + 1`.
    Joined { ids: Vec<i64>, offsets: Vec<i64> },
}

#[derive(Default)]
pub(crate) struct Specials {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
}

impl Padding {
    pub(crate) fn apply<'a, Id: Copy + Into<i64> + 'a>(
        &self,
        rows: impl ExactSizeIterator<Item = &'a [Id]> + Clone,
        specials: &Specials,
    ) -> Result<Tokens, RowFault> {
        let (before, after): (&[u32], &[u32]) =
            if self.add_special_tokens { (&specials.before, &specials.after) } else { (&[], &[]) };
        let append = |ids: &mut Vec<i64>, row: &[Id]| {
            ids.extend(before.iter().map(|&id| i64::from(id)));
            ids.extend(row.iter().map(|&id| id.into()));
            ids.extend(after.iter().map(|&id| i64::from(id)));
        };
        if let Some(eos_id) = self.eos_id {
            let (mut ids, mut offsets) = (Vec::new(), vec![0]);
            for row in rows {
                let start = ids.len();
                append(&mut ids, row);
                if ids[start..].last() != Some(&eos_id) {
                    ids.push(eos_id);
                }
                offsets.push(ids.len() as i64);
            }
            return Ok(Tokens::Joined { ids, offsets });
        }
        let added = before.len() + after.len();
        let longest = || rows.clone().map(|row| row.len() + added).max().unwrap_or(0);
        let (width, count) = (self.length.unwrap_or_else(longest), rows.len());
        if self.length.is_none() {
            check_padding(rows.clone().map(<[Id]>::len), width - added.min(width))?;
        }
        let (mut ids, mut mask) =
            (Vec::with_capacity(count * width), Vec::with_capacity(count * width));
        for row in rows {
            let row = &row[..row.len().min(width - added)];
            let end = ids.len() + width;
            if self.side == Side::Left {
                ids.resize(end - row.len() - added, self.pad_id);
                mask.resize(ids.len(), 0);
            }
            append(&mut ids, row);
            mask.resize(ids.len(), 1);
            ids.resize(end, self.pad_id);
            mask.resize(end, 0);
        }
        Ok(Tokens::Padded { ids, mask, rows: count, width })
    }
}

fn check_padding(
    mut lengths: impl Iterator<Item = usize> + Clone,
    longest: usize,
) -> Result<(), RowFault> {
    let padding: usize = lengths.clone().map(|len| longest - len).sum();
    if padding <= MAX_PADDING {
        return Ok(());
    }
    let cause = format!(
        "it has {longest} ids, so its batch would need {padding} of padding, and the limit is \
         {MAX_PADDING}; set max_length"
    );
    Err((lengths.position(|len| len == longest).unwrap_or(0), cause))
}
