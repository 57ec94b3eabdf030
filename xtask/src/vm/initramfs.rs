//! A guest's only file system.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cpio::NewcBuilder;
use xshell::{Shell, cmd};

use super::kernel::Module;

const FOLDER: u32 = 0o040_755;
const FILE: u32 = 0o100_755;

/// An archive in a file that has no name, and so cannot be left behind.
pub struct Initramfs {
    archive: File,
    paths: BTreeSet<PathBuf>,
}

impl Initramfs {
    /// Starts with `init.sh`, and the static BusyBox that runs it.
    pub fn new(busybox: &Path) -> Result<Self> {
        let mut initramfs = Self { archive: tempfile::tempfile()?, paths: BTreeSet::from(["/".into()]) };
        initramfs.add("/init".as_ref(), FILE, include_bytes!("init.sh"))?;
        initramfs.add("/bin/busybox".as_ref(), FILE, &read(busybox)?)?;
        Ok(initramfs)
    }

    /// Adds kernel modules, which the guest loads in this order.
    pub fn add_modules(&mut self, modules: Vec<Module>) -> Result<()> {
        for (index, Module { name, contents }) in modules.iter().enumerate() {
            self.add(format!("/modules/{index:02}-{name}.ko").as_ref(), FILE, contents)?;
        }
        Ok(())
    }

    /// Adds a program that loads no libraries.
    pub fn add_static_program(&mut self, program: &Path, in_guest: &Path) -> Result<()> {
        self.add(in_guest, FILE, &read(program)?)
    }

    /// Adds one of the host's programs, with the libraries that it loads.
    pub fn add_program(&mut self, sh: &Shell, program: &Path, in_guest: &Path) -> Result<()> {
        self.add_static_program(program, in_guest)?;
        let libraries = cmd!(sh, "ldd {program}").env_remove("LD_LIBRARY_PATH").read()?;
        for library in libraries.split_whitespace().filter(|word| word.starts_with('/')).map(Path::new) {
            self.add(library, FILE, &read(library)?)?;
        }
        Ok(())
    }

    /// Ends the archive with the test programs that the guest is to run, each given as the words of a command.
    pub fn finish(mut self, commands: &[Vec<String>]) -> Result<File> {
        let mut script = String::new();
        for command in commands {
            let words: Vec<_> = command.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
            // A program that crashes prints no result of its own.
            script += &format!("{} || echo \"test result: FAILED. a program ended with $?\"\n", words.join(" "));
        }
        self.add("/command".as_ref(), FILE, script.as_bytes())?;
        Ok(cpio::newc::trailer(self.archive)?)
    }

    fn add(&mut self, path: &Path, mode: u32, contents: &[u8]) -> Result<()> {
        if !self.paths.insert(path.to_owned()) {
            return Ok(());
        }
        if let Some(parent) = path.parent() {
            self.add(parent, FOLDER, &[])?;
        }
        let name = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
        let mut entry = NewcBuilder::new(name).mode(mode).write(&self.archive, contents.len().try_into()?);
        entry.write_all(contents)?;
        entry.finish()?;
        Ok(())
    }
}

/// Returns the path by which QEMU can open a finished archive, for as long as this process keeps that open.
pub fn path_of(archive: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), archive.as_raw_fd()).into()
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
