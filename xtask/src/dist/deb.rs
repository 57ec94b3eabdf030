//! Runs cargo-deb, after writing the files of the package that are not in the checkout.
//!
//! `[package.metadata.deb]` in `tools/Cargo.toml` says what the package holds.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::notices;
use crate::cargo_tools::CARGO_DEB;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAINTAINER: &str = "The Net64 project <packages@net64.example>";

/// The settings in which the packaged file departs from the router's defaults.
const SETTINGS: &[(&str, &str)] = &[("allow-user", r#"["net64-node"]"#), ("metrics", r#""127.0.0.1:9464""#)];

/// Packages this build of `net64`, and returns the file that it made in `folder`.
pub fn build(sh: &Shell, net64: &Path, folder: &Path) -> Result<PathBuf> {
    let cargo_deb = CARGO_DEB.install(sh)?;
    let date = source_date(sh)?;

    // cargo-deb packages only a release build, so any build is staged as one in a target folder of its own.
    let target = sh.create_temp_dir()?;
    let release = sh.create_dir(target.path().join("release"))?;
    sh.copy_file(net64, &release)?;
    generate_files(sh, net64, &date, &release.join("generated"))?;

    let deb = cmd!(sh, "{cargo_deb} --package net64 --locked --no-build --strip --compress-system --output {folder}")
        .args(["--maintainer", MAINTAINER])
        .env("CARGO_TARGET_DIR", target.path())
        .env("SOURCE_DATE_EPOCH", &date)
        .read()?;
    Ok(deb.into())
}

/// Returns the time that every file is given: that of the last commit, so that one commit makes one package.
fn source_date(sh: &Shell) -> Result<String> {
    if let Ok(date) = sh.var("SOURCE_DATE_EPOCH") {
        return Ok(date);
    }
    match cmd!(sh, "git log -1 --format=%ct").ignore_stderr().read() {
        Ok(date) => Ok(date),
        Err(_) => Ok(cmd!(sh, "date +%s").read()?),
    }
}

/// Writes the settings, the completions, the manual pages, the changelog and the licence notices into `folder`.
fn generate_files(sh: &Shell, net64: &Path, date: &str, folder: &Path) -> Result<()> {
    let defaults = cmd!(sh, "{net64} config").env_clear().read()?;
    sh.write_file(folder.join("net64.toml"), with_settings(&defaults, SETTINGS)?)?;
    for shell in ["bash", "fish", "zsh"] {
        sh.write_file(folder.join(shell), cmd!(sh, "{net64} completions {shell}").read()? + "\n")?;
    }
    let pages = sh.create_dir(folder.join("man"))?;
    cmd!(sh, "{net64} man {pages}").quiet().run()?;

    let documents = folder.join("doc");
    let date = cmd!(sh, "date --utc --rfc-email --date @{date}").read()?;
    let changelog =
        format!("net64 ({VERSION}) unstable; urgency=medium\n\n  * Net64 {VERSION}.\n\n -- {MAINTAINER}  {date}\n");
    sh.write_file(documents.join("changelog"), changelog)?;
    sh.write_file(documents.join("third-party-notices"), notices::gather(sh)?)?;

    Ok(cmd!(sh, "gzip --best --no-name --recursive {pages} {documents}").quiet().run()?)
}

/// Puts each setting in place of the comment that shows its default.
fn with_settings(defaults: &str, settings: &[(&str, &str)]) -> Result<String> {
    let mut lines: Vec<String> = defaults.lines().map(String::from).collect();
    for (key, value) in settings {
        let start = format!("{key} = ");
        let line = lines.iter_mut().find(|line| line.trim_start_matches(['#', ' ']).starts_with(&start));
        *line.with_context(|| format!("`net64 config` does not show `{key}`"))? = start + value;
    }
    Ok(lines.join("\n") + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_replaces_its_own_default_and_must_have_one() {
        let defaults = "# Which port\n# port = 1\n# port-range = 2";
        assert_eq!(with_settings(defaults, &[("port", "7")]).unwrap(), "# Which port\nport = 7\n# port-range = 2\n");
        assert!(with_settings(defaults, &[("range", "7")]).is_err());
    }
}
