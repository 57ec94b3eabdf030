//! What an operator does with the shipped router.

mod capture;
mod deploy;
mod logs;
mod manual;
mod metrics;
mod reloading;
mod run;
mod service;
mod sessions;
mod settings;
mod stored_settings;
mod stored_state;
mod surface;
mod top;

/// What a node might call itself to take over a terminal, a log or a scrape.
const HOSTILE_NAME: &str = "a\"} 1\n\\\x1b]0;x\x07\x1b[2J\u{9b}\u{202e}z";

/// Checks that text has no character that could control a terminal.
#[track_caller]
fn assert_inert(text: &str) {
    assert!(!text.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'), "{text:?}");
}
