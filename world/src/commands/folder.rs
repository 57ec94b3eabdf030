//! The folder in which a world is kept.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use net64_world::wire::Secret;

/// How long to wait for a lock, because the processes of a world that has been killed take a moment to go.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, clap::Args)]
pub struct Folder {
    /// Where the world is kept
    #[arg(long = "world", value_name = "FOLDER", default_value = "world-data", env = "NET64_WORLD")]
    pub path: PathBuf,
}

impl Folder {
    pub fn database(&self) -> PathBuf {
        self.path.join("world.db")
    }

    /// Returns the folder that really holds the database, which is another if the database is a symbolic link.
    pub fn of_database(&self) -> Self {
        if self.database().is_symlink()
            && let Ok(real) = self.database().canonicalize()
            && let Some(parent) = real.parent()
        {
            return Self { path: parent.to_owned() };
        }
        self.clone()
    }

    /// Makes the folder if need be, and takes one of its locks. The lock lasts for as long as the returned file is
    /// open.
    pub fn lock(&self, name: &str) -> Result<File> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
            File::options().append(true).create(true).open(self.path.join(name))
        };
        let file = open().with_context(|| format!("cannot write in {}", self.path.display()))?;

        let start = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                Err(TryLockError::WouldBlock) => {
                    bail!(
                        "a world is already running in {}: stop it, or give this one another --world",
                        self.path.display()
                    )
                }
                Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", self.path.display()),
            }
        }
    }

    /// Reads the world's secret.
    pub fn secret(&self) -> Result<Secret> {
        let path = self.path.join("secret");
        let text = fs::read_to_string(&path).with_context(|| {
            format!("cannot read {}; start `net64-world serve` here, or name its folder with --world", path.display())
        })?;
        Secret::from_hex(text.trim_start_matches('\u{feff}')).with_context(|| {
            format!("{} is not 64 hexadecimal digits; remove it, and the world makes another", path.display())
        })
    }

    /// Reads the world's secret, after saving `new` if there is none. The caller must hold one of the folder's locks.
    pub fn secret_or(&self, new: Secret) -> Result<Secret> {
        let path = self.path.join("secret");
        if !path.exists() {
            // The file is renamed into place, so that it appears whole or not at all.
            let draft = self.path.join("secret.new");
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            writeln!(file, "{}", new.to_hex())?;
            file.sync_all()?;
            fs::rename(draft, path)?;
        }
        self.secret()
    }
}
