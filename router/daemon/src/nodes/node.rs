//! One node that has a slot: its record, its lanes and its connection.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use net64_abi::address::Address;
use net64_abi::control::Welcome;
use net64_abi::lane;
use net64_abi::routing::Routing;
use net64_attach::handshake;
use net64_attach::own_memory::{NodeMemory, OwnMemory};
use net64_engine::succession::Build;
use net64_engine::{Lanes, LossTable, PoolPolicy, Tenant, VouchBudget, Waker};
use shm_ring::Segment;

use crate::protocol::status::Waits;
use crate::state::{Bindings, NodeRecord, PresenceFiles};
use crate::sys::{Caller, CallerSocket};
use crate::threads::Doorbells;

/// A preloaded node that has shown no life for about this long has been stopped.
const STOPPED_AFTER_SECONDS: u64 = 3;

pub(crate) struct Node {
    record: NodeRecord,
    connection: Connection,
    lanes: Segment,
    /// The loss table of the node's first lane, which the control thread adds to.
    losses: LossTable,
    /// The node's memory, if it is isolated.
    own_memory: Option<Arc<OwnMemory>>,
    waker: Waker,
    doorbells: Doorbells,
    pool: SharedByPool,
    tenant: Tenant,
    /// Whether the loops give the node new sessions.
    gets_sessions: bool,
    /// The node's [standing](lane::STANDING), as it was last told.
    standing: u64,
}

/// What a node shares with the others on its port.
#[derive(Clone)]
pub(super) struct SharedByPool {
    /// The bits of the address of the pool's first node.
    pub(super) id: u64,
    pub(super) vouch_budget: Arc<VouchBudget>,
}

enum Connection {
    /// The node's lanes are ready, and it has yet to be given them.
    Awaited(PendingWelcome),
    Open(CallerSocket),
    /// The next router has the connection.
    HandedOver,
}

/// What is kept for a node until it can be sent its welcome.
pub(super) struct PendingWelcome {
    pub(super) welcome: Welcome,
    pub(super) memory: NodeMemory,
    pub(super) tenant: Tenant,
}

impl Node {
    /// Makes a node that is awaited.
    pub(super) fn new(
        record: NodeRecord,
        pending: PendingWelcome,
        lanes: Segment,
        own_memory: Option<Arc<OwnMemory>>,
        waker: Waker,
        doorbells: Doorbells,
        pool: SharedByPool,
    ) -> Self {
        let losses = LossTable::new(&lanes, pending.welcome.lane_bytes as usize, 0);
        let tenant = pending.tenant;
        let connection = Connection::Awaited(pending);
        let gets_sessions = !record.draining;
        Self {
            record,
            connection,
            lanes,
            losses,
            own_memory,
            waker,
            doorbells,
            pool,
            tenant,
            gets_sessions,
            standing: 0,
        }
    }

    pub(crate) fn record(&self) -> &NodeRecord {
        &self.record
    }

    pub(crate) fn address(&self) -> Address {
        self.record.address()
    }

