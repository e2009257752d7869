//! One line of JSON Lines: an object, or a bare string that stands for the main column.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::columns::{Cell, parse_ints, same_name};

/// Rows that each bring new keys are not a table, and would make every later row slower.
const MAX_COLUMNS: usize = 4096;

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
        if error.is_eof() { "; is the file cut short, or not one object a line?" } else { "" };
    format!("invalid JSON: {message}{hint}")
}

fn cell(json: &str) -> Result<Cell<'_>, String> {
    Ok(match json.as_bytes().first() {
        Some(b'"') => Cell::Text(serde_json::from_str::<Borrowed>(json).map_err(explain)?.0),
        Some(b'n') => Cell::Null,
        _ => Cell::Untyped(json.into()),
    })
}

/// The line's values in the order of `names`, whose first is the main column. New keys are added.
pub(crate) fn cells<'a>(
    line: &'a str,
    names: &mut Vec<String>,
) -> Result<Vec<Option<Cell<'a>>>, String> {
    parse(line, names).or_else(|cause| {
        let standard = replace_python_numbers(line).ok_or(cause)?;
        let owned = |cell| match cell {
            Cell::Text(text) => Cell::Text(Cow::Owned(text.into_owned())),
            Cell::Untyped(text) => Cell::Untyped(Cow::Owned(text.into_owned())),
            Cell::Ints(values) => Cell::Ints(values),
            _ => Cell::Null,
        };
        Ok(parse(&standard, names)?.into_iter().map(|cell| cell.map(owned)).collect())
    })
}

fn parse<'a>(line: &'a str, names: &mut Vec<String>) -> Result<Vec<Option<Cell<'a>>>, String> {
    let line = line.trim();
    if line.starts_with('"') {
        return Ok(vec![Some(cell(line)?)]);
    }
    let Members(members) = serde_json::from_str(line).map_err(explain)?;
    let has_main = members.iter().any(|(key, _)| key.0 == names[0]);
    let mut cells = vec![None; names.len()];
    for (Borrowed(key), value) in members {
        let is_main = !has_main && same_name(&key, &names[0]);
        let known = if is_main { Some(0) } else { names.iter().position(|name| *name == key) };
        let column = known.unwrap_or(names.len());
        if known.is_none() {
            if column == MAX_COLUMNS {
                return Err(format!("the rows have more than {MAX_COLUMNS} different keys"));
            }
            names.push(key.into_owned());
            cells.push(None);
        }
        cells[column] = Some(cell(value.get())?);
    }
    if let Some(Cell::Untyped(json)) = &cells[0]
        && json.starts_with(['[', '{'])
    {
        let neither = || format!("{:?} holds neither text nor a list of integers", names[0]);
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
        let mut names = vec!["caption".to_owned()];
        let cells =
            cells(r#"{"a": NaN, "Caption": "\" NaN", "b": -Infinity}"#, &mut names).unwrap();
        assert_eq!(names, ["caption", "a", "b"]);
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
            match (cells(&line, &mut vec!["c".to_owned()]), whole) {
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
