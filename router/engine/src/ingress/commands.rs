//! Reads each node's [commands](net64_abi::command), and passes them to the parts that run them.

use net64_abi::address::Address;
use net64_abi::command::Command;

use super::command_reader::{Attempt, CommandReader, Request};
use super::forwarding::Forwarder;
use super::hand_offs::HandOffs;
use super::kernel::Kernel;
use super::messages::Messages;
use super::nodes::NodeTable;
use super::roaming::Roaming;
use super::sending_first::FirstSends;
use super::tables::Tables;
use crate::counters::DropReason;
use crate::layout::NodeSlot;
use crate::shared_words::Corrupt;
use crate::tenant::Tenant;
use crate::time::Nanos;

/// The most commands of one node in a turn. A few make system calls, and packets wait meanwhile.
const BATCH: u32 = 128;

/// The most commands of one isolated node in a turn. It is small, so that a hostile node delays others' packets little.
const ISOLATED_BATCH: u32 = 16;

/// The parts of a loop that a command can touch, borrowed for one turn.
pub(super) struct CommandHandlers<'c, 'a> {
    pub(super) tables: &'c mut Tables<'a>,
    pub(super) messages: &'c mut Messages,
    pub(super) hand_offs: &'c mut HandOffs,
    pub(super) roaming: &'c mut Roaming,
    pub(super) first_sends: &'c mut FirstSends,
    pub(super) forwarder: &'c mut Forwarder,
    pub(super) kernel: &'c mut dyn Kernel,
    pub(super) now: Nanos,
}

impl CommandHandlers<'_, '_> {
    /// Runs one command. A new kind of command is added here.
    fn run(&mut self, request: &Request) -> Result<Attempt, Corrupt> {
        let Self { tables, messages, hand_offs, roaming, first_sends, forwarder, kernel, .. } = self;
        let now = self.now;
        match request.command.kind {
            // These can find no room, and then wait.
            Command::MESSAGE => return Ok(messages.send(tables, request, now)),
            Command::SEND_FIRST => return Ok(first_sends.send(tables, forwarder, request, *kernel, now)),
            Command::FENCE => return hand_offs.fence(tables, request, now),
            Command::OFFER => return Ok(hand_offs.offer(tables, messages, request, now)),
            Command::TAKE | Command::REFUSE => return Ok(hand_offs.answer(tables, request, now)),
            // These are always done at once.
            Command::UNRELIABLE_MESSAGE => messages.send_unreliable(tables, request, now),
            Command::RESUME => hand_offs.call_off(tables, request, now),
            Command::CLOSE => hand_offs.close(tables, request, now),
            Command::CHALLENGE => roaming.challenge(tables, request, *kernel),
            Command::CONFIRM => roaming.confirm(tables, request, now),
            _ => return Err(Corrupt),
        }
        Ok(Attempt::Done)
    }

    /// Goes on with what earlier commands have left waiting. Returns whether anything was done.
    fn resume_waiting(&mut self) -> bool {
        let mut is_busy = self.first_sends.send_forwarded(self.tables, self.forwarder, self.kernel, self.now);
        for recipient in self.tables.nodes.slots() {
            is_busy |= self.hand_offs.deliver_waiting(self.tables, self.messages, recipient, self.now);
        }
        is_busy
    }
}

/// One loop's rings of commands.
pub(super) struct Commands {
    /// By node slot.
    readers: Box<[Option<CommandReader>]>,
    /// The nodes whose rings are looked at in every turn. It never grows.
    polled: Vec<NodeSlot>,
    /// Whether something waits that no bell will announce: a command, a message, or a receipt.
    has_unfinished_work: bool,
}

impl Commands {
    pub(super) fn new(max_nodes: u16) -> Self {
        Self {
            readers: (0..max_nodes).map(|_| None).collect(),
            polled: Vec::with_capacity(max_nodes.into()),
            has_unfinished_work: false,
        }
    }

    pub(super) fn attach(&mut self, node: NodeSlot, reader: CommandReader) {
        self.readers[usize::from(node)] = Some(reader);
        self.poll(node);
    }

    pub(super) fn detach(&mut self, node: NodeSlot) -> Option<CommandReader> {
        self.readers[usize::from(node)].take()
    }

    /// Looks at a node's ring in every turn from now on.
    pub(super) fn poll(&mut self, node: NodeSlot) {
        let is_attached = self.readers.get(usize::from(node)).is_some_and(Option::is_some);
        if is_attached && !self.polled.contains(&node) {
            self.polled.push(node);
        }
    }

    /// Has the next turn call [`run_all`](Self::run_all), even if no node has a new command.
    pub(super) fn note_unfinished_work(&mut self) {
        self.has_unfinished_work = true;
    }

