//! The guests' kernels, and the modules that they load.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::{Object, ObjectSection};
use xshell::{Shell, cmd};

use super::debian::Bundle;

/// Linux 6.1, the oldest that Net64 supports.
pub const OLDEST: Bundle = Bundle {
    name: "linux-bookworm",
    suite: "bookworm",
    architecture: "amd64",
    packages: &["linux-image-amd64"],
    prefix: "linux-",
};

/// Linux 6.12, which Debian 13 has.
pub const STABLE: Bundle = Bundle { name: "linux-trixie", suite: "trixie", ..OLDEST };

/// A kernel from backports, because no stable Debian kernel has zero-copy in both virtio-net and igb.
pub const NEWEST: Bundle = Bundle { name: "linux-trixie-backports", suite: "trixie-backports", ..OLDEST };

pub struct Kernel {
    /// The kernel's version, as `uname -r` gives it.
    pub release: String,
    pub image: PathBuf,
    /// The file of each module, by its name. Those that are built in have none.
    modules: BTreeMap<String, Option<PathBuf>>,
}

/// A kernel module.
pub struct Module {
    pub name: String,
    /// The module's file, uncompressed.
    pub contents: Vec<u8>,
}

impl Kernel {
    /// Finds the kernel among the files of its packages.
    pub fn find(files: &Path) -> Result<Self> {
        let no_kernel = || format!("{} holds no kernel: remove it, and it is fetched again", files.display());
        let mut releases = ["usr/lib/modules", "lib/modules"].into_iter().flat_map(|at| fs::read_dir(files.join(at)));
        let folder = releases.find_map(|mut entries| entries.next()).with_context(no_kernel)??;
        let release = folder.file_name().to_string_lossy().into_owned();
        let images = [files.join(format!("boot/vmlinuz-{release}")), folder.path().join("vmlinuz")];
        let image = images.into_iter().find(|image| image.is_file()).with_context(no_kernel)?;

        let built_in = fs::read_to_string(folder.path().join("modules.builtin")).with_context(no_kernel)?;
        let built_in = built_in.lines().filter_map(|path| Some((module_name(path.as_ref())?, None)));
        let loadable = crate::files_under(&folder.path())?.into_iter();
        let loadable = loadable.filter_map(|path| Some((module_name(&path)?, Some(path))));
        Ok(Self { release, image, modules: built_in.chain(loadable).collect() })
    }

    /// Returns whether the kernel has a module of this name, loadable or built in.
    pub fn has_module(&self, name: &str) -> bool {
        self.modules.contains_key(name)
    }

    /// Returns the named modules and all that they need, in an order in which they load.
    pub fn modules(&self, sh: &Shell, names: &[&str]) -> Result<Vec<Module>> {
        let mut ordered = Vec::new();
        for name in names {
            self.add_module(sh, name, &mut ordered)?;
        }
        Ok(ordered)
    }

    fn add_module(&self, sh: &Shell, name: &str, ordered: &mut Vec<Module>) -> Result<()> {
        let name = name.replace('-', "_");
        let file = self.modules.get(&name).with_context(|| format!("Linux {} has no module {name}", self.release))?;
        let Some(file) = file else { return Ok(()) };
        if ordered.iter().any(|module| module.name == name) {
            return Ok(());
        }

        // With these flags, a file that is not compressed passes through.
        let contents = cmd!(sh, "xz --decompress --stdout --force {file}").quiet().output()?.stdout;
        for needed in dependencies(&contents).with_context(|| format!("cannot read {}", file.display()))? {
            self.add_module(sh, &needed, ordered)?;
        }
        ordered.push(Module { name, contents });
        Ok(())
    }
}

fn module_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

fn dependencies(module: &[u8]) -> Result<Vec<String>> {
    let elf = object::read::elf::ElfFile64::<object::Endianness>::parse(module)?;
    let info = String::from_utf8_lossy(elf.section_by_name(".modinfo").context("it has no .modinfo")?.data()?);
    let list = info.split('\0').find_map(|field| field.strip_prefix("depends=")).unwrap_or_default();
    Ok(list.split_terminator(',').map(String::from).collect())
}
