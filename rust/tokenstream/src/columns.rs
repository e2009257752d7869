//! Column types: inferring them from text, and building Arrow arrays of them.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::builder::{
    BooleanBuilder, Float64Builder, Int64Builder, LargeListBuilder, LargeStringBuilder, NullBuilder,
};
use serde::{Deserialize, Serialize};

use crate::error::excerpt;

const MAX_NAMES_SHOWN: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// No row has a value.
    Null,
    /// Every value is a mark such as "NA". That is text, unless another file has numbers there.
    Marks,
    Bool,
    Int,
    Float,
    IntList,
    Text,
    /// A parquet type that filters and scans can read, but batches cannot hold.
    Other,
}

impl Kind {
    /// The kind that holds the values of both.
    pub(crate) fn join(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Null, kind) | (kind, Self::Null) => kind,
            (Self::Marks, kind) | (kind, Self::Marks) => kind,
            (Self::Int, Self::Float) | (Self::Float, Self::Int) => Self::Float,
            (Self::Other, _) | (_, Self::Other) => Self::Other,
            _ => Self::Text,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    pub nullable: bool,
    /// The first value that is not a number, and the offset of its row.
    pub(crate) first_text: Option<(u64, String)>,
}

/// Stands for a column's first text where that cannot be shown.
pub(crate) const DAMAGE: &str = "half a character, or bytes in another encoding";

fn fold(name: &str) -> impl Iterator<Item = char> {
    name.trim().chars().flat_map(char::to_lowercase)
}

/// What all spellings of a name have in common: a key for maps.
pub(crate) fn folded(name: &str) -> String {
    fold(name).collect()
}

pub(crate) fn same_name(a: &str, b: &str) -> bool {
    fold(a).eq(fold(b))
}

/// Finds `wanted` as it is written, or else whatever its case and surrounding spaces.
pub(crate) fn find_name<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
    wanted: &str,
) -> Result<usize, String> {
    for matches in [|a: &str, b: &str| a == b, same_name] {
        let mut found = names.clone().enumerate().filter(|(_, name)| matches(name, wanted));
        match (found.next(), found.next()) {
            (Some((position, _)), None) => return Ok(position),
            (Some(_), Some(_)) => return Err(format!("two columns are named {wanted:?}")),
            _ => {}
        }
    }
    let shown: Vec<_> = names.clone().take(MAX_NAMES_SHOWN).map(excerpt).collect();
    let more = match names.count() - shown.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Err(format!("no column {wanted:?}; the columns are {}{more}", shown.join(", ")))
}

/// One value of one row.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cell<'a> {
    Null,
    /// Characters whose meaning depends on the rest of their column.
    Untyped(Cow<'a, str>),
    Text(Cow<'a, str>),
    Bool(bool),
    Int(i64),
    Float(f64),
    Ints(Vec<i64>),
    /// A stored object with binaries or marks in it, which [`crate::format::cells::open_bytes`]
    /// takes apart. In a text file, only [`Cell::DAMAGED`].
    Bytes(&'a [u8]),
}

impl Cell<'_> {
    /// A field of a text file that is not text.
    pub const DAMAGED: Cell<'static> = Cell::Bytes(&[]);

    /// A cell of a text file, apart from its record.
    pub fn into_owned(self) -> Cell<'static> {
        match self {
            Self::Text(text) => Cell::Text(text.into_owned().into()),
            Self::Untyped(text) => Cell::Untyped(text.into_owned().into()),
            Self::Ints(values) => Cell::Ints(values),
            _ => Cell::Null,
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Null => true,
            Self::Untyped(text) | Self::Text(text) => text.trim_start().is_empty(),
            Self::Ints(values) => values.is_empty(),
            _ => false,
        }
    }
}

/// What tools write for a missing number. In a text column these stay text.
fn is_missing(text: &str) -> bool {
    let marks = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-"];
    marks.iter().any(|mark| mark.eq_ignore_ascii_case(text))
}

