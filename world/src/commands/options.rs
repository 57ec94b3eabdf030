//! The flags that `serve` passes on to each node, and the files that they name.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use net64_world::shard::Settings;
use net64_world::sim::Tick;
use net64_world::space::Geodetic;
use net64_world::store::{Database, Spawn};
use net64_world::wire::Secret;

use super::folder::Folder;
use super::parse_metres;

/// The variable that carries PostgreSQL's URL to the nodes. The URL may have a password, which `ps` would show in a
/// flag.
pub const POSTGRES_VARIABLE: &str = "NET64_WORLD_POSTGRES";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub folder: Folder,
    /// Share the world among the hosts of a cluster, and keep it in this database. Each host needs a `net64-cluster`
    #[arg(long, value_name = "URL", env = POSTGRES_VARIABLE, hide_env_values = true, requires = "shards")]
    pub postgres: Option<String>,
    /// The most play that a crash may lose. Play pauses rather than get further ahead of the database
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_interval)]
    save_interval: Duration,
    /// Where new characters start, in degrees north and east. Four regions meet at the default
    #[arg(long, value_name = "LAT,LON", default_value = "0,0", allow_hyphen_values = true)]
    spawn: Geodetic,
    /// How far from there they are scattered
    #[arg(long, value_name = "METRES", default_value_t = 250.0, value_parser = parse_metres)]
    spread: f64,
    /// What shapes the terrain of a new world
    #[arg(long, value_name = "N", default_value_t = 64)]
    seed: u64,
    /// What is this near is in every snapshot, twice as far in every second, and the rest in every third
    #[arg(long, value_name = "METRES", default_value_t = Settings::default().near, value_parser = parse_metres)]
    near: f64,
    /// Have each shard record its inputs in a journal in this folder, for `replay`
    #[arg(long, value_name = "FOLDER")]
    record: Option<PathBuf>,
    /// Have each shard print its figures this often
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    report: Option<Duration>,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| (500..=3_600_000).contains(&time.as_millis()));
    time.ok_or("give a time from 500ms to 1h, with its unit")
}

fn ticks(time: Duration) -> u32 {
    (time.as_secs_f64() * f64::from(Tick::RATE)) as u32
}

fn path_flag(flag: &str, path: &Path) -> OsString {
    let mut argument = OsString::from(flag);
    argument.push(path);
    argument
}

/// What a store is made from.
pub struct OpenDatabase {
    pub database: Database,
    pub secret: Secret,
}

impl Options {
    /// Returns the flags that give a node these options, apart from PostgreSQL's URL.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let Self { folder, postgres: _, save_interval, spawn, spread, seed, near, record, report } = self;
        let mut arguments: Vec<OsString> = vec![
            format!("--save-interval={}ms", save_interval.as_millis()).into(),
            format!("--spawn={},{}", spawn.latitude, spawn.longitude).into(),
            format!("--spread={spread}").into(),
            format!("--seed={seed}").into(),
            format!("--near={near}").into(),
        ];
        if let Some(interval) = report {
            arguments.push(format!("--report={}ms", interval.as_millis()).into());
        }
        arguments.push(path_flag("--world=", &folder.path));
        if let Some(folder) = record {
            arguments.push(path_flag("--record=", folder));
        }
        arguments
    }

    pub fn settings(&self, index: u8, shards: u8, fence: Option<u64>) -> Settings {
        Settings {
            index,
            shards,
            fence,
            save_interval: ticks(self.save_interval),
            near: self.near,
            ..Settings::default()
        }
    }

    pub fn ticks_between_reports(&self) -> Option<u32> {
        self.report.map(ticks)
    }

    /// Keeps every other process on this host from running the world's store, until the returned file is closed.
    pub fn lock_store(&self) -> Result<File> {
        self.folder.of_database().lock("store.lock")
    }

    /// Opens the world's database, and creates the world if it is new. The caller must hold the store's lock.
    pub fn open_database(&self) -> Result<OpenDatabase> {
        let spawn = Spawn { centre: self.spawn, radius: self.spread };
        let Some(url) = &self.postgres else {
            let database = Database::open(&self.folder.database(), self.seed, spawn)?;
            let secret = self.folder.secret_or(Secret::random())?;
            return Ok(OpenDatabase { database, secret });
        };

        let proposal = self.folder.secret().unwrap_or_else(|_| Secret::random());
        let (database, secret) = Database::connect(url, self.seed, spawn, &proposal)?;
        anyhow::ensure!(
            self.folder.secret_or(secret.clone())?.to_hex() == secret.to_hex(),
            "{} has another world's secret: give this one another --world",
            self.folder.path.display()
        );
        Ok(OpenDatabase { database, secret })
    }

    /// Fails if journals are to be recorded, and their folder cannot be written to.
    pub fn check_journals(&self) -> Result<()> {
        let Some(folder) = &self.record else { return Ok(()) };
        let check = || {
            std::fs::create_dir_all(folder)?;
            anyhow::Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?)
        };
        check().with_context(|| format!("cannot record in {}", folder.display()))
    }

    /// Creates a shard's journal, if journals are to be recorded. Each run of each shard has a file of its own.
    pub fn open_journal(&self, shard: u8) -> Result<Option<File>> {
        let Some(folder) = &self.record else { return Ok(None) };
        let path = folder.join(format!("shard-{shard}-{}.journal", SystemTime::UNIX_EPOCH.elapsed()?.as_millis()));
        let file = std::fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        file.map(Some).with_context(|| format!("cannot write {}", path.display()))
    }
}
