//! The flag by which every command finds a router.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct ControlArg {
    /// The router's control socket [default: NET64_CONTROL; else /run/net64/control for root's router, and
    /// /tmp/net64-UID/control for a user's]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
}

impl ControlArg {
    /// Returns the path that the user named. An empty variable names none.
    pub fn path(self) -> Option<PathBuf> {
        let from_environment = || std::env::var_os(net64_abi::control::PATH_VARIABLE).filter(|path| !path.is_empty());
        self.control.or_else(|| from_environment().map(PathBuf::from))
    }
}