fn parse_bool(text: &str) -> Option<bool> {
    let is = |word: &str| text.eq_ignore_ascii_case(word);
    is("true").then_some(true).or(is("false").then_some(false))
}

pub(crate) fn parse_float(text: &str) -> Option<f64> {
    text.parse().ok().or_else(|| text.replacen(',', ".", 1).parse().ok())
}

pub(crate) fn parse_ints(text: &str) -> Option<Vec<i64>> {
    text.starts_with('[').then(|| serde_json::from_str(text).ok())?
}

/// What a whole file says of `4,500` and `4.500`: fractions in some countries, thousands in others.
#[derive(Clone, Copy)]
pub(crate) struct Separators {
    decimal_comma: Option<bool>,
    semicolons: bool,
    /// Some column of numbers plainly has decimal commas.
    commas: bool,
    points: bool,
}

impl Separators {
    pub fn new(decimal_comma: Option<bool>, semicolons: bool, columns: &[Profile]) -> Self {
        let shown = |plain, doubtful| {
            let shows = |column: &Profile| {
                column.seen & plain != 0 && column.has_only(Profile::INT | plain | doubtful)
            };
            columns.iter().any(shows)
        };
        let commas = shown(Profile::COMMA, Profile::GROUPED);
        Self { decimal_comma, semicolons, commas, points: shown(Profile::POINT, Profile::DOTTED) }
    }

    fn comma_is_decimal(self, settled_by_column: bool) -> bool {
        let implied = self.semicolons && (self.commas || !self.points);
        self.decimal_comma.unwrap_or(settled_by_column || implied)
    }

    /// Any one sign is common in files with three decimals, so it takes two.
    fn point_may_group(self, beside_integers: bool) -> bool {
        let signs = [self.semicolons, self.commas, beside_integers];
        self.decimal_comma.unwrap_or(signs.into_iter().filter(|&sign| sign).count() > 1)
    }
}

/// What the values seen so far say about a column's kind.
#[derive(Clone, Debug, Default)]
pub(crate) struct Profile {
    seen: u16,
    values: u64,
    first_text: Option<(u64, String)>,
    used: bool,
}

impl Profile {
    const BOOL: u16 = 1;
    const INT: u16 = 1 << 1;
    /// 4.5
    const POINT: u16 = 1 << 2;
    /// 4.500
    const DOTTED: u16 = 1 << 3;
    /// 4,5
    const COMMA: u16 = 1 << 4;
    /// 4,500
    const GROUPED: u16 = 1 << 5;
    const INT_LIST: u16 = 1 << 6;
    const TEXT: u16 = 1 << 7;
    const MISSING: u16 = 1 << 8;
    const DAMAGED: u16 = 1 << 9;
    /// What may keep a column from being numeric. The highest is the one to show.
    const ODD: u16 = Self::DOTTED | Self::COMMA | Self::GROUPED | Self::TEXT | Self::DAMAGED;

    fn classify(text: &str) -> u16 {
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let digits = unsigned.bytes().take_while(u8::is_ascii_digit).count();
        let (whole, rest) = unsigned.split_at(digits);
        let may_group = rest.len() == 4 && (1..=3).contains(&digits) && whole != "0";
        match rest.as_bytes() {
            // "007" and twenty-digit identifiers would not survive as numbers.
            [] if digits > 1 && whole.starts_with('0') => Self::TEXT,
            [] if digits > 0 => text.parse::<i64>().map_or(Self::TEXT, |_| Self::INT),
            [b'.', fraction @ ..] if digits > 0 && fraction.iter().all(u8::is_ascii_digit) => {
                if may_group {
                    Self::DOTTED
                } else {
                    Self::POINT
                }
            }
            _ if is_missing(text) => Self::MISSING,
            [b',', ..] if parse_float(text).is_some() => {
                if may_group {
                    Self::GROUPED
                } else {
                    Self::COMMA
                }
            }
            _ if text.parse::<f64>().is_ok() => Self::POINT,
            _ if parse_bool(text).is_some() => Self::BOOL,
            _ if parse_ints(text).is_some() => Self::INT_LIST,
            _ => Self::TEXT,
        }
    }

