//! The commented default file, which is made from the flags' help.

use std::fmt::Write;

use clap::{Arg, ArgAction};

use super::{Flags, RELOADABLE, TABLES, parser};

const HEAD: &str = "\
# Settings for `net64 router --config FILE`. Check them with `net64 config --check FILE`.
#
# Each key is also a flag, as in --max-nodes, and a variable, as in NET64_MAX_NODES. A flag overrules a variable, and
# both overrule this file. SIGHUP reloads the keys that are marked \"Reloads\". The others change only with a restart
# or `--takeover`.
#
# A key that is commented out shows its default value. If the default is not a fixed value, the text above the key
# describes it, and the key shows an example.
";

const TAIL: &str = "
# Any setting under Pools can be given again for one port or a range. These tables must come last. Reloads.
#[pool.7777]
#idle-timeout = \"2m\"

# Limits for one user's nodes: the only ports that they may have, whether they may be in a pool, and how many there may
# be. Other isolated users are kept off these ports, unless they are given them too. Reloads.
#[confine.game]
#port = [7777]
#pools = true
#max-nodes = 4
";

/// Returns a settings file in which every key is described and commented out.
pub fn template() -> String {
    let mut text = HEAD.to_owned();
    let mut heading = None;
    for flag in parser::<Flags>().get_arguments().filter(|flag| !TABLES.contains(&flag.get_long().unwrap_or_default()))
    {
        if heading != flag.get_help_heading() {
            heading = flag.get_help_heading();
            _ = writeln!(text, "\n## {}", heading.unwrap_or_default());
        }
        _ = writeln!(text, "\n{}\n#{}", comment_of(flag), line_of(flag));
    }
    text + TAIL
}

/// Returns the comment above a flag's key: its help, its choices, and whether it is reloaded.
fn comment_of(flag: &Arg) -> String {
    let mut help = flag.get_help().unwrap_or_default().to_string() + ".";
    let choices: Vec<_> = flag.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    if !choices.is_empty() && !flag.is_require_equals_set() {
        _ = write!(help, " One of {}.", choices.join(", "));
    }
    if flag.get_long().is_some_and(|name| name != "placement" && RELOADABLE.contains(&name)) {
        help += " Reloads.";
    }

    let options = textwrap::Options::new(118).initial_indent("# ").subsequent_indent("# ");
    textwrap::fill(&help, options.word_splitter(textwrap::WordSplitter::NoHyphenation))
}

/// Returns advice on how to write a flag's key in a file.
pub(super) fn advice(flag: &Arg) -> String {
    format!("write it as in {}", line_of(flag))
}

/// Returns a line that sets a flag's key to its default, or to an example.
fn line_of(flag: &Arg) -> String {
    let name = flag.get_long().unwrap_or_default();
    let help = flag.get_help().unwrap_or_default().to_string();
    let default = flag.get_default_values().first().and_then(|value| value.to_str());
    let stated = help.rsplit_once("[default: ").map(|(_, rest)| rest.trim_end_matches(']'));

    let value = match example(name).or(default).or(stated).unwrap_or_default() {
        _ if flag.is_require_equals_set() => "false".to_owned(),
        number if number.parse::<u32>().is_ok() => number.to_owned(),
        text => format!("{text:?}"),
    };
    match flag.get_action() {
        ArgAction::Append => format!("{name} = [{value}]"),
        _ => format!("{name} = {value}"),
    }
}

/// Returns an example for a setting that has no fixed default.
fn example(name: &str) -> Option<&'static str> {
    Some(match name {
        "iface" => "eth0",
        "listen" => "0.0.0.0",
        "control" => "/run/net64/control",
        "state-dir" => "/var/lib/net64",
        "xdp-filter" => "/sys/fs/bpf/filter",
        "allow-user" => "game",
        "trust-user" => "studio",
        "allow-admin" => "operator",
        "user" => "net64",
        "metrics" => "127.0.0.1:9464",
        "node-frames" => "4096",
        "deny" => "198.51.100.0/24",
        "allow" => "192.0.2.7",
        "loops" | "pin" => "1",
        _ => return None,
    })
}
