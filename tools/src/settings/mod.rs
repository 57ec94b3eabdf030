//! A router's settings: flags over the environment over a file.
//!
//! Each source is read into a [`Layer`] of texts, by flag name. The layers are merged, and the result is parsed as if
//! it had all been typed as flags. So a setting means the same wherever it is given, and is declared only in [`Flags`].

mod confine;
mod environment;
mod file;
mod flags;
mod layer;
mod pool;
mod template;
mod values;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use flags::Flags;
pub use layer::Layer;
use net64_router::Config;
pub use template::template;
pub use values::{Timeout, parse_size, wait_parser};

use crate::logging::{LogFormat, LogLevel};

/// A hidden flag, by which `net64 run` passes on its `--node-user`.
const NODE_USER: &str = "user-of-nodes";

const FILE_VARIABLE: &str = "NET64_CONFIG";

/// The settings whose values each name something and give settings for it, as in `7777:inherit`. A file has a table for
/// each such value, and the values from all sources add up.
const TABLES: [&str; 2] = ["pool", "confine"];

/// The settings that a running router can change. It cannot change a pool's placement, and reports that itself.
pub const RELOADABLE: [&str; 23] = [
    "port",
    "allow-user",
    "trust-user",
    "confine",
    "isolate-all",
    "allow-admin",
    "log-level",
    "session-rate",
    "source-budget",
    "total-budget",
    "length",
    "deny",
    "allow",
    "strict-checksums",
    "placement",
    "pending-timeout",
    "idle-timeout",
    "stall-timeout",
    "stale-after",
    "debugger",
    "inherit",
    "vouch-budget",
    "pool",
];

/// What the command line says: the flags, and where the file is.
pub struct Sources {
    pub file: Option<PathBuf>,
    /// A user who may attach besides those of `allow-user`, which can then still be reloaded.
    pub node_user: Option<String>,
    flags: Layer,
}

pub struct Settings {
    pub config: Config,
    pub log_format: LogFormat,
    pub log_level: LogLevel,
    /// Every setting that was given, in any source.
    pub given: Layer,
}

impl Sources {
    /// Reads the file and the environment, as they are now.
    pub fn load(&self) -> Result<Settings> {
        let file = self.file.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let given = file.under(environment::read()?).under(self.flags.clone());

        let mut settings = Settings::of(given)?;
        if let Some(user) = &self.node_user {
            settings.config.allowed_users.push(user.clone());
        }
        Ok(settings)
    }

    /// Overrules a setting, as a flag would.
    pub fn set(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) {
        self.flags.set(name, values.into_iter().map(|value| value.to_string().into()));
    }

    /// Returns the arguments that give another process the same sources.
    pub fn to_arguments(&self) -> Vec<OsString> {
        let file = self.file.iter().map(|path| layer::argument("config", path.as_os_str()));
        let user = self.node_user.iter().map(|name| layer::argument(NODE_USER, name.as_ref()));
        file.chain(user).chain(self.flags.arguments()).collect()
    }
}

/// Checks a file by itself.
pub fn check(path: &Path) -> Result<Settings> {
    Settings::of(file::read(path)?)
}

/// Keeps a command from taking any setting from this process's environment.
pub fn clear_environment(command: &mut std::process::Command) {
    command.env_remove(FILE_VARIABLE);
    for name in names() {
        command.env_remove(environment::variable_of(&name));
    }
}

impl Settings {
    fn of(given: Layer) -> Result<Self> {
        // The lists can be too long for the flags' parser.
        let arguments = given.arguments_without(&["allow", "deny"]);
        let mut flags = Flags::from_arg_matches(&parser::<Flags>().try_get_matches_from(arguments)?)?;
        flags.allow = given.parse_list("allow")?;
        flags.deny = given.parse_list("deny")?;

        let log_format = flags.log_format;
        let log_level = flags.log_level;
        let config = flags.into_config();
        config
            .check()
            .map_err(|fault| anyhow!("{}{}", given.origin(fault.setting, fault.index).prefix(), fault.reason))?;
        Ok(Self { config, log_format, log_level, given })
    }
}

/// Builds a parser that takes the flags of `T` and nothing else.
fn parser<T: Args>() -> Command {
    let mut command = T::augment_args(Command::new("router").no_binary_name(true).disable_help_flag(true));
    command.build();
    command
}

/// Reads the flags of `T` from a text such as `inherit,idle-timeout=2m`.
fn parse_inline<T: Args>(settings: &str) -> Result<T, String> {
    let matches = parser::<T>().try_get_matches_from(settings.split(',').map(|setting| format!("--{setting}")));
    matches.and_then(|matches| T::from_arg_matches(&matches)).map_err(|error| {
        let reason = error.to_string().lines().next().unwrap_or_default().replace("error: ", "").replace("'--", "'");
        format!("{reason}; the settings are {}", names_of::<T>().join(", "))
    })
}

/// Returns every setting's name.
pub fn names() -> Vec<String> {
    names_of::<Flags>()
}

fn names_of<T: Args>() -> Vec<String> {
    parser::<T>().get_arguments().filter_map(Arg::get_long).map(str::to_owned).collect()
}

impl Args for Sources {
    fn augment_args(command: Command) -> Command {
        let file = Arg::new("config").long("config").short('c').value_name("FILE").value_parser(value_parser!(PathBuf));
        let help = "Read settings from this file, as `net64 config` prints it. Variables such as NET64_MAX_NODES \
                    overrule it, and flags overrule both [default: NET64_CONFIG, or else none]";
        let about = command.get_about().cloned().unwrap_or_default();
        let command = command.arg(file.help(help)).arg(Arg::new(NODE_USER).long(NODE_USER).hide(true));
        Flags::augment_args(command).about(about)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Sources {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let from_environment = || std::env::var_os(FILE_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        Ok(Self {
            file: matches.get_one("config").cloned().or_else(from_environment),
            node_user: matches.get_one(NODE_USER).cloned(),
            flags: Layer::of_flags(matches),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
