//! `net64 deploy`, and what it says to `net64 run`: one line of JSON each way for an order and for each piece of news.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::control::ControlArg;
use crate::text;

const START_TIMEOUT: &str = "2m";

/// The exit status for [`News::Kept`].
const KEPT: u8 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    order: Order,
    #[command(flatten)]
    control: ControlArg,
}

/// What is to be replaced, and how patiently.
#[derive(clap::Args, Clone, Copy, Serialize, Deserialize)]
pub struct Order {
    /// Replace only the copy that has this NET64_NODE_INDEX [default: all, in order]
    #[arg(long, value_name = "INDEX")]
    pub node: Option<usize>,
    /// Give up, and keep the old build, if a new one is not ready within this time
    #[arg(long, value_name = "TIME", default_value = START_TIMEOUT, value_parser = humantime::parse_duration)]
    pub start_timeout: Duration,
    /// Stop an old build after this time, even if it still has players [default: wait for them]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub drain_timeout: Option<Duration>,
    /// Turn back the deploy that is under way, and drop those that wait
    #[arg(long, conflicts_with_all = ["node", "start_timeout", "drain_timeout"])]
    pub abort: bool,
}

impl Default for Order {
    fn default() -> Self {
        let start_timeout = humantime::parse_duration(START_TIMEOUT).expect("the default is a time");
        Self { node: None, start_timeout, drain_timeout: None, abort: false }
    }
}

/// What `net64 run` says of a deploy.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum News {
    Progress(String),
    Done,
    /// The deploy has failed, and the node is still served.
    Kept(String),
    Failed(String),
}

/// Returns the path at which the `net64 run` of this router takes orders.
pub fn socket_path(control: &Path) -> PathBuf {
    control.with_added_extension("run")
}

pub fn run(Args { order, control }: Args) -> Result<ExitCode> {
    let control = match control.path() {
        Some(path) => path,
        None => net64_router::admin::find_router(None)?,
    };
    let mut stream = match UnixStream::connect(socket_path(&control)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => bail!(
            "no `net64 run` is in charge of {}: start the new build yourself, with NET64_TAKEOVER=1 if it owns its port, and drain the old",
            control.display()
        ),
        stream => stream.context("cannot reach `net64 run`")?,
    };
    // If this fails, the answer says why.
    _ = stream.write_all((serde_json::to_string(&order)? + "\n").as_bytes());

    for line in BufReader::new(stream).lines().map_while(Result::ok) {
        match serde_json::from_str(&line).context("`net64 run` is of another release")? {
            News::Progress(line) => eprintln!("{}", text::inert(&line)),
            News::Done => return Ok(ExitCode::SUCCESS),
            News::Kept(reason) => {
                eprintln!("net64: {}", text::inert(&reason));
                return Ok(KEPT.into());
            }
            News::Failed(reason) => bail!(reason),
        }
    }
    bail!("`net64 run` has stopped")
}
