//! Text for people.

use std::borrow::Cow;
use std::time::Duration;

/// Escapes `text` into one line in which nothing can control a terminal, hide text or reverse its direction.
pub fn inert(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\\' | '"' | '\'' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line
}

/// Returns as much of a text as a message should quote.
pub fn excerpt(text: &str) -> Cow<'_, str> {
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// Formats a count in at most five characters: `999`, `1.23k`, `45.6M`.
pub fn count(number: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    match units.into_iter().find(|&(size, _)| number >= 0.9995 * size) {
        Some((size, unit)) => three_digits(number / size) + unit,
        None if number > 0.0 && number < 0.95 => format!("{number:.1}"),
        None => format!("{number:.0}"),
    }
}

fn three_digits(number: f64) -> String {
    let decimals = match number {
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{number:.decimals$}")
}

/// Formats a time in its two largest units: `0.3s`, `42s`, `5m07s`, `3h20m`, `2d04h`.
pub fn span(time: Duration) -> String {
    match time.as_secs() {
        0..10 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// Prints a line on standard error. Unlike `eprintln!`, this does not panic if the terminal has gone.
pub fn say(message: std::fmt::Arguments<'_>) {
    let line = format!("net64: {}\n", inert(&message.to_string()));
    _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_could_control_a_terminal_is_spelt_out() {
        assert_eq!(inert("é \"a\\b\"\x1b[2J\n\u{9b}\u{202e}"), r#"é "a\b"\u{1b}[2J\n\u{9b}\u{202e}"#);
    }

    #[test]
    fn counts_keep_to_five_characters() {
        let shown = [0.0, 0.3, 999.4, 999.6, 12_345.0, 999_600.0, 4.2e9].map(count);
        assert_eq!(shown, ["0", "0.3", "999", "1.00k", "12.3k", "1.00M", "4.20G"]);
    }
}
