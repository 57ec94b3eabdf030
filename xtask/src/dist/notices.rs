//! The licences of other people's crates, which must go wherever the program that contains them goes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

/// How the names of licence files start, in lower case.
const NOTICE_FILES: [&str; 5] = ["copying", "copyright", "licen", "notice", "unlicense"];

pub fn print() -> Result<()> {
    let notices = gather(&crate::shell()?)?;
    Ok(io::Write::write_all(&mut io::stdout(), notices.as_bytes())?)
}

/// Lists each crate in `net64` and in its preload library with its licence and authors, and then gives each distinct text
/// once.
pub fn gather(sh: &Shell) -> Result<String> {
    let format = "{p}";
    let packages = ["--package=net64", "--package=net64-preload"];
    let tree = cmd!(sh, "cargo tree --locked {packages...} --edges normal,no-proc-macro --prefix none -f {format}");
    let tree = tree.read()?;
    let linked: BTreeSet<&str> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let metadata = cmd!(sh, "cargo metadata --locked --format-version 1 --filter-platform host-tuple").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut notices = String::from("net64 contains Rust's standard library (MIT OR Apache-2.0) and these crates:\n\n");
    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let field = |name: &str| package[name].as_str().with_context(|| format!("{} has no {name}", package["id"]));
        // The tree shows our own crates with their paths, so they do not match.
        let name = format!("{} v{}", field("name")?, field("version")?);
        if !linked.contains(name.as_str()) {
            continue;
        }
        let authors = package["authors"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let authors: String = authors.map(|author| format!("\n    {author}")).collect();
        writeln!(notices, "{name}: {}{authors}", field("license")?)?;
        for text in texts_in(Path::new(field("manifest_path")?).with_file_name("").as_path())? {
            texts.entry(text).or_default().push(name.clone());
        }
    }

    for (text, crates) in texts {
        writeln!(notices, "\n{}\n{}\n\n{text}", "=".repeat(80), crates.join("\n"))?;
    }
    Ok(notices)
}

fn texts_in(folder: &Path) -> Result<BTreeSet<String>> {
    let mut texts = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if entry.path().is_file() && NOTICE_FILES.iter().any(|start| name.starts_with(start)) {
            texts.insert(String::from_utf8_lossy(&fs::read(entry.path())?).trim().to_owned());
        }
    }
    Ok(texts)
}
