//! Finding the router and attaching to it: the node's side of [`net64_abi::control`].

use std::fmt;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::bytes_of;
use net64_abi::control::{DefaultPath, Header, Hello, PATH_VARIABLE, Welcome};
use net64_abi::preload::{Binding, SERVED, Served};
use net64_local::Request;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub(crate) use super::channel::Channel;
use super::{Call, Door, Grant, say};
use crate::Error;
use crate::inbox::RETRY_INTERVAL;

/// How long a router that is running gets to answer, however short the caller's time-out.
const MIN_REPLY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

/// A node says that it is waiting if a router has not answered within this time.
const SLOW_REPLY: Duration = Duration::from_secs(2);

/// Gives a descriptor another number, at which the program around a preloaded node will not meet it.
pub(crate) type Relocate = fn(OwnedFd) -> OwnedFd;

/// What a node asked its first router for, and where. It is kept so that the node can ask the next.
pub(crate) struct AttachRequest {
    request: Request,
    control: ControlPath,
}

impl Door for AttachRequest {
    fn call_again(&self, last: &Welcome, standing: u64) -> Option<Arc<dyn Call>> {
        let Request { hello, other_ports } = &self.request;
        // If the next router knows neither build, one that was replaced or drained must not take the port back.
        let flags = if standing != 0 { hello.flags & !Hello::TAKEOVER } else { hello.flags };
        let channel = self.control.connect(SocketFlags::NONBLOCK, None).ok()??;
        send_hello(&channel, &Hello { port: last.port, ticket: last.ticket, flags, ..*hello }, other_ports);
        Some(channel)
    }

    fn announce_wait(&self) {
        say(format_args!("the router has gone: waiting for `net64 router` at {}", self.control));
    }
}

