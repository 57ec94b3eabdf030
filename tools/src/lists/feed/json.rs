//! Feeds in JSON: one document, or one on each line.
//!
//! The field of a string is the keys that lead to it, joined by dots. The documents are walked and never built, so a file
//! takes no more memory than its ranges.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::address::{parse_ranges, resembles_address};
use super::{Collector, Mistake, complaint};
use crate::lists::annotation::Annotation;

/// The endings of keys under which a number is a prefix length.
const LENGTH_KEYS: [&str; 7] = ["prefix", "mask", "cidr", "bits", "prefixlen", "prefixlength", "masklen"];

/// Returns a text from its first line that is neither empty nor a comment, and how many lines come before that.
fn without_leading_comments(text: &str) -> (&str, usize) {
    let is_skipped = |line: &&str| line.trim().is_empty() || line.trim_start().starts_with(['#', '/']);
    let (lines, bytes) = text
        .split_inclusive('\n')
        .take_while(is_skipped)
        .fold((0, 0), |(lines, bytes), line| (lines + 1, bytes + line.len()));
    (&text[bytes..], lines)
}

/// Returns whether a text starts as JSON does, and not as `[a title]` or `[2001:db8::1]`.
pub(super) fn is_json(text: &str) -> bool {
    let (text, _) = without_leading_comments(text);
    let mut marks = text.chars().filter(|character| !character.is_whitespace());
    matches!((marks.next(), marks.next()), (Some('{'), _) | (Some('['), Some('"' | '{' | '[' | ']')))
}

pub(super) fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Mistake> {
    let (text, skipped_lines) = without_leading_comments(text);

    // The first walk finds the fields that have addresses. The second refuses whatever else is in those.
    for _ in 0..2 {
        walk(text, collector).map_err(|error| {
            let position = format!(" at line {} column {}", error.line(), error.column());
            let reason = error.to_string().replace(&position, "");
            let reason = if error.is_data() { reason } else { format!("this is not whole JSON: {reason}") };
            Mistake { line: skipped_lines + error.line(), reason }
        })?;
    }

    let is_empty_array = text.chars().filter(|character| !character.is_whitespace()).eq("[]".chars());
    if collector.feed.entries.is_empty() && !collector.has_choice() && !is_empty_array {
        return Err(Mistake { line: skipped_lines + 1, reason: complaint(text.trim(), "this JSON has no address") });
    }
    Ok(())
}

fn walk(text: &str, collector: &mut Collector<'_>) -> serde_json::Result<()> {
    let mut documents = serde_json::Deserializer::from_str(text);
    let mut walker = Walker { collector, field: String::new() };
    while documents.end().is_err() {
        walker.deserialize(&mut documents)?;
    }
    Ok(())
}

struct Walker<'a, 'c> {
    collector: &'a mut Collector<'c>,
    field: String,
}

/// What a value was, as far as the object that it is in needs to know.
#[derive(PartialEq)]
enum Value {
    /// An address without a prefix length.
    BareAddress,
    Number,
    Other,
}

impl Walker<'_, '_> {
    /// Returns whether the user has left the fields open, or has named this one or any key on the way to it.
    fn is_wanted(&self) -> bool {
        let is_chosen = |name| self.collector.is_chosen(name);
        !self.collector.has_choice() || is_chosen(&self.field) || self.field.split('.').any(is_chosen)
    }

    fn read_string(&mut self, text: &str) -> Result<Value, String> {
        let text = text.trim();
        let is_address = text.split_whitespace().next().is_some_and(resembles_address);
        if !text.is_empty() && (is_address || self.collector.has_used(&self.field)) && self.is_wanted() {
            self.collector.add(parse_ranges(text)?, &self.field, Annotation::default())?;
            return Ok(if text.contains(['/', '-']) { Value::Other } else { Value::BareAddress });
        }
        Ok(if text.parse::<u8>().is_ok() { Value::Number } else { Value::Other })
    }

    /// Runs `read` with `key` added to the field.
    fn under<T>(&mut self, key: &str, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer_len = self.field.len();
        if outer_len > 0 {
            self.field.push('.');
        }
        self.field += &crate::text::excerpt(key);
        let outcome = read(self);
        self.field.truncate(outer_len);
        outcome
    }
}

impl<'de> DeserializeSeed<'de> for &mut Walker<'_, '_> {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Walker<'_, '_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.read_string(text).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(Value::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut has_bare_address = false;
        let mut length_key = None;
        while let Some(key) = entries.next_key::<String>()? {
            // Some feeds have each address as a key, with what they know of it as the value.
            let key = if resembles_address(&key) {
                self.under("keys", |walker| walker.read_string(&key)).map_err(de::Error::custom)?;
                "values".to_owned()
            } else {
                key
            };
            match self.under(&key, |walker| entries.next_value_seed(walker))? {
                Value::BareAddress => has_bare_address = true,
                Value::Number if is_length_key(&key) => length_key = Some(key),
                _ => {}
            }
        }

        match length_key {
            Some(key) if has_bare_address && !self.collector.has_choice() => Err(de::Error::custom(complaint(
                &key,
                "this is ambiguous: join a prefix length to its address, as in 198.51.100.0/24, or name the address's key \
                 with --field",
            ))),
            _ => Ok(Value::Other),
        }
    }

    fn visit_u64<E>(self, _: u64) -> Result<Value, E> {
        Ok(Value::Number)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Other)
    }
}

fn is_length_key(key: &str) -> bool {
    let key = key.to_lowercase().replace(['_', '-'], "");
    LENGTH_KEYS.iter().any(|ending| key.ends_with(ending))
}
