//! The router's end of one ring of [commands](net64_abi::command).

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::gateway::WRAPPING;
use net64_abi::memory::Memory;
use net64_abi::packet::{MAX_PAYLOAD, Span};
use shm_ring::{Consumer, Signal};

use crate::layout::NodeSlot;
use crate::shared_words::{Corrupt, LaneWord};

/// A command that is to be run.
pub(super) struct Request {
    /// The slot of the node that sent the command.
    pub(super) node: NodeSlot,
    /// That node's address.
    pub(super) sender: Address,
    pub(super) command: Command,
    /// Where the command's payload lies, which has been checked to be in the node's send area.
    pub(super) payload: Span,
    /// Whether the node is leaving, and will read no answer.
    pub(super) is_leaving: bool,
}

impl Request {
    /// The session that the command names, which may be anything.
    pub(super) fn session(&self) -> Address {
        Address::from_bits(self.command.session)
    }

    /// The other node that the command names, which may be anything.
    pub(super) fn other_node(&self) -> Address {
        Address::from_bits(self.command.node)
    }
}

/// What came of trying to run a command.
#[must_use]
pub(super) enum Attempt {
    Done,
    /// The command has changed nothing. It is tried again, since its node may release buffers meanwhile.
    NoRoom,
}

pub(crate) struct CommandReader {
    ring: Consumer,
    bell: Signal,
    send_area: Span,
    /// Whether a command has been taken since the bell was last armed.
    was_used: bool,
    /// A command that has been taken from the ring and not yet run, with its payload.
    next: Option<(Command, Span)>,
    completed: u64,
    /// The node's copy of `completed`.
    shared_completed: LaneWord,
    /// How many of the lane's barriers its TX worker has passed.
    barriers_passed: Arc<AtomicU64>,
    /// What `barriers_passed` was when `next` was last tried.
    barriers_seen: u64,
}

impl CommandReader {
    /// The size of the ring.
    pub(crate) const ENTRIES: u32 = 1024;

    pub(crate) fn new(
        ring: Consumer,
        bell: Signal,
        shared_completed: LaneWord,
        barriers_passed: Arc<AtomicU64>,
        send_area: Span,
    ) -> Self {
        Self {
            ring,
            bell,
            send_area,
            was_used: false,
            next: None,
            completed: 0,
            shared_completed,
            barriers_passed,
            barriers_seen: 0,
        }
    }

    /// Whether there is a new command, or the waiting one may have got past its barrier.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        match self.next {
            None => !self.ring.is_empty(),
            Some(_) => self.barriers_passed.load(Ordering::Acquire) != self.barriers_seen,
        }
    }

    /// Whether a command waits for room or for its barrier.
    pub(super) fn is_blocked(&self) -> bool {
        self.next.is_some()
    }

    pub(super) fn was_used(&self) -> bool {
        self.was_used
    }

    /// Asks the node to ring the bell with its next command. Returns whether the ring is still worth polling.
    #[inline]
    pub(super) fn arm_bell(&mut self) -> bool {
        self.bell.arm();
        let was_used = std::mem::take(&mut self.was_used);
        was_used || self.is_blocked() || !self.ring.is_empty()
    }

    /// The next command and its payload. It stays the next until it is [finished](Self::finish).
    pub(super) fn peek(&mut self, memory: Memory<'_>) -> Result<Option<(Command, Span)>, Corrupt> {
        if self.next.is_none()
            && let Some(entry) = self.ring.pop().map_err(|_| Corrupt)?
        {
            self.was_used = true;
            self.next = Some(self.read(memory, entry).ok_or(Corrupt)?);
        }
        self.barriers_seen = self.barriers_passed.load(Ordering::Acquire);
        Ok(self.next)
    }

    /// Whether all replies that a command must follow had been sent, as of the last [`peek`](Self::peek).
    pub(super) fn is_past_barrier(&self, command: &Command) -> bool {
        command.barriers <= self.barriers_seen
    }

    /// Counts the next command as done.
    pub(super) fn finish(&mut self) {
        self.next = None;
        self.completed += 1;
    }

    /// Tells the node how many commands are done, so that it can use their bytes again.
    pub(super) fn report_completed(&self) {
        self.shared_completed.store(self.completed);
    }

    /// Drops all commands that are left, and returns how many of them carried a message or a datagram.
    pub(super) fn drop_all(&mut self, memory: Memory<'_>) -> u64 {
        let mut lost = 0;
        // The node may still be pushing, so this stops after a ring's worth and the one in hand.
        for _ in 0..=Self::ENTRIES {
            let Ok(Some((command, _))) = self.peek(memory) else { break };
            self.next = None;
            if matches!(command.kind, Command::MESSAGE | Command::UNRELIABLE_MESSAGE | Command::SEND_FIRST) {
                lost += 1;
            }
        }
        lost
    }

    /// Copies a command out of the send area, and checks that its payload lies there too. The node may be changing it,
    /// so each word is read exactly once.
    fn read(&self, memory: Memory<'_>, entry: u32) -> Option<(Command, Span)> {
        let area = memory.slice(self.send_area.offset, self.send_area.len)?;
        let mut words = [[0_u64; 2]; 4];
        for (number, pair) in (0..).zip(&mut words) {
            *pair = area.read_once(entry.checked_add(16 * number)?)?;
        }
        let command: Command = bytemuck::cast(words);

        let payload_start = entry + size_of::<Command>() as u32;
        if command.len > max_payload(command.kind) || area.slice(payload_start, command.len.into()).is_none() {
            return None;
        }
        Some((command, Span { offset: self.send_area.offset + payload_start, len: command.len.into() }))
    }
}

/// What goes to another node may have the gateway's wrapping around it.
fn max_payload(kind: u16) -> u16 {
    match kind {
        Command::MESSAGE | Command::UNRELIABLE_MESSAGE | Command::OFFER => MAX_PAYLOAD + WRAPPING,
        _ => MAX_PAYLOAD,
    }
}
