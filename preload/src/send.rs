//! Sending on a socket that has a port: through the router if the recipient has a session, and otherwise the kernel.
//!
//! The kernel also gets whatever is unusual or wrong, so each error is the kernel's own.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_UDP};
use rustix::io::Errno;

use crate::ffi::message::{Control, Outgoing, parse_address};
use crate::flows::{Flow, Flows};
use crate::socket::{Connection, Socket, canonical};
use crate::state::{self, Node, State};

/// The flags that make no difference to a send through the router.
const PLAIN_FLAGS: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_CONFIRM | libc::MSG_EOR;

/// The most datagrams into which the kernel cuts one send, on any version.
const MOST_SEGMENTS: usize = 64;

/// How long a datagram for the kernel waits for the router to send the earlier ones to its recipient.
const ORDER_TIMEOUT: Duration = Duration::from_millis(5);

/// What a send's control messages and its socket's options ask for.
struct Request {
    peer: SocketAddr,
    source: Option<IpAddr>,
    tos: u8,
    dont_fragment: bool,
    /// The length of the datagrams into which the payload is cut, or zero.
    segment_len: usize,
    /// Whether the router can do all of that.
    is_plain: bool,
}

impl Request {
    /// Returns `None` if the send names no recipient that the socket could have.
    #[inline]
    fn of(socket: &Socket, message: &Outgoing<'_>, flags: c_int) -> Option<Self> {
        let peer = match message.name() {
            [] => socket.connection.as_ref()?.peer(),
            name => canonical(parse_address(name).filter(|peer| peer.is_ipv4() || socket.is_ipv6())?),
        };
        let options = socket.options.of_family(peer.is_ipv4());
        let mut request = Self {
            peer,
            source: None,
            tos: options.tos,
            dont_fragment: options.dont_fragment,
            segment_len: socket.options.segment_len,
            is_plain: flags & !PLAIN_FLAGS == 0
                && !socket.options.sends_by_kernel
                && socket.routers_hop_limits[usize::from(peer.is_ipv6())].is_none_or(|it| it == options.hop_limit)
                && !socket.has_partial_send
                && !socket.is_connected(),
        };
        for control in message.controls() {
            request.is_plain &= control.and_then(|control| request.apply(&control, socket)).is_some();
        }
        Some(request)
    }

    /// Follows a control message, or returns `None` if only the kernel can.
    fn apply(&mut self, &Control { level, kind, data }: &Control<'_>, socket: &Socket) -> Option<()> {
        let as_int = || data.try_into().ok().map(c_int::from_ne_bytes);
        let source: IpAddr = match (level, kind, self.peer.is_ipv4()) {
            (IPPROTO_IP, libc::IP_PKTINFO, true) if data.len() == size_of::<libc::in_pktinfo>() => {
                (*data[4..].first_chunk::<4>()?).into()
            }
            (IPPROTO_IPV6, libc::IPV6_PKTINFO, _)
                if data.len() == size_of::<libc::in6_pktinfo>() && socket.is_ipv6() =>
            {
                Some(Ipv6Addr::from(*data.first_chunk::<16>()?).to_canonical())
                    .filter(|ip| ip.is_ipv4() == self.peer.is_ipv4())?
            }
            (IPPROTO_IP, libc::IP_TOS, true) => {
                self.tos = if let [tos] = *data { tos } else { as_int()?.try_into().ok()? };
                return Some(());
            }
            (IPPROTO_IPV6, libc::IPV6_TCLASS, false) => {
                self.tos = as_int()?.try_into().ok()?;
                return Some(());
            }
            (SOL_UDP, libc::UDP_SEGMENT, _) => {
                self.segment_len = u16::from_ne_bytes(data.try_into().ok()?).into();
                return Some(());
            }
            _ => return None,
        };
        self.source = Some(source).filter(|source| !source.is_unspecified());
        Some(())
    }

    /// Returns the length of each datagram that a payload makes, but for the last.
    fn datagram_len(&self, payload_len: usize) -> usize {
        if self.segment_len == 0 { payload_len } else { self.segment_len.min(payload_len) }
    }