    pub fn is_unused(&self) -> bool {
        !self.used
    }

    pub fn observe(&mut self, cell: &Cell, offset: u64) {
        self.used = true;
        let (class, text) = match cell {
            Cell::Untyped(text) if self.seen & Self::TEXT == 0 => {
                (Self::classify(text.trim()), &**text)
            }
            Cell::Untyped(text) | Cell::Text(text) => (Self::TEXT, &**text),
            Cell::Ints(_) => (Self::INT_LIST, ""),
            Cell::Bytes(_) => (Self::DAMAGED, ""),
            _ => return,
        };
        if self.is_outdone_by(class) {
            let shown = if class == Self::DAMAGED { DAMAGE.into() } else { excerpt(text) };
            self.first_text = Some((offset, shown));
        }
        self.seen |= class;
        self.values += u64::from(class != Self::MISSING);
    }

    /// Adds what was seen in later rows.
    pub fn merge(&mut self, later: Self) {
        if self.is_outdone_by(later.seen) {
            self.first_text = later.first_text;
        }
        self.seen |= later.seen;
        self.values += later.values;
    }

    fn is_outdone_by(&self, classes: u16) -> bool {
        classes & !self.seen & Self::ODD > self.seen & Self::ODD
    }

    fn has_only(&self, classes: u16) -> bool {
        self.seen & !(classes | Self::MISSING) == 0
    }

    pub fn finish(mut self, name: String, rows: u64, separators: Separators) -> Column {
        let seen = self.seen & !Self::MISSING;
        let commas = separators.comma_is_decimal(seen & Self::COMMA != 0);
        let may_group = separators.point_may_group(seen & Self::INT != 0);
        let kind = match seen {
            0 if self.seen == 0 => Kind::Null,
            0 => Kind::Marks,
            Self::BOOL => Kind::Bool,
            Self::INT => Kind::Int,
            Self::INT_LIST => Kind::IntList,
            _ if may_group && self.has_only(Self::INT | Self::DOTTED) => {
                if let Some((_, shown)) = &mut self.first_text {
                    shown.push_str(
                        ", whose point may separate thousands; if so, write \
                         CAST(REPLACE(column, '.', '') AS BIGINT), and if not, decimal_comma=False",
                    );
                }
                Kind::Text
            }
            _ if self.has_only(Self::INT | Self::POINT | Self::DOTTED) => Kind::Float,
            _ if commas && self.has_only(Self::INT | Self::COMMA | Self::GROUPED) => Kind::Float,
            _ => Kind::Text,
        };
        let first_text = self.first_text.filter(|_| kind == Kind::Text);
        Column { name, kind, nullable: self.values < rows, first_text }
    }
}

/// Collects the cells of a column whose kind is known to hold them all.
pub(crate) enum Builder {
    Null(NullBuilder),
    Bool(BooleanBuilder),
    Int(Int64Builder),
    Float(Float64Builder),
    IntList(LargeListBuilder<Int64Builder>),
    Text(LargeStringBuilder),
}

impl Builder {
    pub fn new(kind: Kind, rows: usize, text_bytes: usize) -> Self {
        match kind {
            Kind::Null | Kind::Other => Self::Null(NullBuilder::new()),
            Kind::Bool => Self::Bool(BooleanBuilder::with_capacity(rows)),
            Kind::Int => Self::Int(Int64Builder::with_capacity(rows)),
            Kind::Float => Self::Float(Float64Builder::with_capacity(rows)),
            Kind::IntList => {
                Self::IntList(LargeListBuilder::with_capacity(Int64Builder::new(), rows))
            }
            Kind::Text | Kind::Marks => {
                Self::Text(LargeStringBuilder::with_capacity(rows, text_bytes))
            }
        }
    }