    /// Returns the node's connection, unless it is awaited or has been handed over.
    pub(crate) fn connection(&self) -> Option<BorrowedFd<'_>> {
        match &self.connection {
            Connection::Open(socket) => Some(socket.as_fd()),
            Connection::Awaited(_) | Connection::HandedOver => None,
        }
    }

    pub(crate) fn is_isolated(&self) -> bool {
        self.own_memory.is_some()
    }

    pub(super) fn own_memory(&self) -> Option<&Arc<OwnMemory>> {
        self.own_memory.as_ref()
    }

    pub(super) fn is_awaited(&self) -> bool {
        matches!(self.connection, Connection::Awaited(_))
    }

    /// Returns whether `wanted` is the node's address, name or pid.
    pub(crate) fn is_known_as(&self, wanted: &str) -> bool {
        self.address().to_string() == wanted || self.record.name == wanted || self.record.pid.to_string() == wanted
    }

    pub(crate) fn tenant(&self) -> Tenant {
        self.tenant
    }

    pub(super) fn set_tenant(&mut self, tenant: Tenant) {
        self.tenant = tenant;
    }

    /// Describes the node for the succession of builds.
    pub(super) fn as_build(&self, is_stalled: bool) -> Build<'_> {
        Build {
            address: self.address(),
            line: self.record.line(self.tenant),
            rank: self.record.rank,
            is_listed: self.record.listed_name.is_some(),
            is_drained: self.record.draining,
            is_well: self.is_ready() && !is_stalled,
        }
    }

    pub(super) fn pool(&self) -> &SharedByPool {
        &self.pool
    }

    /// Returns what keeps the node's eventfds open.
    pub(super) fn eventfds(&self) -> (Waker, Doorbells) {
        (self.waker.clone(), self.doorbells.clone())
    }

    /// Reads the node's own counts of how long its packets waited.
    pub(crate) fn waits(&self) -> Waits {
        let load = |offset| self.lanes.atomic_u64(offset).map_or(0, |word| word.load(Ordering::Relaxed));
        let counts = (lane::WAITS..lane::WAIT_SUM).step_by(size_of::<u64>()).map(load).collect();
        Waits { counts, seconds: Duration::from_nanos(load(lane::WAIT_SUM)).as_secs_f64() }
    }

    pub(crate) fn losses(&self) -> &LossTable {
        &self.losses
    }

    /// Reads the node's own count of the datagrams for which its outbox had no room.
    pub(crate) fn refused_sends(&self) -> u64 {
        self.lanes.atomic_u64(lane::REFUSED_SENDS).map_or(0, |word| word.load(Ordering::Relaxed))
    }

    /// Whether the node can do its job, by its own account, and has not fallen silent.
    pub(crate) fn is_ready(&self) -> bool {
        let is_under =
            |offset, limit| self.lanes.atomic_u64(offset).is_ok_and(|word| word.load(Ordering::Relaxed) < limit);
        is_under(lane::NOT_READY, 1) && is_under(lane::SILENCE, STOPPED_AFTER_SECONDS)
    }

    /// Whether the node has begun to make receive calls.
    pub(crate) fn receives(&self) -> bool {
        self.lanes.atomic_u64(lane::RECEIVES).is_ok_and(|word| word.load(Ordering::Relaxed) != 0)
    }

    /// Counts another second since a preloaded node last showed life. Its packets may not pass the router, so they cannot tell.
    pub(crate) fn count_silence(&self) {
        if let Ok(word) = self.lanes.atomic_u64(lane::SILENCE)
            && self.record.is_preloaded()
        {
            word.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub(super) fn set_draining(&mut self, draining: bool) {
        self.record.draining = draining;
    }

    /// Notes whether the node is to get new sessions, and returns whether that is a change.
    pub(super) fn set_gets_sessions(&mut self, gets_sessions: bool) -> bool {
        std::mem::replace(&mut self.gets_sessions, gets_sessions) != gets_sessions
    }

    /// Returns whether the node has been drained, or another has taken its port over.
    pub(crate) fn is_draining(&self) -> bool {
        self.standing != 0
    }

    /// Tells the node its [standing](lane::STANDING), if that has changed.
    pub(super) fn set_standing(&mut self, standing: u64) {
        if std::mem::replace(&mut self.standing, standing) != standing
            && let Ok(word) = self.lanes.atomic_u64(lane::STANDING)
        {
            word.store(standing, Ordering::Relaxed);
            self.announce();
        }
    }

    /// Has the node look at its standing and its notices.
    pub(crate) fn announce(&self) {
        self.waker.announce(&self.lanes);
    }

    pub(super) fn set_bindings(&mut self, bindings: Bindings) {
        self.record.port = bindings.ports().first().copied().unwrap_or(self.record.port);
        self.record.bindings = bindings;
    }

    /// Has a preloaded node repeat its bindings, and let the router bind its ports meanwhile.
    pub(crate) fn ask_for_rebind(&self) {
        if let Ok(word) = self.lanes.atomic_u64(lane::REBIND_WANTED) {
            word.store(1, Ordering::Relaxed);
        }
    }

    /// Tells the node how long its packets may wait under this policy.
    pub(super) fn set_stale_after(&self, pool: &PoolPolicy) {
        Lanes::set_stale_after(&self.lanes, pool);
    }

    /// Tells the node from where the router can send.
    pub(super) fn set_routing(&self, routing: Routing) {
        if let Ok(word) = self.lanes.atomic_u64(lane::ROUTING) {
            word.store(routing.to_bits(), Ordering::Relaxed);
        }
    }

    /// Gives an awaited node what has been prepared for it, and keeps the caller's connection. `before_sending` is called
    /// once only the sending itself can fail.
    pub(super) fn welcome(
        &mut self,
        caller: &Caller,
        presence: &PresenceFiles,
        before_sending: impl FnOnce(),
    ) -> Result<()> {
        let Connection::Awaited(pending) = &self.connection else { return Ok(()) };
        let presence = presence.open_for(self.address(), self.is_isolated())?;
        let socket = caller.socket.try_clone()?;

        let mut descriptors = vec![
            pending.memory.receive_area.as_fd(),
            pending.memory.send_area.as_fd(),
            pending.memory.lanes.as_fd(),
            presence.as_fd(),
            self.waker.bell.source().as_fd(),
        ];
        descriptors.extend(self.doorbells.descriptors());

        before_sending();
        handshake::welcome(socket.as_fd(), Welcome { ticket: self.record.ticket, ..pending.welcome }, &descriptors)?;
        self.connection = Connection::Open(socket);
        self.record.pid = caller.pid;
        self.record.user = Some(caller.user);
        Ok(())
    }

    /// Lets go of the connection, and has the node read the next router's welcome from it at once.
    pub(super) fn hand_over(&mut self) {
        self.connection = Connection::HandedOver;
        if let Ok(word) = self.lanes.atomic_u64(lane::CHECK_CONNECTION) {
            word.store(1, Ordering::Release);
        }
        self.waker.notify();
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {} ({}, pid {})", self.address(), self.record.name, self.record.pid)
    }
}

/// Logs a sentence about a [`Node`], with its address, name, pid and port as fields.
macro_rules! log_node {
    ($level:ident, $event:literal, $node:expr, $($rest:tt)*) => {{
        let node = $node;
        let record = node.record();
        tracing::$level!(
            event = $event,
            node = %node.address(),
            name = record.name.as_str(),
            pid = record.pid,
            port = record.port,
            "{node} {}",
            format_args!($($rest)*)
        );
    }};
}
pub(crate) use log_node;
