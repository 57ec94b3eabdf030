//! Taking the options for TLS out of a connection string, because the `tokio-postgres` crate knows only some of them.

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct TlsOptions {
    pub sslmode: Option<String>,
    pub sslrootcert: Option<String>,
}

impl TlsOptions {
    /// Splits a connection string, in either of libpq's forms, into these options and a string of the others.
    pub fn split_off(text: &str) -> Result<(Self, String)> {
        let mut options = Self::default();
        let rest = match ["postgres://", "postgresql://"].into_iter().find(|scheme| text.starts_with(scheme)) {
            Some(scheme) => scheme.to_owned() + &options.take_from_url(&text[scheme.len()..])?,
            None => options.take_from_pairs(text)?,
        };
        Ok((options, rest))
    }

    fn slot(&mut self, key: &str) -> Option<&mut Option<String>> {
        match key {
            "sslmode" => Some(&mut self.sslmode),
            "sslrootcert" => Some(&mut self.sslrootcert),
            _ => None,
        }
    }

    /// Reads what follows a URL's scheme, and returns it without these options.
    fn take_from_url(&mut self, url: &str) -> Result<String> {
        // A password may have a question mark.
        let authority = url.split('/').next().unwrap_or_default();
        let host_start = authority.find('@').unwrap_or(0);
        let Some(query_start) = url[host_start..].find('?').map(|index| host_start + index + 1) else {
            return Ok(url.to_owned());
        };

        let mut kept = Vec::new();
        for parameter in url[query_start..].split('&') {
            let (key, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            match self.slot(&percent_decode_str(key).decode_utf8()?) {
                Some(slot) => *slot = Some(percent_decode_str(value).decode_utf8()?.into_owned()),
                None => kept.push(parameter),
            }
        }
        Ok(url[..query_start].to_owned() + &kept.join("&"))
    }

    /// Reads a list such as `host=db password='a b'`, and returns it without these options.
    fn take_from_pairs(&mut self, mut text: &str) -> Result<String> {
        let mut kept = String::new();
        while !text.trim().is_empty() {
            let (key, after_key) = text.split_once('=').context("give a postgres:// URL, or pairs such as host=db")?;
            let (value, rest) = split_value(after_key.trim_start()).context("a quote in its URL is not closed")?;
            match self.slot(key.trim()) {
                Some(slot) => *slot = Some(value),
                None => kept += &text[..text.len() - rest.len()],
            }
            text = rest;
        }
        Ok(kept)
    }
}

/// Splits off the value that `text` starts with, and undoes its quotes and backslashes. Fails if a quote is left open.
fn split_value(text: &str) -> Option<(String, &str)> {
    let is_quoted = text.starts_with('\'');
    let mut characters = text.char_indices().skip(is_quoted.into());
    let mut value = String::new();
    while let Some((index, character)) = characters.next() {
        match character {
            '\'' if is_quoted => return Some((value, &text[index + 1..])),
            '\\' => value.extend(characters.next().map(|(_, escaped)| escaped)),
            _ if !is_quoted && character.is_whitespace() => return Some((value, &text[index..])),
            _ => value.push(character),
        }
    }
    (!is_quoted).then_some((value, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_options_are_taken_out_of_both_forms_and_nothing_else_is() {
        for (text, rest) in [
            ("postgres://u:p?w@db/x?sslmode=verify-ca&port=1&sslrootcert=%2Fa%20b'", "postgres://u:p?w@db/x?port=1"),
            ("postgresql://db?sslmode=disable&sslrootcert=/a b'&sslmode=verify-ca", "postgresql://db?"),
            (
                r"password='x sslmode=no' sslmode = verify-ca sslrootcert='/a b\'' port=1",
                "password='x sslmode=no' port=1",
            ),
            (r"sslrootcert=/a\ b' host=é sslmode=verify-ca ", " host=é"),
        ] {
            let options = TlsOptions { sslmode: Some("verify-ca".into()), sslrootcert: Some("/a b'".into()) };
            assert_eq!(TlsOptions::split_off(text).unwrap(), (options, rest.to_owned()));
        }
        for text in ["db", "host='db", "postgres://db?sslmode=%ff"] {
            assert!(TlsOptions::split_off(text).is_err(), "{text}");
        }
    }
}
