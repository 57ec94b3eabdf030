//! Reads each node's [commands](net64_abi::command), and passes them to the modules that run them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::command::Command;
use net64_abi::gateway::WRAPPING;
use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Ip, MAX_PAYLOAD, Span};
use shm_ring::{Consumer, Signal};

use super::Ingress;
use super::inbox::{Corrupt, Standing};
use crate::lanes::SharedCount;
use crate::{DropReason, Nanos, NodeSlot};

/// The most commands of one node in a turn. A few make system calls, and packets wait meanwhile.
const BATCH: u32 = 128;

/// What some commands need of the kernel.
pub trait Kernel {
    /// The served address from which a node's port would reach `peer`, and the IPv6 scope.
    fn source_for(&mut self, node: NodeSlot, peer: SocketAddr) -> Option<(Ip, u32)>;

    /// Sends a datagram through a socket of a node's port, and returns whether the kernel took it.
    fn send(&mut self, node: NodeSlot, datagram: Datagram) -> bool;
}

/// A kernel that has no route.
impl Kernel for () {
    fn source_for(&mut self, _: NodeSlot, _: SocketAddr) -> Option<(Ip, u32)> {
        None
    }

    fn send(&mut self, _: NodeSlot, _: Datagram) -> bool {
        false
    }
}

/// The command has changed nothing, and is to be run again when its node has released frames or its barrier has passed.
pub(super) struct Wait;

/// The router's end of a ring of commands.
pub(crate) struct Commands {
    ring: Consumer,
    bell: Signal,
    /// Since the bell was last armed.
    was_used: bool,
    /// Taken from the ring, with its payload, and not yet run.
    next: Option<(Command, Span)>,
    completed: u64,
    completed_for_node: SharedCount,
    barriers: Arc<AtomicU64>,
    /// That count when `next` was last tried.
    barriers_seen: u64,
}

impl Commands {
    pub(crate) const ENTRIES: u32 = 1024;

    pub(crate) fn new(ring: Consumer, bell: Signal, completed_for_node: SharedCount, barriers: Arc<AtomicU64>) -> Self {
        Self { ring, bell, was_used: false, next: None, completed: 0, completed_for_node, barriers, barriers_seen: 0 }
    }

    #[inline]
    fn has_news(&self) -> bool {
        match self.next {
            None => !self.ring.is_empty(),
            Some(_) => self.barriers.load(Ordering::Acquire) != self.barriers_seen,
        }
    }

    /// The next command, which is read once, and checked to lie with its payload in the node's `area`.
    fn peek(&mut self, memory: Memory<'_>, area: Span) -> Result<Option<(Command, Span)>, Corrupt> {
        if self.next.is_none()
            && let Some(entry) = self.ring.pop().map_err(|_| Corrupt)?
        {
            self.was_used = true;
            let read = || {
                let own = memory.slice(area.offset, area.len)?;
                let [a, b, c, d] = [0, 16, 32, 48].map(|at| own.read_once(entry.checked_add(at)?));
                let (command, start): (Command, _) =
                    (bytemuck::cast([a?, b?, c?, d?]), entry + size_of::<Command>() as u32);
                own.slice(start, command.len.into()).filter(|_| command.len <= longest_payload(command.kind))?;
                Some((command, Span { offset: area.offset + start, len: command.len.into() }))
            };
            self.next = Some(read().ok_or(Corrupt)?);
        }
        self.barriers_seen = self.barriers.load(Ordering::Acquire);
        Ok(self.next)
    }
}

fn longest_payload(kind: u16) -> u16 {
    MAX_PAYLOAD
        + if matches!(kind, Command::MESSAGE | Command::UNRELIABLE_MESSAGE | Command::OFFER) { WRAPPING } else { 0 }
}