    pub fn push(&mut self, cell: &Cell) {
        let untyped = || match cell {
            Cell::Untyped(text) => Some(text.trim()),
            _ => None,
        };
        match (self, cell) {
            (Self::Null(nulls), _) => nulls.append_null(),
            (Self::Bool(values), &Cell::Bool(value)) => values.append_value(value),
            (Self::Bool(values), _) => values.append_option(untyped().and_then(parse_bool)),
            (Self::Int(values), &Cell::Int(value)) => values.append_value(value),
            (Self::Int(values), _) => values.append_option(untyped().and_then(|s| s.parse().ok())),
            (Self::Float(values), &Cell::Float(value)) => values.append_value(value),
            (Self::Float(values), &Cell::Int(value)) => values.append_value(value as f64),
            (Self::Float(values), &Cell::Bool(value)) => values.append_value(value.into()),
            (Self::Float(values), _) => {
                let number = |text| parse_float(text).or(parse_bool(text).map(f64::from));
                values.append_option(untyped().and_then(number).filter(|value| !value.is_nan()));
            }
            (Self::IntList(lists), Cell::Ints(values)) => {
                lists.values().append_slice(values);
                lists.append(true);
            }
            (Self::IntList(lists), _) => {
                let values = untyped().and_then(parse_ints);
                lists.values().append_slice(values.as_deref().unwrap_or_default());
                lists.append(values.is_some());
            }
            (Self::Text(texts), Cell::Null | Cell::Bytes(_)) => texts.append_null(),
            (Self::Text(texts), Cell::Untyped(text) | Cell::Text(text)) => texts.append_value(text),
            (Self::Text(texts), Cell::Bool(value)) => texts.append_value(value.to_string()),
            (Self::Text(texts), Cell::Int(value)) => texts.append_value(value.to_string()),
            (Self::Text(texts), Cell::Float(value)) => texts.append_value(value.to_string()),
            (Self::Text(texts), Cell::Ints(values)) => texts.append_value(format!("{values:?}")),
        }
    }

    pub fn finish(self) -> ArrayRef {
        match self {
            Self::Null(mut builder) => Arc::new(builder.finish()),
            Self::Bool(mut builder) => Arc::new(builder.finish()),
            Self::Int(mut builder) => Arc::new(builder.finish()),
            Self::Float(mut builder) => Arc::new(builder.finish()),
            Self::IntList(mut builder) => Arc::new(builder.finish()),
            Self::Text(mut builder) => Arc::new(builder.finish()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind_of(values: &[&str], decimal_comma: Option<bool>) -> Kind {
        let mut whole = Profile::default();
        for value in values {
            let mut part = Profile::default();
            part.observe(&Cell::Untyped((*value).into()), 0);
            whole.merge(part);
        }
        let separators = Separators::new(decimal_comma, false, std::slice::from_ref(&whole));
        whole.finish(String::new(), values.len() as u64, separators).kind
    }

    #[test]
    fn kinds_follow_from_every_value() {
        let cases: [(&[&str], Kind); 12] = [
            (&["1", " -2 ", "NA"], Kind::Int),
            (&["1", "2.5", "1e-3", ".5"], Kind::Float),
            (&["4,5", "4,500", "3"], Kind::Float),
            (&["4,500", "3"], Kind::Text),
            (&["4,5", "4.5"], Kind::Text),
            (&["1", "007"], Kind::Text),
            (&["1", "99999999999999999999"], Kind::Text),
            (&["TRUE", "false"], Kind::Bool),
            (&["[1, 2]", "[]"], Kind::IntList),
            (&["[1.5]"], Kind::Text),
            (&["null", "NA"], Kind::Marks),
            (&[], Kind::Null),
        ];
        for (values, kind) in cases {
            assert_eq!(kind_of(values, None), kind, "{values:?}");
        }
        assert_eq!(kind_of(&["4,500"], Some(true)), Kind::Float);
        assert_eq!(kind_of(&["4,5"], Some(false)), Kind::Text);
    }
}
