//! How a node attaches.

use std::ffi::c_char;
use std::time::Duration;

use net64_node::{Builder, Node, WaitStrategy};

use crate::boundary::{Failure, text};

/// The inbox spins for a moment before it sleeps, if packets have lately arrived within that moment.
pub const NET64_WAIT_ADAPTIVE: u8 = 0;
/// The inbox never sleeps, so its thread needs a core of its own.
pub const NET64_WAIT_SPIN: u8 = 1;
/// The inbox sleeps as soon as it is empty.
pub const NET64_WAIT_SLEEP: u8 = 2;

/// How a node attaches. Start from a struct of zeros, which gives the defaults.
#[repr(C)]
pub struct net64_options {
    /// The port to serve. Zero means any free port or, for a pool, the router's first port.
    pub port: u16,
    /// Whether to share the port with other nodes.
    pub pool: bool,
    /// Whether to stay out of messages and hand-offs. A socket always does.
    pub unlisted: bool,
    /// Whether to get no new sessions, as after `net64 drain`.
    pub draining: bool,
    /// How to wait for events: one of the NET64_WAIT_ constants.
    pub wait: u8,
    /// How long to wait for a router to start. Zero means for ever.
    pub timeout_ms: u32,
    /// How long to wait for another router after the node's own has gone, before a receive fails. Zero means for ever.
    pub rejoin_timeout_ms: u32,
    /// The most packets in a batch. Zero means all that the router keeps for the node.
    pub max_batch: u32,
    /// The name by which `net64 status` and other nodes know this one, of up to 60 bytes. Null means the program's name.
    pub name: *const c_char,
    /// The path of the router's socket. Null means the variable NET64_CONTROL, or else the usual paths.
    pub control: *const c_char,
    /// Whether a session stays open for as long as the node sends to it, even if its client is silent. A socket's does.
    pub keep_while_sending: bool,
    /// Whether to take over from the node that owns the port or, in a pool, that has this name. That node keeps its sessions,
    /// and gets no new ones.
    pub takeover: bool,
    /// Whether a new client of `port` must first return a cookie, which shows that it is at its address. Its side is
    /// net64_answer_challenge().
    pub cookies: bool,
    /// Whether to serve on ordinary sockets, with no router. NET64_STANDALONE=1 in the environment does the same, and on
    /// systems other than Linux every node does.
    pub standalone: bool,
    /// Whether to get NET64_NODE_JOINED and NET64_NODE_LEFT for every other node.
    pub watch_nodes: bool,
    /// Whether to pin the thread that attaches to `core`. Only Linux pins.
    pub pin: bool,
    /// The core to pin to.
    pub core: u16,
    /// Further ports to own or share, such as one for queries, up to the first zero. A node has at most eight in all.
    pub other_ports: [u16; 8],
    /// Reserved for later releases. It must be zeros.
    pub reserved: [u64; 5],
}

impl net64_options {
    /// Turns the options into a builder.
    ///
    /// # Safety
    ///
    /// `name` and `control` must each be null or a C string.
    pub(crate) unsafe fn builder(&self) -> Result<Builder, Failure> {
        if self.reserved != [0; _] {
            return Err(Failure::Invalid("the options must start from zeros, or are for a newer libnet64"));
        }
        let wait = match self.wait {
            NET64_WAIT_ADAPTIVE => WaitStrategy::Adaptive,
            NET64_WAIT_SPIN => WaitStrategy::Spin,
            NET64_WAIT_SLEEP => WaitStrategy::Sleep,
            _ => return Err(Failure::Invalid("`wait` is none of NET64_WAIT_")),
        };

        let mut node = Node::builder().wait(wait);
        for port in [self.port].into_iter().chain(self.other_ports.into_iter().take_while(|&port| port != 0)) {
            node = if self.pool { node.pool(port) } else { node.port(port) };
        }
        let switches = [
            (self.takeover, Builder::takeover as fn(Builder) -> Builder),
            (self.unlisted, Builder::unlisted),
            (self.draining, Builder::draining),
            (self.keep_while_sending, Builder::keep_while_sending),
            (self.cookies, Builder::cookies),
            (self.standalone, Builder::standalone),
            (self.watch_nodes, Builder::watch_nodes),
        ];
        for (_, switch_on) in switches.into_iter().filter(|&(is_on, _)| is_on) {
            node = switch_on(node);
        }
        if self.pin {
            node = node.pin(self.core.into());
        }
        if self.rejoin_timeout_ms != 0 {
            node = node.rejoin_timeout(Duration::from_millis(self.rejoin_timeout_ms.into()));
        }
        if self.timeout_ms != 0 {
            node = node.timeout(Duration::from_millis(self.timeout_ms.into()));
        }
        if self.max_batch != 0 {
            node = node.max_batch(self.max_batch as usize);
        }
        // SAFETY: `name` is null or a C string.
        if let Some(name) = unsafe { text(self.name) } {
            node = node.name(name.to_string_lossy());
        }
        #[cfg(unix)]
        // SAFETY: `control` is null or a C string.
        if let Some(path) = unsafe { text(self.control) } {
            use std::os::unix::ffi::OsStrExt;
            node = node.control(std::ffi::OsStr::from_bytes(path.to_bytes()));
        }
        Ok(node)
    }
}
