//! One line of JSON Lines: an object, or a bare string that stands for the main column.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::Cells;
use super::encoding::unmarked;
use super::keys::Keys;
use crate::columns::{Cell, parse_ints, same_name};

/// Makes a cell of one JSON value.
type ReadValue = fn(&str) -> Result<Cell<'_>, String>;

#[derive(serde::Deserialize)]
struct Borrowed<'a>(#[serde(borrow)] Cow<'a, str>);

struct Members<'a>(Vec<(Borrowed<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object on each line")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

fn explain(error: serde_json::Error) -> String {
    // serde_json counts lines from the start of this one.
    let message = error.to_string().replace("at line 1 column", "at column");
    let hint =
        if error.is_eof() { "; is the file cut short, or not one object per line?" } else { "" };
    format!("invalid JSON: {message}{hint}")
}

fn cell(json: &str) -> Result<Cell<'_>, String> {
    Ok(match json.as_bytes().first() {
        Some(b'"') => Cell::Text(serde_json::from_str::<Borrowed>(json).map_err(explain)?.0),
        Some(b'n') => Cell::Null,
        _ => Cell::Untyped(json.into()),
    })
}

/// The line's values in the order of `keys`, whose first is the main column. New keys are added.
pub(crate) fn cells<'a>(line: &'a str, keys: &mut Keys) -> Result<Cells<'a>, String> {
    parse_python(line, keys, cell)
}

/// The same, with U+FFFD for a whole string that holds half a character.
pub(super) fn lossy_cells<'a>(line: &'a str, keys: &mut Keys) -> Result<Cells<'a>, String> {
    parse_python(line, keys, |json| Ok(cell(json).unwrap_or(Cell::Text("\u{fffd}".into()))))
}

fn parse_python<'a>(line: &'a str, keys: &mut Keys, cell: ReadValue) -> Result<Cells<'a>, String> {
    parse(line, keys, cell).or_else(|cause| {
        let standard = replace_python_numbers(line).ok_or(cause)?;
        let cells = parse(&standard, keys, cell)?;
        Ok(cells.into_iter().map(|cell| cell.map(Cell::into_owned)).collect())
    })
}

fn parse<'a>(line: &'a str, keys: &mut Keys, cell: ReadValue) -> Result<Cells<'a>, String> {
    let line = unmarked(line).trim();
    if line.starts_with('"') {
        return Ok(vec![Some(cell(line)?)]);
    }
    let Members(members) = serde_json::from_str(line).map_err(explain)?;
    let has_main = members.iter().any(|(key, _)| key.0 == keys.names[0]);
    let mut cells = vec![None; keys.names.len()];
    for (Borrowed(key), value) in members {
        let is_main = !has_main && same_name(&key, &keys.names[0]);
        let column = if is_main { 0 } else { keys.position(&key)? };
        cells.resize(keys.names.len(), None);
        cells[column] = Some(cell(value.get())?);
    }
    keys.observe(&cells);
    if let Some(Cell::Untyped(json)) = &cells[0]
        && json.starts_with(['[', '{'])
    {
        let neither = || format!("{:?} holds neither text nor a list of integers", keys.names[0]);
        cells[0] = Some(Cell::Ints(parse_ints(json).ok_or_else(neither)?));
    }
    Ok(cells)
}

/// Python's `json.dumps` writes `NaN` and `Infinity`, which JSON lacks.
fn replace_python_numbers(line: &str) -> Option<String> {
    let mut standard = String::with_capacity(line.len());
    let (mut rest, mut in_string, mut escaped) = (line, false, false);
    while let Some(next) = rest.chars().next() {
        let words = [("NaN", "null"), ("Infinity", "1e999")];
        match words.iter().find(|(word, _)| !in_string && rest.starts_with(word)) {
            Some((word, replacement)) => {
                standard.push_str(replacement);
                rest = &rest[word.len()..];
            }
            None => {
                in_string ^= next == '"' && !escaped;
                escaped = next == '\\' && !escaped;
                standard.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
    }
    (standard != line).then_some(standard)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Random;

    #[test]
    fn python_numbers_are_read_and_strings_left_alone() {
        let mut keys = Keys::new(vec!["caption".into()]);
        let cells = cells(r#"{"a": NaN, "Caption": "\" NaN", "b": -Infinity}"#, &mut keys).unwrap();
        assert_eq!(keys.names, ["caption", "a", "b"]);
        let expected = [Cell::Text("\" NaN".into()), Cell::Null, Cell::Untyped("-1e999".into())];
        assert_eq!(cells, expected.map(Some));
    }

    #[test]
    fn fuzz_damaged_lines_agree_with_a_whole_parse() {
        let mut random = Random::new(3);
        for _ in 0..random.rounds(50_000) {
            let text = random.text("aé\"\\\n😀", 5);
            let mut line = serde_json::json!({"c": text, "d": [1, {"e": null}]}).to_string();
            let cut = line.char_indices().nth(random.below(line.chars().count())).unwrap().0;
            line.insert_str(cut, &random.text("\"\\,:{}[] 1u", 1));
            let whole = serde_json::from_str::<serde_json::Value>(&line);
            match (cells(&line, &mut Keys::new(vec!["c".into()])), whole) {
                (Ok(cells), Ok(whole)) => {
                    let main = whole.as_object().unwrap().iter().find(|(key, _)| key.trim() == "c");
                    let expected = main.map(|(_, text)| Cell::Text(text.as_str().unwrap().into()));
                    assert_eq!(cells[0], expected, "{line}");
                }
                (ours, whole) => assert!(ours.is_err() && whole.is_err(), "{line}"),
            }
        }
    }
}