    /// Whether a datagram that is too long for its path must fail, where it would otherwise be fragmented.
    fn must_fit(&self) -> bool {
        self.dont_fragment || self.segment_len != 0
    }

    #[inline]
    fn flow<'f>(&self, socket: &Socket, flows: &'f mut Flows) -> Option<&'f mut Flow> {
        flows.find(self.peer, |local| {
            local.port() == socket.port() && socket.has_ip(local.ip()) && self.source.is_none_or(|ip| ip == local.ip())
        })
    }
}

/// Sends as `sendmsg` does. `kernel` makes the program's own call.
#[inline]
pub(crate) fn send(
    fd: RawFd,
    message: &Outgoing<'_>,
    flags: c_int,
    kernel: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    let Some(mut state) = state::enter() else { return kernel() };
    // The news may be that the recipient's session has ended.
    state.take_news();
    let id = state.file_at(fd);
    let State { sockets, node, .. } = &mut *state;
    let Some(socket) = id.and_then(|id| sockets.get_mut(&id)) else {
        drop(state);
        return kernel();
    };

    let mut unproven = None;
    if let Some(Node { link, flows, has_sent }) = node.as_mut().filter(|_| socket.is_attached)
        && let Some(request) = Request::of(socket, message, flags)
        && let Some(flow) = request.flow(socket, flows)
    {
        let len = message.len();
        let fits = !request.must_fit() || request.datagram_len(len) <= flow.longest_whole;
        if request.is_plain && fits && send_by_router(link.outbox(), flow, &request, message) {
            *has_sent = true;
            return Ok(len);
        }
        link.wait_until_sent(ORDER_TIMEOUT);
        unproven = (!fits).then_some(request);
    }

    socket.has_partial_send = flags & libc::MSG_MORE != 0;
    let hidden_peer = socket.connection.as_ref().and_then(Connection::peer_if_parked);
    drop(state);
    let outcome = match hidden_peer.filter(|_| message.name().is_empty()) {
        Some(peer) => message.send_by_kernel(fd, peer, flags),
        None => kernel(),
    };
    if let (Some(request), Ok(len)) = (unproven, outcome) {
        note_whole(fd, &request, len);
    }
    outcome
}

/// Hands a send's datagrams to the router, and returns whether it took any. A later one that finds no room is lost, as it
/// would be on a link that is full.
#[inline]
fn send_by_router(out: &mut net64_node::Outbox, flow: &Flow, request: &Request, message: &Outgoing<'_>) -> bool {
    let len = message.len();
    let datagram_len = request.datagram_len(len);
    if len > out.max_payload() || len > datagram_len * MOST_SEGMENTS {
        return false;
    }
    out.set_tos(request.tos);
    out.set_dont_fragment(request.dont_fragment);

    let mut has_sent = false;
    for start in (0..len.max(1)).step_by(datagram_len.max(1)) {
        let write = |buffer: &mut [u8]| {
            message.copy_to(buffer, start);
            buffer.len()
        };
        has_sent |= out.send_with(flow.session, datagram_len.min(len - start), write).is_ok();
    }
    out.flush();
    has_sent
}

/// Notes that the kernel has sent so long a payload without fragments, so that the router may send the next.
fn note_whole(fd: RawFd, request: &Request, payload_len: usize) {
    let Some(mut state) = state::enter() else { return };
    let id = state.file_at(fd);
    let State { sockets, node: Some(node), .. } = &mut *state else { return };
    if let Some(flow) = id.and_then(|id| request.flow(sockets.get(&id)?, &mut node.flows)) {
        flow.longest_whole = flow.longest_whole.max(request.datagram_len(payload_len));
    }
}

/// Whether sends on this socket may go through the router, or must not find it parked.
pub(crate) fn is_attached(fd: RawFd) -> bool {
    state::enter().is_some_and(|mut state| state.socket_at(fd).is_some_and(|socket| socket.is_attached))
}
