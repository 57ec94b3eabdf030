//! `net64 deny` and `net64 allow`.

mod annotation;
mod feed;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use annotation::{Annotation, LAST_SECOND};
use anyhow::{Result, ensure};
use net64_router::Listing;
use net64_router::list_changes::{self, Change, ChangeRequest, Changed, Group, Terms};

use crate::control::ControlArg;
use crate::hosts::Ranges;
use crate::text::inert;

/// How many ranges a note names.
const RANGES_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Addresses, host names, or ranges such as 198.51.100.0/24. With none, the list is printed
    #[arg(value_name = "CIDR")]
    ranges: Vec<Ranges>,
    /// Read up to 500,000 more ranges from this file, or from standard input if it is "-". It can have a range on each
    /// line, or be CSV, JSON or what `ipset save` prints, and may be gzipped
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Where a file has addresses in several places, read only those in this column, under this JSON key, or in this
    /// ipset. A column is given by its number or its heading
    #[arg(long, value_name = "NAME", requires = "file")]
    field: Vec<String>,
    /// Only for what the ranges send to this port of the router [default: every port]
    #[arg(long, value_name = "N", value_parser = parse_port)]
    port: Option<NonZeroU16>,
    /// Only for this long, such as 90s, 1h or 7d [default: until they are removed]
    #[arg(long = "for", value_name = "TIME", value_parser = parse_lifetime, conflicts_with = "remove")]
    lifetime: Option<Duration>,
    /// Take the ranges off the list
    #[arg(long)]
    remove: bool,
    /// Make the change even if the router cannot save it, in which case it ends with the router
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    control: ControlArg,
}

#[derive(clap::Args)]
pub struct AllowArgs {
    #[command(flatten)]
    args: Args,
    /// Exempt the ranges only from a wider `deny`, and not from the flood budgets. Use this for wide ranges, since
    /// source addresses can be forged. In a file, the comment "# metered" does the same for its line
    #[arg(long, conflicts_with = "remove")]
    metered: bool,
}

fn parse_port(text: &str) -> Result<NonZeroU16, &'static str> {
    text.parse().map_err(|_| "give one port from 1 to 65535")
}

pub fn parse_lifetime(text: &str) -> Result<Duration, &'static str> {
    // humantime would take the M of "30M" for months.
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero() && !text.ends_with('M'));
    time.ok_or("give a time with its unit, such as 90s, 30m, 1h or 7d")
}

/// Returns the first whole second at which `lifetime` from now is over.
pub fn expiry_after(lifetime: Duration) -> u64 {
    let end = since_1970().saturating_add(lifetime);
    end.as_secs().saturating_add((end.subsec_nanos() > 0).into()).min(LAST_SECOND)
}

fn since_1970() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub fn deny(args: Args) -> Result<()> {
    run(args, Listing::Deny)
}

pub fn allow(AllowArgs { args, metered }: AllowArgs) -> Result<()> {
    run(args, if metered { Listing::AllowMetered } else { Listing::Allow })
}

fn run(Args { ranges, file, field, port, lifetime, remove, force, control }: Args, listing: Listing) -> Result<()> {
    let control = control.path();
    if ranges.is_empty() && file.is_none() {
        ensure!(!remove, "name the ranges to remove");
        ensure!(lifetime.is_none(), "name the ranges to list");
        return crate::unless_cut_off(print(&list_changes::fetch(control.as_deref())?, listing, port));
    }

    let feed = file.as_deref().map(|path| feed::read(path, &field)).transpose()?.unwrap_or_default();
    for note in &feed.notes {
        eprintln!("net64: {}", inert(note));
    }

    let terms = Terms { listing, port, until: lifetime.map(expiry_after) };
    let named: BTreeSet<_> = ranges.into_iter().flat_map(|Ranges(ranges)| ranges).collect();
    let read = feed.entries.into_iter().map(|(range, annotation)| (range, annotation.over(terms)));
    let now = since_1970().as_secs();
    let entries = named.iter().map(|&range| (range, terms)).chain(read);
    let groups = Group::gather(entries.filter(|(_, terms)| terms.until.is_none_or(|until| until > now)));

    let change = if remove { Change::Remove(groups) } else { Change::Add(groups) };
    submit(ChangeRequest { change, named, force }, control.as_deref()).map(drop)
}

/// Has the router make a change, and says what it left undone.
pub fn submit(request: ChangeRequest, control: Option<&Path>) -> Result<Changed> {
    let changed = request.ask(control)?;
    note_each(&changed.kept_allowed, |range| {
        format!("{range} stays on the allow list: `net64 deny {range}` would move it")
    });
    note_each(&changed.kept_banned, |range| {
        format!("{range} is allowed once its temporary ban ends: `net64 allow {range}` would end that now")
    });
    note_each(&changed.still_allowed, |(range, port)| {
        format!("{range} is still allowed on port {port}: `net64 allow --remove {range} --port {port}` ends that")
    });
    note_each(&changed.in_settings, |range| {
        format!(
            "{range} is in the router's settings, and is back at the next start or reload unless you remove it there"
        )
    });
    if let Some(reason) = &changed.not_saved {
        eprintln!("net64: the change is in force, but will end with the router: {}", inert(reason));
    }
    Ok(changed)
}

/// Prints a note on each of the first few entries, and counts the rest.
fn note_each<T>(entries: &[T], note: impl Fn(&T) -> String) {
    for entry in entries.iter().take(RANGES_SHOWN) {
        eprintln!("net64: {}", note(entry));
    }
    if entries.len() > RANGES_SHOWN {
        eprintln!("net64: the same goes for {} more", entries.len() - RANGES_SHOWN);
    }
}

/// Prints the list that `listing` is on, in the form that `--file` reads. With a `port`, it leaves out other ports' entries.
fn print(groups: &[Group], listing: Listing, port: Option<NonZeroU16>) -> io::Result<()> {
    let is_wanted = |terms: &Terms| {
        terms.listing.is_on_list_of(listing) && (port.is_none() || terms.port.is_none() || terms.port == port)
    };
    let mut entries: Vec<_> = Group::entries(groups).filter(|(_, terms)| is_wanted(terms)).collect();
    entries.sort();

    let mut out = io::BufWriter::new(io::stdout().lock());
    for (range, terms) in entries {
        writeln!(out, "{range}{}", Annotation::of(terms))?;
    }
    out.flush()
}