    #[inline]
    pub(super) fn has_unfinished_work(&self) -> bool {
        self.has_unfinished_work
    }

    /// Whether any polled node has a command that is worth trying.
    #[inline]
    pub(super) fn has_news(&self, nodes: &NodeTable<'_>) -> bool {
        self.polled.iter().any(|&node| {
            self.readers[usize::from(node)].as_ref().is_some_and(CommandReader::has_news)
                && nodes.serving(node).is_some()
        })
    }

    /// Whether a node's next command waits for room or for its barrier.
    pub(super) fn is_blocked(&self, node: NodeSlot) -> bool {
        self.readers[usize::from(node)].as_ref().is_some_and(CommandReader::is_blocked)
    }

    /// Asks every polled node to ring its bell with its next command, and stops polling those that have been quiet
    /// since the last call. Most nodes seldom have a command, and each look at a ring is a cache miss.
    #[inline]
    pub(super) fn arm_bells(&mut self) {
        self.polled.retain(|&node| self.readers[usize::from(node)].as_mut().is_some_and(CommandReader::arm_bell));
    }

    /// Runs a batch of each node's commands, and returns whether anything was done.
    #[inline(never)]
    pub(super) fn run_all(&mut self, handlers: &mut CommandHandlers<'_, '_>) -> bool {
        // Messages that have waited go before new ones.
        let mut is_busy = handlers.resume_waiting();
        for node in handlers.tables.nodes.slots() {
            let is_trusted =
                handlers.tables.nodes.get(node).is_some_and(|node| node.reach().tenant == Tenant::Operator);
            is_busy |= self.run_node(handlers, node, if is_trusted { BATCH } else { ISOLATED_BATCH }, false);
        }
        let is_unfinished = |node| self.is_blocked(node) || handlers.messages.has_any_in_transit_to(node);
        self.has_unfinished_work = handlers.tables.nodes.slots().any(is_unfinished);
        is_busy
    }

    /// Runs the commands of a node that is leaving, as far as that needs no waiting.
    pub(super) fn run_while_leaving(&mut self, handlers: &mut CommandHandlers<'_, '_>, node: NodeSlot) {
        self.run_node(handlers, node, CommandReader::ENTRIES + 1, true);
    }

    /// Runs a leaving node's commands up to the first that would have to wait, and drops the rest.
    pub(super) fn run_last(&mut self, handlers: &mut CommandHandlers<'_, '_>, node: NodeSlot) {
        self.run_while_leaving(handlers, node);
        if let Some(reader) = &mut self.readers[usize::from(node)] {
            let lost = reader.drop_all(handlers.tables.frame_pool.memory());
            handlers.tables.counters.count_drops(DropReason::NodeLeft, lost);
            self.has_unfinished_work = true;
        }
    }

    /// Runs up to `limit` of a node's commands in order, and returns whether any was done.
    fn run_node(
        &mut self,
        handlers: &mut CommandHandlers<'_, '_>,
        node: NodeSlot,
        limit: u32,
        is_leaving: bool,
    ) -> bool {
        let Some(reader) = &mut self.readers[usize::from(node)] else { return false };
        let mut done = 0;
        while done < limit
            && let Some(sender) = handlers.tables.nodes.serving(node)
        {
            let sender = sender.address();
            match run_next(reader, handlers, sender, is_leaving) {
                Ok(true) => done += 1,
                Ok(false) => break,
                Err(Corrupt) => {
                    if let Ok(inbox) = handlers.tables.nodes.inbox(node) {
                        inbox.mark_corrupt();
                    }
                    break;
                }
            }
        }
        if done > 0 {
            reader.report_completed();
        }
        if reader.was_used() {
            self.poll(node);
        }
        done > 0
    }
}

/// Runs a node's next command. Returns false if there is none, or if it must wait.
fn run_next(
    reader: &mut CommandReader,
    handlers: &mut CommandHandlers<'_, '_>,
    sender: Address,
    is_leaving: bool,
) -> Result<bool, Corrupt> {
    let Some((command, payload)) = reader.peek(handlers.tables.frame_pool.memory())? else { return Ok(false) };
    // A node that is leaving cannot wait for its TX worker to come to the barrier.
    if !reader.is_past_barrier(&command) && !is_leaving {
        return Ok(false);
    }
    let node = sender.index() as NodeSlot;
    match handlers.run(&Request { node, sender, command, payload, is_leaving })? {
        Attempt::Done => {
            reader.finish();
            Ok(true)
        }
        Attempt::NoRoom => Ok(false),
    }
}
