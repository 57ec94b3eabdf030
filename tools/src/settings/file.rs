//! Settings from a TOML file. Its keys are the flags' names, `[pool.7777]` is `--pool 7777:`, and
//! `[confine.alice]` is `--confine alice:`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use net64_router::{Cidr, PortRange};
use rustix::fs::OFlags;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::confine::ConfineArgs;
use super::layer::{Layer, Origin, Validator};
use super::pool::PoolArgs;

/// The largest file that is read, which has room for the longest lists.
const MAX_BYTES: u64 = 8 << 20;

/// The most values in a file, which has room for the longest lists. Each takes the parser some hundred bytes.
const MAX_VALUES: usize = 600_000;

/// The most values other than ports and ranges of addresses. Each takes the flags' parser a while, or a look-up of a name.
const MAX_OTHER_VALUES: usize = 8192;

/// The most mistakes that are reported. A file with more is probably not a settings file at all.
const MISTAKES_SHOWN: usize = 10;

/// The keys that a stored file may have, and that no longer mean anything. None of them changed what clients or nodes see.
const RETIRED_KEYS: [&str; 1] = ["checksum-offload"];

type Key<'a> = Spanned<DeString<'a>>;
type Value<'a> = Spanned<DeValue<'a>>;

/// Reads a settings file. The error has a line for each mistake.
pub(super) fn read(path: &Path) -> Result<Layer> {
    let bytes = read_bytes(path).with_context(|| format!("cannot read {}", path.display()))?;
    // The decoder follows a byte-order mark, so this also reads the UTF-16 that PowerShell writes.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let marks = text.bytes().filter(|byte| b",=[{\n".contains(byte)).count();
    ensure!(marks <= 2 * MAX_VALUES, "{} has over {MAX_VALUES} values or lines", path.display());

    let mut reader = Reader {
        path: path.into(),
        line_ends: text.match_indices('\n').map(|(at, _)| at).collect(),
        validator: Validator::new(),
        layer: Layer::default(),
        mistakes: Vec::new(),
        other_values: 0,
    };

    match DeTable::parse(&text) {
        Ok(table) => {
            for (key, value) in in_order(table.get_ref()) {
                reader.setting(key, value);
            }
        }
        Err(error) => reader.syntax_error(&text, &error),
    }

    if reader.other_values > MAX_OTHER_VALUES {
        let path = path.display();
        reader.mistakes.push(format!("{path} has over {MAX_OTHER_VALUES} values besides ports and addresses"));
    }
    if reader.mistakes.is_empty() { Ok(reader.layer) } else { Err(anyhow!(reader.mistakes.join("\n"))) }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
    // A pipe would be empty when it is read again, or would hold the router up.
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it has over {} MiB", MAX_BYTES >> 20);
    Ok(bytes)
}

/// Returns a table's entries in the order in which the file has them.
fn in_order<'a>(table: &'a DeTable<'a>) -> impl Iterator<Item = (&'a Key<'a>, &'a Value<'a>)> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries.into_iter()
}

/// Collects the settings and the mistakes of one file.
struct Reader {
    path: Arc<Path>,
    line_ends: Vec<usize>,
    validator: Validator,
    layer: Layer,
    mistakes: Vec<String>,
    /// How many values count towards [`MAX_OTHER_VALUES`].
    other_values: usize,
}

impl Reader {
    fn line_of(&self, span: &Range<usize>) -> usize {
        self.line_ends.partition_point(|&end| end < span.start) + 1
    }

    fn origin(&self, span: Range<usize>) -> Origin {
        Origin::Line(self.path.clone(), self.line_of(&span))
    }

    /// Returns whether the rest of the file is not worth checking.
    fn has_given_up(&self) -> bool {
        self.mistakes.len() >= MISTAKES_SHOWN || self.other_values > MAX_OTHER_VALUES
    }

    fn add_mistake(&mut self, span: Range<usize>, reason: &str) {
        if self.has_given_up() {
            return;
        }
        self.mistakes.push(format!("{}{reason}", self.origin(span).prefix()));
    }

