//! `net64 exec`: runs a program with the preload library, in this process's place.

mod library;
mod lookout;
mod sigpipe;

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
pub use lookout::Lookout;
use net64_abi::control::{Hello, PATH_VARIABLE};
use net64_abi::preload::NAME_VARIABLE;
use rustix::process::Pid;

use crate::control::ControlArg;
use crate::text::say;

/// The statuses with which a shell says that it could not run a program, or not find it.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

const GAME_FOLDERS: [&str; 2] = ["/usr/local/games", "/usr/games"];

#[derive(clap::Args)]
pub struct Args {
    /// The server's program and its arguments, after `--`. It may be a script that starts the server
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// The server's name, as `net64 status` shows it [default: the name of the program that binds the port]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    #[command(flatten)]
    control: ControlArg,
}

#[derive(clap::Args)]
pub struct LookoutArgs {
    pid: i32,
    /// Start another process for the job, and exit
    #[arg(long)]
    detach: bool,
}

fn parse_name(name: &str) -> Result<String, String> {
    let most = Hello::NAME_BYTES;
    if name.len() <= most { Ok(name.to_owned()) } else { Err(format!("give a name of at most {most} bytes")) }
}

/// Returns only if the program could not be run.
pub fn run(Args { command: words, name, control }: Args) -> Result<ExitCode> {
    // The program may change its folder before it starts the server.
    let control = control.path().map(std::path::absolute).transpose().context("cannot find the control path")?;
    let control = control.map(|path| (PATH_VARIABLE, path));

    // The lookout must not be the program's child, because the program may wait for all of those.
    if let Ok(mut lookout) = lookout_command(rustix::process::getpid()) {
        _ = lookout.arg("--detach").envs(control.clone()).status();
    }

    let mut command = Command::new(find_program(&words[0]));
    command.args(&words[1..]).envs(environment()).envs(control).envs(name.map(|name| (NAME_VARIABLE, name)));
    command.env(lookout::MARK_VARIABLE, std::process::id().to_string());
    sigpipe::pass_on(&mut command);
    let error = command.exec();
    say(format_args!("cannot run {:?}: {error}", words[0]));
    Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into())
}

/// Returns a program's name as it is, unless the program is one of the system's games and `PATH` lacks those. It does under
/// `sudo`, and in a service.
pub fn find_program(name: &OsStr) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_known = name.as_encoded_bytes().contains(&b'/')
        || std::env::split_paths(&path).any(|folder| folder.join(name).is_file());
    let mut games = GAME_FOLDERS.iter().map(|folder| Path::new(folder).join(name));
    games.find(|game| !is_known && game.is_file()).unwrap_or_else(|| name.into())
}

/// Returns the variables with which a program gets the preload library. If that cannot be had, it says so, and returns none.
pub fn environment() -> Vec<(&'static str, OsString)> {
    let path = match library::install() {
        Ok(path) => path,
        Err(error) => {
            say(format_args!("an unmodified server will not be accelerated or guarded: {error:#}"));
            return Vec::new();
        }
    };
    // A program that is built with AddressSanitizer would refuse to start behind another library.
    vec![with_item("LD_PRELOAD", path.as_os_str()), with_item("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref())]
}

/// Returns a variable that holds a list, with one more item at its end.
fn with_item(name: &'static str, item: &OsStr) -> (&'static str, OsString) {
    let mut items: Vec<PathBuf> = std::env::split_paths(&std::env::var_os(name).unwrap_or_default()).collect();
    items.retain(|other| other != item && !other.as_os_str().is_empty());
    items.push(item.into());
    (name, std::env::join_paths(items).unwrap_or_else(|_| item.to_owned()))
}

fn lookout_command(pid: Pid) -> std::io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["lookout", &pid.to_string()]).stdin(Stdio::null()).stdout(Stdio::null());
    Ok(command)
}

pub fn look_out(LookoutArgs { pid, detach }: LookoutArgs) -> Result<()> {
    let pid = Pid::from_raw(pid.max(0)).context("that is no pid")?;
    if detach {
        lookout_command(pid)?.spawn()?;
    } else if let Ok(lookout) = Lookout::new(pid, None) {
        lookout.keep();
    }
    Ok(())
}
