//! Reads from a `tokenizer.json` which shortcuts are sound for it. Anything unfamiliar gets none.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::split::Rule;

pub(super) const QWEN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
pub(super) struct Recipe<'a> {
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(borrow)]
    pub model: Model<'a>,
}

#[derive(Deserialize)]
pub(super) struct AddedToken {
    pub content: String,
    rstrip: bool,
    normalized: bool,
}

#[derive(Deserialize)]
pub(super) struct Model<'a> {
    #[serde(borrow)]
    pub merges: Option<&'a RawValue>,
    pub ignore_merges: Option<bool>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
    dropout: Option<f64>,
}

/// The steps of a component, which may be absent, single, or a sequence under `key`.
fn steps<'a>(component: &'a Value, key: &str) -> Vec<&'a Value> {
    match &component[key] {
        Value::Array(inner) => inner.iter().flat_map(|step| steps(step, key)).collect(),
        _ if component.is_null() => Vec::new(),
        _ => vec![component],
    }
}

fn is(step: &Value, types: &[&str]) -> bool {
    types.iter().any(|name| step["type"] == *name)
}

impl Recipe<'_> {
    pub fn is_random(&self) -> bool {
        self.model.dropout.is_some_and(|dropout| dropout > 0.0)
    }

    fn normalises_only(&self, types: &[&str]) -> bool {
        steps(&self.normalizer, "normalizers").iter().all(|step| is(step, types))
    }

    /// The rule by which a byte-level tokenizer splits, and whether it first adds a space.
    pub fn byte_level_rule(&self) -> Option<(Rule, bool)> {
        let all = steps(&self.pre_tokenizer, "pretokenizers");
        let (last, first) = all.split_last().filter(|(last, _)| is(last, &["ByteLevel"]))?;
        let (uses_regex, adds_space) =
            (last["use_regex"] != false, last["add_prefix_space"] == true);
        let splits_on = |step: &Value, pattern: &str| {
            step["pattern"]["Regex"] == pattern
                && step["behavior"] == "Isolated"
                && step["invert"] == false
        };
        let rule = match (first, uses_regex, adds_space) {
            ([], true, _) => Rule::Gpt2,
            ([step], true, false) if is(step, &["Digits"]) && step["individual_digits"] == true => {
                Rule::DigitsThenGpt2
            }
            ([step], false, false) if splits_on(step, QWEN) => Rule::Qwen { digits: 1 },
            ([step], false, false) if splits_on(step, LLAMA_3) => Rule::Qwen { digits: 3 },
            _ => return None,
        };
        self.normalises_only(&["NFC"]).then_some((rule, adds_space))
    }

    /// Whether cutting a text before a space that follows a letter, digit or ASCII sign leaves
    /// its ids as they were. No step may then look across such a cut.
    pub fn tokenises_by_word(&self) -> bool {
        let unicode = ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer"];
        let is_plain = self.normalises_only(&["NFC"]);
        // An added token must not hold a space, before or after normalising, nor swallow one.
        let stays_within_word = |token: &AddedToken| {
            !token.rstrip
                && !token.content.contains(char::is_whitespace)
                && (is_plain || !token.normalized || token.content.is_ascii())
        };
        let splits_at_spaces = match steps(&self.pre_tokenizer, "pretokenizers")[..] {
            [only] if is(only, &["Metaspace"]) => only["split"] != false,
            [only] => is(only, &["Whitespace", "WhitespaceSplit", "BertPreTokenizer"]),
            _ => false,
        };
        self.added_tokens.iter().all(stays_within_word)
            && (self.byte_level_rule().is_some()
                || splits_at_spaces && self.normalises_only(&unicode))
    }
}