    fn syntax_error(&mut self, text: &str, error: &toml::de::Error) {
        let span = error.span().unwrap_or_default();
        let line = text.lines().nth(self.line_of(&span) - 1).unwrap_or_default();
        let line: String = line.trim().chars().take(120).collect();
        let bare_value =
            line.split_once('=').map(|(key, rest)| (key.trim(), rest.split('#').next().unwrap_or(rest).trim()));

        let reason = match bare_value {
            _ if line.contains('\r') => "a line ends in a lone CR: save the file with LF or CRLF".to_owned(),
            _ if line.contains('\u{a0}') => "it has a no-break space: type an ordinary one".to_owned(),
            _ if error.message().contains("duplicate") => format!("{line:?} repeats an earlier line: keep one"),
            Some((key, value)) if let Some(suggestion) = self.suggest_value(key, value) => {
                format!("that is not TOML: write {key} = {suggestion}")
            }
            Some(_) => format!("{line:?} is not TOML: {}", error.message()),
            None => format!("{line:?} is not TOML: {}; a setting reads as in port = 7777", error.message()),
        };
        self.add_mistake(span, &reason);
    }

    /// Returns a valid way to write `value`, if one can be guessed. The usual mistake is text without quotes.
    fn suggest_value(&mut self, key: &str, value: &str) -> Option<String> {
        let items =
            value.trim_matches(['[', ']']).split(',').map(|item| item.trim().trim_matches(['"', '\'', '“', '”']));
        let items: Vec<_> = items.collect();
        if items.iter().any(|item| self.validator.check(key, item.as_ref()).is_err()) {
            return None;
        }

        let suggestion = match items[..] {
            [switch] if self.validator.is_switch(key) => {
                ["y", "yes", "t", "true", "on", "1"].contains(&&*switch.to_lowercase()).to_string()
            }
            _ if self.validator.is_list(key) => format!("{items:?}"),
            [text] => format!("{text:?}"),
            _ => return None,
        };
        (suggestion != value).then_some(suggestion)
    }

    fn setting(&mut self, key: &Key<'_>, value: &Value<'_>) {
        let name: &str = key.get_ref();
        match value.get_ref() {
            _ if self.has_given_up() || RETIRED_KEYS.contains(&name) => {}
            DeValue::Table(pools) if name == "pool" => {
                for (ports, table) in in_order(pools) {
                    self.pool(ports, table);
                }
            }
            _ if name == "pool" => {
                self.add_mistake(key.span(), "give each pool a table of its own, such as [pool.7777]")
            }
            DeValue::Table(users) if name == "confine" => {
                for (user, table) in in_order(users) {
                    self.confine(user, table);
                }
            }
            _ if name == "confine" => {
                self.add_mistake(key.span(), "give each user a table of its own, such as [confine.alice]")
            }
            DeValue::Table(_) if self.validator.flag(name).is_none() => {
                let reason = format!(
                    "there is no table {name:?}: only [pool.PORT] and [confine.USER] are, and the rest goes above those"
                );
                self.add_mistake(key.span(), &reason);
            }
            _ if self.validator.flag(name).is_none() => self.add_mistake(key.span(), &unknown(name, &super::names())),
            DeValue::Array(values) if values.is_empty() && name == "port" => {
                self.add_mistake(key.span(), "`port` needs at least one port");
            }
            DeValue::Array(values) if self.validator.is_list(name) => {
                for value in values.iter() {
                    self.add(name, value);
                }
            }
            _ => self.add(name, value),
        }
    }

    fn add(&mut self, name: &str, value: &Value<'_>) {
        let Some(text) = self.checked(name, value) else { return };
        let text: OsString = match name {
            "control" | "state-dir" => self.path.parent().unwrap_or(&self.path).join(text).into(),
            _ => text.into(),
        };
        self.layer.push(name, text, self.origin(value.span()));
    }

    fn pool(&mut self, ports: &Key<'_>, table: &Value<'_>) {
        let (Ok(range), DeValue::Table(table)) = (ports.get_ref().parse::<PortRange>(), table.get_ref()) else {
            let reason = format!("{:?} is no pool: write [pool.7777] or [pool.27000-27099]", ports.get_ref());
            return self.add_mistake(ports.span(), &reason);
        };

        for (key, value) in in_order(table) {
            if self.has_given_up() {
                return;
            }
            let names = super::names_of::<PoolArgs>();
            let name: &str = key.get_ref();
            if names.iter().any(|known| known == name) {
                if let Some(text) = self.checked(name, value) {
                    self.layer.push("pool", format!("{range}:{name}={text}").into(), self.origin(ports.span()));
                }
            } else {
                self.misplaced(key, "pool", &names);
            }
        }
    }

