//! `net64 token`.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use net64_router::admin::{Request, TokenRequest, Tokens};

use crate::control::ControlArg;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Register tokens that lead to a node, and print them in hexadecimal, one a line
    Add {
        /// The node's address, name or pid, as `net64 status` shows them
        node: String,
        /// Your own tokens, in hexadecimal [default: one is drawn at random]
        tokens: Vec<String>,
        /// Draw this many tokens at random
        #[arg(long, value_name = "N")]
        count: Option<u32>,
        /// For how long the tokens can open a session. A session that is open keeps its token [default: 60s]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        ttl: Option<Duration>,
        /// Let each token open only one session, and no other after that one has closed
        #[arg(long)]
        single_use: bool,
        #[command(flatten)]
        control: ControlArg,
    },
    /// Stop tokens from opening sessions. Sessions that are already open go on
    Revoke {
        /// The tokens, in hexadecimal
        #[arg(required = true)]
        tokens: Vec<String>,
        #[command(flatten)]
        control: ControlArg,
    },
}

fn print(tokens: &[String]) -> io::Result<()> {
    for token in tokens {
        writeln!(io::stdout(), "{token}")?;
    }
    Ok(())
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Add { node, tokens, count, ttl, single_use, control } => {
            let order = TokenRequest { node, count, tokens, seconds: ttl.map(|ttl| ttl.as_secs_f64()), single_use };
            let Tokens { tokens, .. } = Request::AddTokens(order).ask(control.path().as_deref())?;
            crate::unless_cut_off(print(&tokens))
        }
        Command::Revoke { tokens, control } => {
            let given = tokens.len();
            let revoked: usize = Request::RevokeTokens { tokens }.ask(control.path().as_deref())?;
            let remark = if revoked < given { "; the rest were unknown, spent or expired" } else { "" };
            eprintln!("revoked {revoked} of {given}{remark}");
            Ok(())
        }
    }
}
