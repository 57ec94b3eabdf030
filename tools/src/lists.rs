//! `net64 deny` and `net64 allow`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use net64_router::admin::Request;
use net64_router::{Cidr, Listing, Lists};

use crate::control::ControlArg;

#[derive(clap::Args)]
pub struct Args {
    /// Addresses, or ranges such as 198.51.100.0/24. With none, the list is printed
    #[arg(value_name = "CIDR")]
    ranges: Vec<Cidr>,
    /// Read more ranges from this file, or from standard input if it is "-". It has one range a line, and comments
    /// after #. For `allow`, the comment "# metered" does for its line what --metered does
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Take the ranges off the list
    #[arg(long)]
    remove: bool,
    #[command(flatten)]
    control: ControlArg,
}

#[derive(clap::Args)]
pub struct AllowArgs {
    #[command(flatten)]
    args: Args,
    /// Exempt the ranges only from a wider `deny`, and not from the flood budgets. Use this for wide ranges, since
    /// source addresses can be forged
    #[arg(long, conflicts_with = "remove")]
    metered: bool,
}

pub fn deny(args: Args) -> Result<()> {
    run(args, Listing::Deny)
}

pub fn allow(AllowArgs { args, metered }: AllowArgs) -> Result<()> {
    run(args, if metered { Listing::AllowMetered } else { Listing::Allow })
}

fn run(Args { ranges, file, remove, control }: Args, listing: Listing) -> Result<()> {
    let control = control.path();
    let denied = listing == Listing::Deny;
    if ranges.is_empty() && file.is_none() {
        ensure!(!remove, "name the ranges to remove");
        return crate::unless_cut_off(print(&Request::Lists.ask(control.as_deref())?, denied));
    }

    let mut ranges = ranges;
    let mut metered = Vec::new();
    if let Some(path) = &file {
        for Entry { range, is_metered } in read(path)? {
            if is_metered && listing == Listing::Allow && !remove {
                metered.push(range);
            } else {
                ranges.push(range);
            }
        }
    }

    if !metered.is_empty() {
        Request::List { ranges: metered, listing: Listing::AllowMetered }.ask::<()>(control.as_deref())?;
    }
    let request = if remove { Request::Unlist { ranges, denied } } else { Request::List { ranges, listing } };
    request.ask(control.as_deref())
}

/// Prints the deny list or the allow list, in the form that `--file` reads.
fn print(lists: &Lists, denied: bool) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    for (range, &listing) in lists.iter().filter(|&(_, &listing)| (listing == Listing::Deny) == denied) {
        writeln!(out, "{range}{}", if listing == Listing::AllowMetered { " # metered" } else { "" })?;
    }
    out.flush()
}

/// One line of a file of ranges.
struct Entry {
    range: Cidr,
    /// Whether the line's comment is "metered".
    is_metered: bool,
}

fn read(path: &Path) -> Result<Vec<Entry>> {
    let text = if path == "-" { io::read_to_string(io::stdin()) } else { std::fs::read_to_string(path) };
    let text = text.with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");

    let mut entries = Vec::new();
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        let (range, comment) = line.split_once('#').unwrap_or((line, ""));
        let range = range.trim();
        if !range.is_empty() {
            let range = range.parse().map_err(|why| anyhow!("{}, line {number}: {range:?}: {why}", path.display()))?;
            entries.push(Entry { range, is_metered: comment.trim() == "metered" });
        }
    }
    Ok(entries)
}
