//! Finding the router and attaching to it: the node's side of [`net64_abi::control`].

use std::fmt;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::bytes_of;
use net64_abi::control::{
    DefaultPath, Header, Hello, MAX_DESCRIPTORS, MAX_MESSAGE_BYTES, PATH_VARIABLE, Welcome, read_prefix,
};
use net64_abi::preload::{Binding, SERVED, Served};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};

use crate::Error;

/// How often a node looks for a router that has not started.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// How long a router that is running gets to answer, however short the caller's time-out.
const MIN_REPLY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

/// A node says that it is waiting if a router has not answered within this time.
const SLOW_REPLY: Duration = Duration::from_secs(2);

/// Gives a descriptor another number, at which the program around a preloaded node will not meet it.
pub(crate) type Relocate = fn(OwnedFd) -> OwnedFd;

/// What a router gives a node that it lets in.
pub(crate) struct AttachReply {
    pub(crate) connection: Arc<OwnedFd>,
    pub(crate) welcome: Welcome,
    pub(crate) descriptors: Vec<OwnedFd>,
}

/// What a node asked its first router for, and where. It is kept so that the node can ask the next.
pub(crate) struct AttachRequest {
    hello: Hello,
    control: ControlPath,
}

impl AttachRequest {
    /// Returns how the node keeps its descriptors, if it is preloaded.
    pub(crate) fn relocate(&self) -> Option<Relocate> {
        self.control.relocate
    }

    /// Asks a new router for what the `last` one gave, without waiting. Returns the connection on which the reply will
    /// come, or `None` if no router is listening.
    pub(crate) fn send_again(&self, last: &Welcome, standing: u64) -> Option<Arc<OwnedFd>> {
        // If the next router knows neither build, one that was replaced or drained must not take the port back.
        let flags = if standing != 0 { self.hello.flags & !Hello::TAKEOVER } else { self.hello.flags };
        let connection = self.control.connect(SocketFlags::NONBLOCK, None).ok()??;
        send_hello(&connection, &Hello { port: last.port, ticket: last.ticket, flags, ..self.hello }, &[]);
        Some(connection)
    }

    /// Says that the node has lost its router, and where it waits for the next.
    pub(crate) fn announce_wait(&self) {
        say(format_args!("the router has gone: waiting for `net64 router` at {}", self.control));
    }
}

