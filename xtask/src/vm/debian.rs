//! Debian's packages, unpacked into the cache. Nothing is installed, and the machine's apt state is only read.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::cache_dir;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Packages that are unpacked into one folder, in whichever versions their suite has at the time.
pub struct Bundle {
    /// The folder's name. A bundle whose contents change needs a new name, or caches keep the old contents.
    pub name: &'static str,
    pub suite: &'static str,
    pub architecture: &'static str,
    pub packages: &'static [&'static str],
    /// Of `packages` and all that they depend on, only the packages whose names start with this are fetched.
    pub prefix: &'static str,
}

/// Returns the folder that holds a bundle's files, and fetches them if the cache does not have it.
pub fn unpacked(sh: &Shell, bundle: &Bundle) -> Result<PathBuf> {
    let cache = sh.create_dir(cache_dir()?.join("vm"))?;
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    let folder = cache.join(bundle.name);

    if !folder.exists() {
        eprintln!("fetching {} from {} into {}", bundle.packages.join(" and "), bundle.suite, folder.display());
        // The folder appears whole or not at all, and the next run clears away what an interrupted one left.
        let work = cache.join("partial");
        sh.remove_path(&work)?;
        let outcome = fetch(sh, bundle, &work).and_then(|files| Ok(fs::rename(files, &folder)?));
        sh.remove_path(&work)?;
        outcome.with_context(|| format!("cannot fetch {} from Debian's {}", bundle.packages[0], bundle.suite))?;
    }
    Ok(folder)
}

fn fetch(sh: &Shell, bundle: &Bundle, work: &Path) -> Result<PathBuf> {
    let apt = Apt::new(sh, work, bundle)?;
    apt.get().args(["update", "--error-on=any"]).run()?;
    let wanted = bundle.packages.iter().map(|package| format!("{package}/{}", bundle.suite));
    let plan = apt.get().args(["install", "--simulate", "--target-release", bundle.suite]).args(wanted).read()?;
    let versions = planned_versions(&plan, bundle.prefix);
    ensure!(!versions.is_empty(), "apt chose no package: {plan}");

    let downloads = sh.create_dir(work.join("downloads"))?;
    let files = work.join("files");
    let _inside = sh.push_dir(&downloads);
    apt.get().arg("download").args(versions).run()?;
    for package in sh.read_dir(&downloads)? {
        cmd!(sh, "dpkg-deb --extract {package} {files}").quiet().run()?;
    }
    Ok(files)
}

/// Reads lines such as `Inst name (version origin)`, and gives `name=version`.
fn planned_versions(plan: &str, prefix: &str) -> Vec<String> {
    let version = |line: &str| {
        let (name, rest) = line.strip_prefix("Inst ")?.split_once(" (")?;
        name.starts_with(prefix).then_some(format!("{name}={}", rest.split(' ').next()?))
    };
    plan.lines().filter_map(version).collect()
}

/// An apt that knows one suite and believes that nothing is installed. It keeps the machine's proxies and logins.
struct Apt<'a> {
    sh: &'a Shell,
    config: PathBuf,
}

impl<'a> Apt<'a> {
    fn new(sh: &'a Shell, folder: &Path, bundle: &Bundle) -> Result<Self> {
        let Bundle { suite, architecture, .. } = *bundle;
        let mirror = mirror(sh)?;
        let source = |suite| format!("deb [arch={architecture} signed-by={KEYRING}] {mirror} {suite} main\n");
        // Backports depend on their release.
        let sources: String = suite.strip_suffix("-backports").into_iter().chain([suite]).map(source).collect();

        sh.write_file(folder.join("sources.list"), sources)?;
        sh.write_file(folder.join("status"), "")?;
        for inner in ["lists/partial", "archives/partial", "empty"] {
            sh.create_dir(folder.join(inner))?;
        }
        let config = folder.join("apt.conf");
        let folder = folder.display();

        let settings = format!(
            r#"Dir::State "{folder}";
Dir::State::Lists "{folder}/lists";
Dir::State::status "{folder}/status";
Dir::Cache "{folder}";
Dir::Log "{folder}";
Dir::Etc::SourceList "{folder}/sources.list";
Dir::Etc::SourceParts "{folder}/empty";
Dir::Etc::Preferences "{folder}/preferences";
Dir::Etc::PreferencesParts "{folder}/empty";
APT::Architecture "{architecture}";
APT::Default-Release "";
APT::Install-Recommends "false";
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::Retries "3";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
Acquire::IndexTargets::deb::DEP-11-icons::DefaultEnabled "false";
Acquire::IndexTargets::deb::DEP-11-icons-small::DefaultEnabled "false";
#clear APT::Update;
"#
        );
        sh.write_file(&config, settings)?;
        Ok(Self { sh, config })
    }

    fn get(&self) -> Cmd<'a> {
        self.sh.cmd("apt-get").arg("-qq").arg("--config-file").arg(&self.config).env("LC_ALL", "C").quiet()
    }
}

/// Returns where this machine gets Debian from.
pub fn mirror(sh: &Shell) -> Result<String> {
    let format = "$(RELEASE) $(REPO_URI)";
    let sources = cmd!(sh, "apt-get indextargets --no-release-info --format {format}").read()?;
    let codename = codename(sh)?;
    let mirror = choose_mirror(&sources, &codename);
    mirror.map(String::from).with_context(|| format!("apt has no source for {codename}: add a Debian mirror to it"))
}

/// Returns which release of Debian this machine has.
pub fn codename(sh: &Shell) -> Result<String> {
    let os_release = sh.read_file("/etc/os-release")?;
    Ok(os_release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME=")).unwrap_or("stable").to_owned())
}

/// Picks Debian's main archive from apt's sources.
///
/// Other vendors name their suites after the release too, but only Debian's own archive has its updates.
fn choose_mirror<'a>(sources: &'a str, codename: &str) -> Option<&'a str> {
    let of_suite = |suite: &str| sources.lines().find_map(|line| line.strip_prefix(suite)?.strip_prefix(' '));
    [&format!("{codename}-updates"), codename, "stable"].into_iter().find_map(of_suite)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mirror_is_debians_main_archive_whatever_is_listed_first() {
        let sources = "trixie-security file:/security\ntrixie file:/vendor\ntrixie-updates file:/debian\n";
        assert_eq!(choose_mirror(sources, "trixie"), Some("file:/debian"));
        assert_eq!(
            choose_mirror("trixie-security file:/security\ntrixie file:/debian", "trixie"),
            Some("file:/debian")
        );
        assert_eq!(choose_mirror(sources, "bookworm"), None);
    }

    #[test]
    fn only_planned_packages_with_the_prefix_are_fetched() {
        let plan = "Inst kmod (30-1 Debian [amd64])\nInst linux-a (1:6.1-2 Debian [amd64]) []\nConf linux-a (1:6.1-2)";
        assert_eq!(planned_versions(plan, "linux-"), ["linux-a=1:6.1-2"]);
    }
}
