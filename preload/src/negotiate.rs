//! Has the router serve the ports that it should, and no others.
//!
//! One thread at a time does this, and lets go of the lock while it waits for each answer.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use net64_abi::preload::{Binding, MAX_BINDINGS, NAME_VARIABLE, Served};
use net64_node::Error;
use net64_node::preload::{Caller, Ticket};
use rustix::net::sockopt;

use crate::epolls::describe_set;
use crate::ffi::sys;
use crate::ports::{Port, Stage, in_stage, stage_of};
use crate::state::{Locked, ROUTER_RETRY, State};

/// How soon the library asks again for a port that the router does not allow. Asking leaves no line in its log.
const QUESTION_RETRY: Duration = Duration::from_secs(2);

/// How soon the library tries again what the router has failed to do.
const FAILURE_RETRY: Duration = Duration::from_secs(10);

/// How long the router gets to send a port's last datagrams.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(50);

/// How often a thread looks whether another has finished with the router.
const TURN_POLL_INTERVAL: Duration = Duration::from_micros(200);

static CALLER: LazyLock<Caller> =
    LazyLock::new(|| Caller::new(None, std::env::var(NAME_VARIABLE).ok().as_deref(), sys::keep));

/// Reads the environment, before the program can change it.
pub(crate) fn read_environment() {
    LazyLock::force(&CALLER);
}

/// Why the router has not done what was asked, and how soon to ask again.
struct Failure {
    reason: String,
    pause: Duration,
}

impl Failure {
    fn new(error: Error, pause: Duration) -> Self {
        match error {
            // The SDK's own message offers a standalone node, which this program cannot be.
            Error::NoRouter { searched, .. } => {
                Self { reason: format!("no router answers at {searched}"), pause: ROUTER_RETRY }
            }
            Error::RouterGone => Self { reason: error.to_string(), pause: ROUTER_RETRY },
            Error::Refused(reason) => Self { reason, pause },
            _ => Self { reason: error.to_string(), pause },
        }
    }
}

/// Waits until no other thread is talking to the router.
pub(crate) fn wait_until_settled(mut state: Locked) -> Locked {
    while state.is_negotiating {
        (state, ()) = state.unlocked(|| std::thread::sleep(TURN_POLL_INTERVAL));
    }
    state
}

/// Brings the router up to date with the program's ports.
pub(crate) fn reconcile(state: Locked) -> Locked {
    let mut state = wait_until_settled(state);
    state.is_negotiating = true;
    while let Some((number, claim)) = next_change(&mut state) {
        let outcome;
        (state, outcome) = change(state, number, &claim);
        conclude(&mut state, number, claim, outcome);
    }
    let State { ports, sockets, .. } = &mut *state;
    ports.retain(|_, port| !port.members().is_empty());
    ports.values().for_each(|port| port.share_hop_limits(sockets));
    state.is_negotiating = false;
    state
}

/// Asks whether the router has its own sockets on a port of this user's, which would stand in the way of a bind. The answer
/// waits until the port's last node has gone, if that is leaving.
pub(crate) fn is_bound_by_router(state: Locked, port: u16) -> (Locked, bool) {
    let binding = Binding { ip: [0; _], socket: 0, port, is_active: 0, hop_limit: 0 };
    state.unlocked(|| CALLER.ask(Ticket::default(), &[binding]).is_ok_and(|served| !served.is_empty()))
}

/// Arranges for the router to bind the ports on the addresses that it has gained, if it has asked for that.
pub(crate) fn follow_addresses(State { node, ports, sockets, .. }: &mut State) {
    if node.as_ref().is_some_and(|node| node.link.take_rebind_request()) {
        for port in ports.values_mut() {
            port.want_rebind(if port.may_be_shared(sockets) { until_common_moment() } else { Duration::ZERO });
        }
    }
}

/// Returns a port whose bindings the router should be given, with those bindings.
fn next_change(State { ports, sockets, has_read, .. }: &mut State) -> Option<(u16, Vec<Binding>)> {
    let now = Instant::now();
    for (&number, port) in ports {
        if let Some(obstacle) = port.obstacle(sockets).filter(|obstacle| !obstacle.is_empty()) {
            port.complain(format!("the program uses {obstacle}, which only the kernel can honour"));
        }
        if let Some(claim) = port.next_claim(sockets, *has_read, now) {
            return Some((number, claim));
        }
    }
    None
}