/// Waits until a router answers a request, at the path that is `named` or else at the usual ones.
pub(crate) fn attach(
    named: Option<PathBuf>,
    timeout: Option<Duration>,
    request: Request,
) -> Result<(Grant, AttachRequest), Error> {
    let candidates = ControlPath::candidates(named);
    let started = Instant::now();
    let mut should_announce = true;
    loop {
        let time_left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
        let mut searched = Vec::new();
        for control in &candidates {
            match control.try_attach(&request, time_left) {
                Ok(Some(grant)) => return Ok((grant, AttachRequest { request, control: control.to_absolute() })),
                Ok(None) => searched.push(control.to_string()),
                Err(error) => searched.push(control.pass_over(error)?),
            }
        }

        let searched = searched.join(" or ");
        if time_left == Some(Duration::ZERO) {
            return Err(Error::NoRouter { searched });
        }
        if should_announce {
            say(format_args!("{}", crate::error::waiting_for_router(&searched)));
            should_announce = false;
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// The paths at which a preloaded node looks for a router, once for each request.
pub(crate) struct Routers(Vec<ControlPath>);

impl Routers {
    pub(crate) fn new(named: Option<PathBuf>, relocate: Relocate) -> Self {
        let relocating = |control: ControlPath| ControlPath { relocate: Some(relocate), ..control.to_absolute() };
        Self(ControlPath::candidates(named).into_iter().map(relocating).collect())
    }

    pub(crate) fn attach(&self, hello: Hello, bindings: &[Binding]) -> Result<(Grant, Arc<Channel>), Error> {
        let channel = self.call(&hello, bindings)?;
        Ok((channel.clone().answer()?.ok_or(Error::Protocol("welcome"))?, channel))
    }

    /// Makes a request whose answer is a list of served addresses.
    pub(crate) fn exchange(&self, hello: &Hello, bindings: &[Binding]) -> Result<Vec<Served>, Error> {
        let channel = self.call(hello, bindings)?;
        if channel.next_kind()? != Some(SERVED) {
            return Err(Error::RouterGone);
        }
        Ok(channel.read()?.0.chunks_exact(size_of::<Served>()).map(bytemuck::pod_read_unaligned).collect())
    }

    /// Sends a hello to the first router that listens, and waits until it has answered or hung up.
    fn call(&self, hello: &Hello, bindings: &[Binding]) -> Result<Arc<Channel>, Error> {
        let mut searched = Vec::new();
        for control in &self.0 {
            match control.connect(SocketFlags::NONBLOCK, None) {
                Ok(Some(channel)) => {
                    send_hello(&channel, hello, bindings);
                    if !channel.wait(MIN_REPLY_TIMEOUT) {
                        return Err(Error::system(format!("hear from the router at {control}"))(Errno::TIMEDOUT));
                    }
                    return Ok(channel);
                }
                Ok(None) => searched.push(control.to_string()),
                Err(error) => searched.push(control.pass_over(error)?),
            }
        }
        Err(Error::NoRouter { searched: searched.join(" or ") })
    }
}

/// A path at which a router may be listening.
#[derive(Clone)]
struct ControlPath {
    path: PathBuf,
    /// Which of the default paths this is, if nobody named it.
    default: Option<DefaultPath>,
    relocate: Option<Relocate>,
}

impl ControlPath {
    /// The paths to try, in order.
    fn candidates(named: Option<PathBuf>) -> Vec<Self> {
        let from_environment = || std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        if let Some(path) = named.or_else(from_environment) {
            return vec![Self { path, default: None, relocate: None }];
        }
        let sudo_user = std::env::var("SUDO_UID").ok().and_then(|id| id.parse().ok());
        DefaultPath::candidates(rustix::process::geteuid().as_raw(), sudo_user)
            .map(|default| Self { path: default.to_string().into(), default: Some(default), relocate: None })
            .collect()
    }

    /// This path in a form that survives a change of the working folder. If that is too long for a socket's address,
    /// the path stays relative.
    fn to_absolute(&self) -> Self {
        let path = match std::path::absolute(&self.path) {
            Ok(absolute) if SocketAddrUnix::new(&absolute).is_ok() => absolute,
            _ => self.path.clone(),
        };
        Self { path, ..*self }
    }

    /// Returns what to say of this path if the search can go on after `error`, and otherwise the error.
    fn pass_over(&self, error: Error) -> Result<String, Error> {
        match error {
            // The socket may be all that is left of somebody else's router, while ours is about to start.
            Error::NotAllowed { .. } if self.default.is_some() => {
                Ok(format!("{self} (closed to this user: see --allow-user)"))
            }
            error => Err(error),
        }
    }

    /// A path that was named is always trusted. A default one is trusted only if the right user owns its folder.
    fn is_trusted(&self) -> bool {
        let Some(default) = self.default else { return true };
        let folder = self.path.parent().and_then(|folder| folder.symlink_metadata().ok());
        folder.is_some_and(|folder| default.trusts(folder.uid()))
    }

    /// Returns `None` if no router listens here yet, or if it went away without an answer.
    fn try_attach(&self, request: &Request, time_left: Option<Duration>) -> Result<Option<Grant>, Error> {
        let timeout = time_left.map(|left| left.clamp(MIN_REPLY_TIMEOUT, MAX_REPLY_TIMEOUT));
        let Some(channel) = self.connect(SocketFlags::empty(), timeout)? else { return Ok(None) };
        send_hello(&channel, &request.hello, &request.other_ports);
        if !channel.wait(SLOW_REPLY) {
            say(format_args!("waiting for the router at {self} to answer"));
            channel.wait(timeout.unwrap_or(MAX_REPLY_TIMEOUT));
        }
        match channel.answer() {
            Err(Error::RouterGone) => Ok(None),
            outcome => outcome,
        }
    }

    /// Returns `None` if no router listens here yet.
    fn connect(&self, flags: SocketFlags, timeout: Option<Duration>) -> Result<Option<Arc<Channel>>, Error> {
        if !self.is_trusted() {
            return Ok(None);
        }
        match self.open_socket(flags, timeout) {
            Ok(socket) => Ok(Some(Channel::new(socket, self.relocate))),
            Err(Errno::NOENT | Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(Errno::ACCESS) => Err(Error::NotAllowed { path: self.path.clone() }),
            Err(errno) => Err(Error::system(format!("connect to the router at {}", self.path.display()))(errno)),
        }
    }

    fn open_socket(&self, flags: SocketFlags, timeout: Option<Duration>) -> Result<OwnedFd, Errno> {
        let flags = flags | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        let socket = self.relocate.unwrap_or(std::convert::identity)(socket);
        sockopt::set_socket_timeout(&socket, Timeout::Send, timeout)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(&self.path)?)?;
        Ok(socket)
    }
}

impl fmt::Display for ControlPath {
    /// Shows the path with its control characters escaped.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.to_string_lossy().escape_debug().fmt(f)
    }
}

/// Sends a hello, and the further ports or the bindings that go with it.
fn send_hello(channel: &Channel, hello: &Hello, rest: &[impl bytemuck::Pod]) {
    channel.send(Header::HELLO, &[bytes_of(hello), bytemuck::cast_slice(rest)].concat());
}