/// Writes a line to standard error. Unlike `eprintln`, it does not panic if that is closed.
pub(crate) fn say(line: fmt::Arguments<'_>) {
    _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Waits until a router answers `hello`, at the path that is `named` or else at the usual ones.
pub(crate) fn attach(
    named: Option<PathBuf>,
    timeout: Option<Duration>,
    hello: Hello,
) -> Result<(AttachReply, AttachRequest), Error> {
    let candidates = ControlPath::candidates(named);
    let started = Instant::now();
    let mut should_announce = true;
    loop {
        let time_left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
        let mut searched = Vec::new();
        for control in &candidates {
            match control.try_attach(&hello, time_left) {
                Ok(Some(reply)) => return Ok((reply, AttachRequest { hello, control: control.to_absolute() })),
                Ok(None) => searched.push(control.to_string()),
                Err(error) => searched.push(control.pass_over(error)?),
            }
        }

        let searched = searched.join(" or ");
        if time_left == Some(Duration::ZERO) {
            return Err(Error::NoRouter { searched });
        }
        if should_announce {
            say(format_args!("waiting for `net64 router` at {searched}"));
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

    pub(crate) fn attach(&self, hello: Hello, bindings: &[Binding]) -> Result<(AttachReply, AttachRequest), Error> {
        let (connection, control) = self.call(&hello, bindings)?;
        let reply = receive(&connection, RecvFlags::DONTWAIT)?.ok_or(Error::Protocol("welcome"))?;
        Ok((reply, AttachRequest { hello, control: control.clone() }))
    }

    /// Makes a request whose answer is a list of served addresses.
    pub(crate) fn exchange(&self, hello: &Hello, bindings: &[Binding]) -> Result<Vec<Served>, Error> {
        let (connection, _) = self.call(hello, bindings)?;
        let mut message = [0; MAX_MESSAGE_BYTES];
        let (len, _) =
            rustix::net::recv(&connection, &mut message, RecvFlags::DONTWAIT).map_err(|_| Error::RouterGone)?;
        match Header::split(&message[..len]) {
            Some((Header { kind: SERVED, .. }, body)) => {
                Ok(body.chunks_exact(size_of::<Served>()).map(bytemuck::pod_read_unaligned).collect())
            }
            Some((Header { kind: Header::REFUSAL, .. }, body)) => Err(refusal(body)),
            _ => Err(Error::RouterGone),
        }
    }

    /// Sends a hello to the first router that listens, and waits until it has answered or hung up.
    fn call(&self, hello: &Hello, bindings: &[Binding]) -> Result<(Arc<OwnedFd>, &ControlPath), Error> {
        let mut searched = Vec::new();
        for control in &self.0 {
            match control.connect(SocketFlags::NONBLOCK, None) {
                Ok(Some(connection)) => {
                    send_hello(&connection, hello, bindings);
                    if !wait_for_message(&connection, MIN_REPLY_TIMEOUT) {
                        return Err(Error::system(format!("hear from the router at {control}"))(Errno::TIMEDOUT));
                    }
                    return Ok((connection, control));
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
    fn try_attach(&self, hello: &Hello, time_left: Option<Duration>) -> Result<Option<AttachReply>, Error> {
        let Some(connection) = self.connect(SocketFlags::empty(), time_left)? else { return Ok(None) };
        send_hello(&connection, hello, &[]);
        if !wait_for_message(&connection, SLOW_REPLY) {
            say(format_args!("waiting for the router at {self} to answer"));
        }
        match receive(&connection, RecvFlags::empty()) {
            Err(Error::RouterGone) => Ok(None),
            outcome => outcome,
        }
    }

    /// Returns `None` if no router listens here yet.
    fn connect(&self, flags: SocketFlags, time_left: Option<Duration>) -> Result<Option<Arc<OwnedFd>>, Error> {
        if !self.is_trusted() {
            return Ok(None);
        }
        let timeout = time_left.map(|left| left.clamp(MIN_REPLY_TIMEOUT, MAX_REPLY_TIMEOUT));
        match self.open_socket(flags, timeout) {
            Ok(socket) => Ok(Some(Arc::new(socket))),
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
        sockopt::set_socket_timeout(&socket, Timeout::Recv, timeout)?;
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

/// Waits until the router has sent a message or hung up, and returns whether that happened in time.
pub(crate) fn wait_for_message(connection: &OwnedFd, timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    loop {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or_default();
        match rustix::event::poll(&mut [PollFd::new(connection, PollFlags::IN)], Some(&left)) {
            Err(Errno::INTR) => {}
            outcome => return outcome != Ok(0),
        }
    }
}

fn send_hello(connection: &OwnedFd, hello: &Hello, bindings: &[Binding]) {
    let message = [bytes_of(&Header::new(Header::HELLO)), bytes_of(hello), bytemuck::cast_slice(bindings)].concat();
    // If this fails the router has hung up, and the next receive tells why.
    _ = rustix::net::send(connection, &message, SendFlags::NOSIGNAL);
}

/// Reads the router's next message. Returns `None` if there is none yet, and an error for a refusal or a hang-up.
pub(crate) fn receive(connection: &Arc<OwnedFd>, flags: RecvFlags) -> Result<Option<AttachReply>, Error> {
    let mut message = [0; MAX_MESSAGE_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let received = loop {
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        match rustix::net::recvmsg(connection, &mut [IoSliceMut::new(&mut message)], &mut ancillary, flags) {
            // A reset is reported once, ahead of any message that the router sent before it hung up.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            Err(Errno::AGAIN) => return Ok(None),
            outcome => break outcome.map_err(Error::system("hear from the router"))?,
        }
    };
    if received.bytes == 0 {
        return Err(Error::RouterGone);
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Error::system("take the router's descriptors; raise `ulimit -n`")(Errno::MFILE));
    }

    let (header, body) = Header::split(&message[..received.bytes]).ok_or(Error::Protocol("message"))?;
    match header.kind {
        Header::WELCOME => {
            let welcome = read_prefix(body).ok_or(Error::Protocol("welcome"))?;
            let mut descriptors = Vec::new();
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    descriptors.extend(received);
                }
            }
            Ok(Some(AttachReply { connection: connection.clone(), welcome, descriptors }))
        }
        Header::REFUSAL => Err(refusal(body)),
        _ => Ok(None),
    }
}

fn refusal(reason: &[u8]) -> Error {
    Error::Refused(String::from_utf8_lossy(reason).into_owned())
}