/// Has the router give one port these bindings, and returns what it has bound.
fn change(mut state: Locked, number: u16, claim: &[Binding]) -> (Locked, Result<Vec<Served>, Failure>) {
    let before = state.ports.get(&number).map(|port| port.claimed().to_vec()).unwrap_or_default();
    let others = state.ports.iter().filter(|&(&other, _)| other != number).flat_map(|(_, port)| port.claimed());
    let all: Vec<_> = others.chain(claim).copied().collect();
    let ticket = state.node.as_ref().map(|node| node.link.ticket());

    if all.is_empty() {
        state.leave_router();
        return (state, Ok(Vec::new()));
    }
    if all.len() > MAX_BINDINGS {
        let reason = format!("one process can have {MAX_BINDINGS} pairs of address and port on the router");
        return (state, Err(Failure { reason, pause: FAILURE_RETRY }));
    }
    if before.is_empty() {
        let answer;
        (state, answer) = state.unlocked(|| CALLER.ask(ticket.unwrap_or_default(), &all));
        if let Err(error) = answer {
            return (state, Err(Failure::new(error, QUESTION_RETRY)));
        }
    }

    let Some(ticket) = ticket else {
        let (mut state, link) = state.unlocked(|| CALLER.attach(&all));
        let outcome = link.map(|link| state.set_node(link)).map_err(|error| Failure::new(error, FAILURE_RETRY));
        return (state, outcome.map(|()| Vec::new()));
    };

    let is_new = |binding: &Binding| !before.iter().any(|old| old.is_active != 0 && old.ip == binding.ip);
    let is_wanted = state.ports.get(&number).is_some_and(Port::is_rebind_wanted);
    let needs_bind = stage_of(claim) == Stage::Active && (is_wanted || claim.iter().any(is_new));
    if needs_bind {
        if is_in_unseen_epoll(&state, number) {
            let reason =
                "the program waits for it in an epoll set that it has not changed through the C library".into();
            return (state, Err(Failure { reason, pause: FAILURE_RETRY }));
        }
        let_router_bind(&mut state, number, true);
    } else if let Some(node) = state.node.as_mut().filter(|_| stage_of(&before) == Stage::Active) {
        node.link.wait_until_sent(DRAIN_TIMEOUT);
    }

    let (mut state, answer) = state.unlocked(|| CALLER.rebind(ticket, &all));
    if needs_bind {
        let_router_bind(&mut state, number, false);
    }
    let outcome = match answer {
        // The router may not be as the library thinks.
        Err(error) if !matches!(error, Error::Refused(_)) || stage_of(&before) == Stage::Active => {
            state.lose_router();
            Err(Failure::new(error, ROUTER_RETRY))
        }
        answer => answer.map_err(|error| Failure::new(error, until_common_moment())),
    };
    (state, outcome)
}

/// Notes how a change went, and tells the user.
fn conclude(state: &mut State, number: u16, claim: Vec<Binding>, outcome: Result<Vec<Served>, Failure>) {
    state.take_news();
    let is_attached = state.node.is_some();
    let Some(port) = state.ports.get_mut(&number) else { return };
    match outcome {
        Ok(served) if is_attached => {
            port.set_claimed(claim, &served);
            match port.stage() {
                Stage::Active if port.is_served() => {
                    port.withdraw_complaint();
                    port.mention_loopback();
                }
                Stage::Active => {
                    port.complain("the router serves none of its addresses: see --iface and --listen".into())
                }
                Stage::Standby | Stage::Unknown => {}
            }
        }
        Ok(_) => {}
        Err(Failure { reason, pause }) => {
            port.retry_after(pause);
            port.complain(reason);
            // A port that could not be given up or changed would be asked for again at once.
            if port.stage() != Stage::Unknown && in_stage(port.claimed(), Stage::Active) != claim {
                state.leave_router();
            }
        }
    }
    state.publish();
}

/// Sets `SO_REUSEADDR` on a port's sockets, so that the router can bind its own, or puts it back as the program had it.
fn let_router_bind(state: &mut State, number: u16, is_open: bool) {
    for socket in state.sockets.values_mut().filter(|socket| socket.port() == number) {
        _ = sockopt::set_socket_reuseaddr(sys::borrow(socket.fd), is_open || socket.options.reuses_address);
        socket.kernel.put_first();
        socket.kernel.set_unwatched(is_open);
    }
    state.wake_sleepers();
}

/// Returns the time until the next even second. The router can bind a port only while every process that has it lets it, so
/// they all try again at one moment.
fn until_common_moment() -> Duration {
    const PERIOD_MS: u128 = 2000;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Duration::from_millis((PERIOD_MS - now.as_millis() % PERIOD_MS) as u64)
}

/// Whether one of a port's sockets is in an epoll set without the library's knowledge. It could not wake such a set.
fn is_in_unseen_epoll(state: &State, number: u16) -> bool {
    let own = state.watch.as_ref().map(|watch| watch.fd());
    let is_epoll = |fd| {
        std::fs::read_link(format!("/proc/self/fd/{fd}")).is_ok_and(|link| link.as_os_str() == "anon_inode:[eventpoll]")
    };
    sys::open_descriptors().into_iter().filter(|&fd| Some(fd) != own && is_epoll(fd)).any(|fd| {
        let entries = describe_set(fd);
        state.sockets.iter().filter(|(_, socket)| socket.port() == number).any(|(&id, socket)| {
            entries.contains(&format!(" ino:{:x} sdev:{:x}", socket.identity.1, socket.identity.0))
                && !state.file_at(fd).is_some_and(|set| state.epolls.has_interest(set, id))
        })
    })
}
