//! The names of environment variables and of log events.
//!
//! No one run of a program shows them all, so they are taken from the string literals of its source. The source is read as tokens,
//! which makes comments, formatting, file names and the names of items irrelevant.

use std::collections::BTreeSet;

use net64_surface::compare;
use proc_macro2::{TokenStream, TokenTree};

use crate::sources::sources_in;

/// The source of the programs and libraries that users run.
const SHIPPED: [&str; 6] =
    ["abi/src", "cluster/src", "node/src", "router/attach/src", "router/daemon/src", "tools/src"];

/// The variables that stand for settings are not listed here, because they follow from the settings' keys.
#[test]
fn the_variables_are_as_in_their_snapshot() {
    compare("variables", variables(&shipped_tokens())).unwrap();
}

#[test]
fn the_events_of_the_log_are_as_in_their_snapshot() {
    compare("log", log_events(&shipped_tokens())).unwrap();
}

#[test]
fn names_are_found_however_the_source_is_written() {
    let source = r#"
        macro_rules! any_name {
            ($level:ident, $name:literal, $text:literal) => { tracing::$level!(event = $name, $text) };
        }
        fn example() {
            // info!(event = "in_a_comment", "NET64_IN_A_COMMENT");
            let event = "not_logged";
            info!(
                port,
                event =
                    "direct",
                "NET64_MENTIONED in a message"
            );
            any_name!(warn, "through_a_macro", "text");
            env::var("NET64_READ");
        }
    "#;
    let lists = token_lists(source.parse().unwrap());

    assert_eq!(Vec::from_iter(log_events(&lists)), ["direct", "through_a_macro"]);
    assert_eq!(Vec::from_iter(variables(&lists)), ["NET64_READ"]);
}

/// The tokens of one file, or those between one pair of brackets.
type TokenList = Vec<TokenTree>;

fn shipped_tokens() -> Vec<TokenList> {
    let sources = SHIPPED.into_iter().flat_map(sources_in);
    sources.flat_map(|source| token_lists(source.text.parse().unwrap())).collect()
}

/// Returns the tokens of `stream` as one list, and a further list for each pair of brackets at any depth.
fn token_lists(stream: TokenStream) -> Vec<TokenList> {
    let outer = TokenList::from_iter(stream);
    let mut lists = Vec::new();
    for token in &outer {
        if let TokenTree::Group(group) = token {
            lists.extend(token_lists(group.stream()));
        }
    }
    lists.push(outer);
    lists
}

fn variables(lists: &[TokenList]) -> BTreeSet<String> {
    let is_variable = |text: &String| {
        let Some(name) = text.strip_prefix("NET64_") else { return false };
        !name.is_empty() && name.chars().all(|letter| matches!(letter, 'A'..='Z' | '0'..='9' | '_'))
    };
    lists.iter().flatten().filter_map(string_value).filter(is_variable).collect()
}

/// An event is named by `event = "name"` among a macro's arguments, or by the first string given to a [wrapper](log_wrappers).
fn log_events(lists: &[TokenList]) -> BTreeSet<String> {
    let wrappers = log_wrappers(lists);
    let mut events = BTreeSet::new();

    for window in lists.iter().flat_map(|list| list.windows(3)) {
        let [TokenTree::Ident(name), bang, TokenTree::Group(arguments)] = window else { continue };
        if !is_token(bang, "!") {
            continue;
        }

        let arguments = TokenList::from_iter(arguments.stream());
        let event = if wrappers.contains(&name.to_string()) {
            arguments.iter().find_map(string_value)
        } else {
            event_argument(&arguments).and_then(string_value)
        };
        if let Some(event) = event {
            events.insert(event);
        }
    }
    events
}

/// Returns the names of the macros that pass one of their own arguments on as `event = $argument`.
fn log_wrappers(lists: &[TokenList]) -> BTreeSet<String> {
    let passes_event_on = |list: &TokenList| event_argument(list).is_some_and(|value| is_token(value, "$"));
    let mut wrappers = BTreeSet::new();

    for window in lists.iter().flat_map(|list| list.windows(4)) {
        if let [keyword, _bang, name, TokenTree::Group(body)] = window
            && is_token(keyword, "macro_rules")
            && token_lists(body.stream()).iter().any(passes_event_on)
        {
            wrappers.insert(name.to_string());
        }
    }
    wrappers
}

/// Returns the first token after `event =` in a list of arguments.
fn event_argument(arguments: &[TokenTree]) -> Option<&TokenTree> {
    arguments.split(|token| is_token(token, ",")).find_map(|argument| match argument {
        [name, equals, value, ..] if is_token(name, "event") && is_token(equals, "=") => Some(value),
        _ => None,
    })
}

fn is_token(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(word) => word == text,
        TokenTree::Punct(mark) => text.chars().eq([mark.as_char()]),
        TokenTree::Group(_) | TokenTree::Literal(_) => false,
    }
}

fn string_value(token: &TokenTree) -> Option<String> {
    let TokenTree::Literal(literal) = token else { return None };
    match syn::Lit::new(literal.clone()) {
        syn::Lit::Str(string) => Some(string.value()),
        _ => None,
    }
}
