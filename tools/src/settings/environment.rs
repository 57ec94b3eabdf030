//! Settings from variables: `--max-nodes` is `NET64_MAX_NODES`.

use std::ffi::OsString;

use anyhow::{Result, anyhow, bail};

use super::TABLES;
use super::layer::{Layer, Origin, Validator};

pub(super) fn variable_of(name: &str) -> String {
    format!("NET64_{}", name.to_uppercase().replace('-', "_"))
}

/// Reads the settings from this process's environment. An empty variable counts as unset, because that is what
/// templates make of a value that was left out.
pub(super) fn read() -> Result<Layer> {
    let mut layer = Layer::default();
    let mut validator = Validator::new();
    for name in super::names() {
        let variable = variable_of(&name);
        reject_misspelling(&variable)?;

        let Some(text) = std::env::var_os(&variable).filter(|text| !text.is_empty()) else { continue };
        let values = match text.to_str() {
            Some(list) if validator.is_list(&name) => split_list(&name, list),
            _ => vec![text],
        };
        for value in values {
            validator.check(&name, &value).map_err(|reason| anyhow!("{variable}: {reason}"))?;
            layer.push(&name, value, Origin::Variable(variable.clone()));
        }
    }
    Ok(layer)
}

/// Fails if the environment has a variable that differs from `variable` only in its underscores. The SDK and other
/// programs have variables with the same prefix, so no other difference is surely a mistake.
fn reject_misspelling(variable: &str) -> Result<()> {
    for (other, _) in std::env::vars_os() {
        let Some(other) = other.to_str() else { continue };
        if other != variable && other.replace('_', "") == variable.replace('_', "") {
            bail!("there is no variable {other}: did you mean {variable}?");
        }
    }
    Ok(())
}

/// Splits the value of a list setting at spaces and commas. The values of the [`TABLES`] have commas in them, so they
/// are split at spaces alone.
fn split_list(name: &str, list: &str) -> Vec<OsString> {
    let is_separator = |character: char| character.is_whitespace() || (character == ',' && !TABLES.contains(&name));
    list.split(is_separator).filter(|value| !value.is_empty()).map(Into::into).collect()
}
