//! Describing a command line, a JSON document or a settings file as the lines of a snapshot.

use clap::{Arg, ArgAction, Command};
use serde_json::Value;

/// Returns a line for each command, argument, short form and choice that the program's help shows.
pub fn command_line(mut program: Command) -> Vec<String> {
    program.build();
    let mut lines = Vec::new();
    describe_command(&program, program.get_name(), &mut lines);
    lines
}

/// Adds the lines of `command` and of its subcommands. `invocation` is what a user types to run it.
fn describe_command(command: &Command, invocation: &str, lines: &mut Vec<String>) {
    lines.push(invocation.to_owned());

    for argument in command.get_arguments() {
        if argument.is_hide_set() || argument.get_id() == "help" {
            continue;
        }
        let name = match argument.get_long() {
            Some(long) => format!("--{long}"),
            None => format!("argument {}", argument.get_index().unwrap_or_default()),
        };
        for fact in argument_facts(argument) {
            lines.push(format!("{invocation} {name} {fact}"));
        }
    }

    for subcommand in command.get_subcommands() {
        if !subcommand.is_hide_set() && subcommand.get_name() != "help" {
            describe_command(subcommand, &format!("{invocation} {}", subcommand.get_name()), lines);
        }
    }
}

/// Returns what a script may rely on about one argument.
fn argument_facts(argument: &Arg) -> Vec<String> {
    let mut facts = Vec::new();

    if argument.get_num_args().unwrap_or_default().min_values() > 0 {
        facts.push("takes a value".to_owned());
    } else {
        facts.push("needs no value".to_owned());
    }
    if !argument.is_required_set() {
        facts.push("is optional".to_owned());
    }
    if matches!(argument.get_action(), ArgAction::Append) {
        facts.push("can be repeated".to_owned());
    }
    if let Some(short) = argument.get_short() {
        facts.push(format!("is also -{short}"));
    }
    if let Some(variable) = argument.get_env() {
        facts.push(format!("is also {}", variable.display()));
    }
    for choice in argument.get_possible_values() {
        if !choice.is_hide_set() {
            facts.push(format!("can be {}", choice.get_name()));
        }
    }
    facts
}

/// Returns a line for each field of a JSON document, with its type. Each line starts with `path`.
///
/// A null shows no type, so the example should have none.
pub fn fields(path: &str, example: &Value) -> Vec<String> {
    match example {
        Value::Object(map) => map.iter().flat_map(|(key, value)| fields(&format!("{path}.{key}"), value)).collect(),
        Value::Array(items) => items.iter().flat_map(|item| fields(&format!("{path}[]"), item)).collect(),
        Value::Null => vec![path.to_owned()],
        Value::Bool(_) => vec![format!("{path}: boolean")],
        Value::Number(_) => vec![format!("{path}: number")],
        Value::String(_) => vec![format!("{path}: string")],
    }
}

/// Returns a line for each key of a TOML template. In a template, `#key = value` shows a default, and `# text` is a comment.
pub fn settings(template: &str) -> Vec<String> {
    let mut keys = Vec::new();
    let mut table = None;

    for line in template.lines() {
        let line = line.strip_prefix('#').unwrap_or(line);
        if line.starts_with([' ', '#']) {
            continue;
        }
        if line.starts_with('[') {
            table = Some(line);
        } else if let Some((key, _)) = line.split_once(" = ") {
            keys.push(match table {
                Some(table) => format!("{table} {key}"),
                None => key.to_owned(),
            });
        }
    }
    keys
}