impl Ingress<'_> {
    /// Runs a batch of each node's commands, and returns whether any was done. Call it between
    /// [`reclaim`](Self::reclaim) and the packets, so that no flood can take the room that they wait for.
    #[inline]
    pub fn run_commands(&mut self, kernel: &mut impl Kernel, now: Nanos) -> bool {
        (self.has_unfinished_business || self.has_commands()) && self.run_all_commands(kernel, now)
    }

    #[inline(never)]
    fn run_all_commands(&mut self, kernel: &mut dyn Kernel, now: Nanos) -> bool {
        let mut busy = self.send_forwarded(kernel, now);
        // Letters that have waited go before new ones.
        (0..self.inboxes.len() as NodeSlot).for_each(|node| busy |= self.move_mail(node, now));
        for node in 0..self.inboxes.len() as NodeSlot {
            busy |= self.run_commands_of(node, BATCH, kernel, now);
        }
        let is_unfinished = |inbox: &super::InboxWriter| inbox.commands.next.is_some() || inbox.mail.is_under_way();
        self.has_unfinished_business = self.inboxes.iter().flatten().any(is_unfinished);
        busy
    }

    /// Whether [`run_commands`](Self::run_commands) has been given anything new.
    #[inline]
    pub fn has_commands(&self) -> bool {
        let mut polled = self.polled.iter().filter_map(|&node| self.inboxes[usize::from(node)].as_ref());
        polled.any(|inbox| inbox.commands.has_news() && inbox.standing() == Standing::Serving)
    }

    /// Has [`has_commands`](Self::has_commands) look at a node's ring again, because it has rung its bell.
    pub fn poll_commands_of(&mut self, node: NodeSlot) {
        if self.inbox(node).is_some() && !self.polled.contains(&node) {
            self.polled.push(node);
        }
    }

    /// Asks every node to ring when it next has a command. Look at [`has_commands`](Self::has_commands) after this and before
    /// sleeping. Returns whether anything waits for a node to release frames, which it does without a word.
    ///
    /// A ring that has had nothing since the last call is no longer looked at until its bell rings. Most nodes seldom have an
    /// command, and with forty of them each look would be as many cache misses.
    #[inline]
    pub fn arm_command_bells(&mut self) -> bool {
        self.polled.retain(|&node| {
            let Some(super::InboxWriter { commands, .. }) = &mut self.inboxes[usize::from(node)] else { return false };
            commands.bell.arm();
            std::mem::take(&mut commands.was_used) || commands.next.is_some() || !commands.ring.is_empty()
        });
        let is_waiting = |inbox: &super::InboxWriter| {
            (inbox.commands.next.is_some() || inbox.mail.has_letters()) && !self.engine.is_stalled(inbox.node)
        };
        self.has_unfinished_business && self.inboxes.iter().flatten().any(is_waiting)
    }

    /// Runs what a node that is leaving has flushed, as far as that needs no waiting, and drops the rest.
    pub(super) fn run_last_commands(&mut self, node: NodeSlot, kernel: &mut dyn Kernel, now: Nanos) {
        self.inbox(node).into_iter().for_each(|inbox| inbox.is_leaving = true);
        self.run_commands_of(node, Commands::ENTRIES + 1, kernel, now);
        let (memory, area) = (self.memory, self.send_area(node));
        let Some(commands) = self.inbox(node).map(|inbox| &mut inbox.commands) else { return };
        let left = std::iter::from_fn(|| commands.peek(memory, area).ok()?.and(commands.next.take()));
        let has_payload = |(command, _): &(Command, Span)| {
            matches!(command.kind, Command::MESSAGE | Command::UNRELIABLE_MESSAGE | Command::SEND_FIRST)
        };
        let lost = left.take(Commands::ENTRIES as usize + 1).filter(has_payload).count();
        commands.next = None;
        self.counters.count_drops(DropReason::NodeLeft, lost as u64);
        self.has_unfinished_business = true;
    }

    fn send_area(&self, node: NodeSlot) -> Span {
        Span { offset: self.engine.layout.send_area(node), len: self.engine.layout.send_bytes }
    }

    fn run_commands_of(&mut self, node: NodeSlot, most: u32, kernel: &mut dyn Kernel, now: Nanos) -> bool {
        let (memory, area, mut done) = (self.memory, self.send_area(node), 0);
        while done < most
            && let Some(inbox) = self.serving(node)
        {
            let outcome = match inbox.commands.peek(memory, area) {
                // The TX worker has yet to come to the barrier, but a node that is leaving cannot wait.
                Ok(Some((command, _))) if command.barriers > inbox.commands.barriers_seen && !inbox.is_leaving => break,
                Ok(Some((command, payload))) => self.run(node, &command, payload, kernel, now),
                Ok(None) => break,
                Err(Corrupt) => Err(Corrupt),
            };
            let Some(inbox) = self.inbox(node) else { break };
            match outcome {
                Ok(Ok(())) => (inbox.commands.next, done) = (None, done + 1),
                Ok(Err(Wait)) => break,
                Err(Corrupt) => inbox.stop(Standing::Corrupt),
            }
        }
        if let Some(commands) = self.inbox(node).filter(|_| done > 0).map(|inbox| &mut inbox.commands) {
            commands.completed += u64::from(done);
            commands.completed_for_node.store(commands.completed);
        }
        if self.inbox(node).is_some_and(|inbox| inbox.commands.was_used) {
            self.poll_commands_of(node);
        }
        done > 0
    }

    fn run(
        &mut self,
        node: NodeSlot,
        command: &Command,
        payload: Span,
        kernel: &mut dyn Kernel,
        now: Nanos,
    ) -> Result<Result<(), Wait>, Corrupt> {
        match command.kind {
            Command::MESSAGE => return Ok(self.pass_message(node, command, payload, now)),
            Command::UNRELIABLE_MESSAGE => {
                self.pass_postcard(node, command, payload, now).unwrap_or_else(|why| self.counters.count_drops(why, 1))
            }
            Command::SEND_FIRST => return Ok(self.send_first(node, command, payload, kernel, now)),
            Command::FENCE => return self.fence(node, command, now),
            Command::OFFER => return Ok(self.offer(node, command, payload, now)),
            Command::TAKE | Command::REFUSE => self.answer_offer(node, command, now),
            Command::RESUME => self.resume(node, command, now),
            Command::CLOSE => self.close_leaving_session(node, command, now),
            Command::CHALLENGE => self.challenge(node, command, payload, kernel),
            Command::CONFIRM => _ = self.confirm_address(node, command, now),
            _ => return Err(Corrupt),
        }
        Ok(Ok(()))
    }
}
