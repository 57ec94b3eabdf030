//! The socket at which `net64 deploy` gives its orders.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::deploy::{News, Order, socket_path};
use crate::text::say;

/// How long a caller has to give its order, and the most that it may send.
const ORDER_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_ORDER_BYTES: u64 = 1024;

/// Dropping this removes the socket.
pub(super) struct OrderSocket {
    listener: UnixListener,
    path: PathBuf,
    /// Who may give orders, besides root.
    users: Vec<u32>,
}

impl OrderSocket {
    /// Call it once the router at `control` is ours, so that any socket which is there already is nobody's.
    pub(super) fn bind(control: &Path, users: Vec<u32>) -> Result<Self> {
        let path = socket_path(control);
        _ = std::fs::remove_file(&path);
        // Anybody may connect, and is then judged. Setting the mode afterwards could be led astray by the folder's owner.
        let mask = rustix::process::umask(rustix::fs::Mode::empty());
        let listener = UnixListener::bind(&path);
        rustix::process::umask(mask);
        let listener = listener.with_context(|| format!("cannot listen at {}", path.display()))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, path, users })
    }

    /// Returns the next order, if one has come.
    pub(super) fn take(&self) -> Option<(Order, Caller)> {
        let (stream, _) = self.listener.accept().ok()?;
        let order = self.read_order(&stream);
        _ = stream.set_nonblocking(true);
        let mut caller = Caller(Some(stream));
        match order {
            Ok(order) => Some((order, caller)),
            Err(error) => {
                caller.write(&News::Failed(format!("{error:#}")));
                None
            }
        }
    }

    fn read_order(&self, stream: &UnixStream) -> Result<Order> {
        let user = rustix::net::sockopt::socket_peercred(stream)?.uid.as_raw();
        ensure!(
            user == 0 || self.users.contains(&user),
            "only root, and the users of `net64 run` and its nodes, may deploy"
        );
        stream.set_read_timeout(Some(ORDER_TIMEOUT))?;
        let mut line = String::new();
        BufReader::new(stream.take(MAX_ORDER_BYTES)).read_line(&mut line)?;
        serde_json::from_str(&line).context("the order is malformed, or is another release's")
    }
}

impl AsFd for OrderSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for OrderSocket {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.path);
    }
}

/// Whoever has ordered a deploy. A signal has nobody to tell, and a deploy goes on if its caller hangs up.
#[derive(Default)]
pub(super) struct Caller(Option<UnixStream>);

impl Caller {
    /// Logs news, and passes it on.
    pub(super) fn tell(&mut self, news: News) {
        match &news {
            News::Progress(line) => say(format_args!("{line}")),
            News::Done => say(format_args!("the deploy is done")),
            News::Kept(reason) | News::Failed(reason) => say(format_args!("the deploy has failed: {reason}")),
        }
        self.write(&news);
    }

    /// Passes news on.
    pub(super) fn write(&mut self, news: &News) {
        let line = serde_json::to_string(news).unwrap_or_default() + "\n";
        self.0.take_if(|stream| stream.write_all(line.as_bytes()).is_err());
    }
}