    fn confine(&mut self, user: &Key<'_>, table: &Value<'_>) {
        let DeValue::Table(table) = table.get_ref() else {
            return self.add_mistake(user.span(), "give each user a table of its own, such as [confine.alice]");
        };

        for (key, value) in in_order(table) {
            if self.has_given_up() {
                return;
            }
            let names = super::names_of::<ConfineArgs>();
            let name: &str = key.get_ref();
            match value.get_ref() {
                _ if !names.iter().any(|known| known == name) => self.misplaced(key, "confine", &names),
                DeValue::Array(ports) if name == "port" && !ports.is_empty() => {
                    for port in ports.iter() {
                        self.add_limit(user, name, port);
                    }
                }
                _ => self.add_limit(user, name, value),
            }
        }
    }

    /// Adds one value of a user's table.
    fn add_limit(&mut self, user: &Key<'_>, name: &str, value: &Value<'_>) {
        let text = match value.get_ref() {
            DeValue::Boolean(switch) if name == "pools" => Some(switch.to_string()),
            _ if name == "pools" => return self.add_mistake(value.span(), "`pools` is a switch: give true or false"),
            // The other keys take the same values as the router's settings of those names.
            _ => self.checked(name, value),
        };
        for text in text.iter().flat_map(|text| text.split(',')) {
            let limit = OsString::from(format!("{}:{name}={text}", user.get_ref()));
            match self.validate("confine", &limit) {
                Ok(()) => self.layer.push("confine", limit, self.origin(value.span())),
                Err(reason) => self.add_mistake(value.span(), &reason),
            }
        }
    }

    /// Records the mistake of a key that a table of this kind does not take. `known` are those that it does.
    fn misplaced(&mut self, key: &Key<'_>, kind: &str, known: &[String]) {
        let name: &str = key.get_ref();
        let reason = match self.validator.flag(name) {
            Some(_) => format!("`{name}` is for the whole router: move it above the first [{kind}] table"),
            None => unknown(name, known),
        };
        self.add_mistake(key.span(), &reason);
    }

    /// Returns the value as it would follow its flag. If it is wrong, the mistake is recorded instead.
    fn checked(&mut self, name: &str, value: &Value<'_>) -> Option<String> {
        if self.has_given_up() {
            return None;
        }
        let text = match value.get_ref() {
            DeValue::String(text) if text.trim().is_empty() => Err(format!("`{name}` is empty: leave the line out")),
            DeValue::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err("this is not UTF-8: save the file as that".to_owned())
            }
            DeValue::String(text) => Ok(text.trim().to_owned()),
            DeValue::Integer(number) => Ok(i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| number.to_string(), |number| number.to_string())),
            DeValue::Float(number) => Ok(number.to_string()),
            DeValue::Boolean(_) if !self.validator.is_switch(name) => {
                Err(format!("`{name}` is no switch: {}", super::template::advice(self.validator.flag(name)?)))
            }
            DeValue::Boolean(switch) => Ok(switch.to_string()),
            other => Err(format!(
                "`{name}` takes no {}: {}",
                other.type_str(),
                super::template::advice(self.validator.flag(name)?)
            )),
        };

        let outcome = text.and_then(|text| {
            if !is_plain_list_value(name, &text) {
                self.validate(name, text.as_ref())?;
            }
            Ok(text)
        });
        if let Err(reason) = &outcome {
            self.add_mistake(value.span(), reason);
        }
        outcome.ok()
    }

    /// Has the flags' parser check a value, unless it has checked too many.
    fn validate(&mut self, name: &str, value: &OsStr) -> Result<(), String> {
        self.other_values += value.as_encoded_bytes().split(|&byte| byte == b',').count();
        if self.has_given_up() { Ok(()) } else { self.validator.check(name, value) }
    }
}

/// Returns whether a value is of a setting that can have very many, and is sound without a look-up.
fn is_plain_list_value(name: &str, text: &str) -> bool {
    match name {
        "deny" | "allow" => text.split(',').all(|item| item.parse::<Cidr>().is_ok()),
        "port" => text.split(',').all(|item| item.parse::<PortRange>().is_ok()),
        _ => false,
    }
}

/// Words the mistake of a setting that does not exist, and suggests the nearest of the `known` ones.
fn unknown(name: &str, known: &[String]) -> String {
    let name = crate::text::excerpt(name);
    let plain = name.to_lowercase().replace('_', "-");
    let likeness = |other: &String| strsim::jaro_winkler(plain.trim_start_matches('-'), other);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|best| likeness(best) > 0.75) {
        Some(near) => format!("there is no setting {name:?}: did you mean `{near}`?"),
        None => format!("there is no setting {name:?}: `net64 config` prints them all"),
    }
}
