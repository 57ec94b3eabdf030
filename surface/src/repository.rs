//! The checkout, its history, and the releases in that history.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

/// The path of the list of releases, from the top of the checkout.
pub const RELEASES_FILE: &str = "surface/releases.txt";

/// Returns the top of the checkout that cargo is running in.
///
/// The variable is read at run time first, because two checkouts may share a target folder and so a test binary.
pub fn checkout() -> PathBuf {
    let package = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let top = Path::new(&package).ancestors().find(|folder| folder.join(RELEASES_FILE).is_file());
    top.unwrap_or(Path::new(".")).to_owned()
}

/// Returns the path of a file in `surface/fixtures/`, which has a folder of stored files for each release, and for
/// each version of the list file.
pub fn fixture(name: &str) -> PathBuf {
    checkout().join("surface/fixtures").join(name)
}

/// Runs git in the checkout, and returns its output.
pub fn git(arguments: &[&str]) -> Result<Vec<u8>> {
    let output = Command::new("git")
        // Under `cargo xtask test --sudo`, the checkout belongs to another user.
        .args(["-c", "safe.directory=*"])
        .args(arguments)
        .current_dir(checkout())
        .output()
        .context("cannot run git")?;

    ensure!(
        output.status.success(),
        "`git {}` failed: {}The tests of releases need a clone with its history: try `git fetch --unshallow`",
        arguments.join(" "),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(output.stdout)
}

/// Runs git in the checkout, and returns its output as text.
pub fn git_text(arguments: &[&str]) -> Result<String> {
    Ok(String::from_utf8(git(arguments)?)?)
}

/// One line of [`RELEASES_FILE`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    /// The version, such as `0.1.0`.
    pub version: String,
    /// The full hash of the commit.
    pub commit: String,
}

impl Release {
    /// Returns every release of this checkout, oldest first.
    pub fn all() -> Result<Vec<Self>> {
        Self::parse_list(&fs::read_to_string(checkout().join(RELEASES_FILE))?)
    }

    /// Parses the text of [`RELEASES_FILE`].
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let mut releases = Vec::new();
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            match line.split_once(' ') {
                Some((version, commit)) if is_full_hash(commit) => {
                    releases.push(Self { version: version.to_owned(), commit: commit.to_owned() });
                }
                _ => bail!("{RELEASES_FILE}: {line:?} is not a version and a commit's full hash"),
            }
        }
        Ok(releases)
    }

    /// Returns the version of the node protocol that this release speaks.
    pub fn protocol_version(&self) -> Result<u16> {
        let declaration = "pub const VERSION: u16 = ";
        let line = git_text(&["grep", "-hF", declaration, &self.commit, "--", "abi/src"])?;
        let number = line.trim().trim_start_matches(declaration).trim_end_matches(';');
        number.parse().with_context(|| format!("cannot find the protocol version of {} in {line:?}", self.version))
    }
}

/// Only a full hash will do for a release: a branch or a tag could move, and a short hash could become ambiguous.
fn is_full_hash(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
