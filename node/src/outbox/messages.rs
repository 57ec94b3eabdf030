//! Messages to other nodes.
//!
//! Each is kept until its reader's receipt comes. That bounds what is under way, and lets the next router be given all that
//! the last may not have delivered.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::{gateway, lane};

use super::{Outbox, Rings, command};
use crate::acquaintances::Account;
use crate::{NodeId, NodeInfo, SendError, Session};

/// What the router puts before a message, at most.
const FRAME_OVERHEAD: usize = 112;

pub(crate) struct Mail {
    /// By the reader's index.
    readers: Vec<Option<Reader>>,
    /// To the inbox.
    new_accounts: mpsc::Sender<Arc<Account>>,
    pub(super) has_unposted: bool,
    /// That of every message. Only the gateway's have any.
    pub(crate) detail: u16,
}

struct Reader {
    account: Arc<Account>,
    detail: u16,
    /// How many messages have been read and forgotten. The lengths and the bytes of the rest follow.
    read: u64,
    lengths: VecDeque<u16>,
    bytes: VecDeque<u8>,
    /// How many of them need a large buffer.
    large: u32,
    /// How many of them this router has been given, and their bytes.
    posted: (usize, usize),
}

pub(super) fn is_large(len: usize, rings: &Rings) -> bool {
    FRAME_OVERHEAD + len > rings.attachment.welcome.frame_bytes as usize
}

impl Reader {
    fn lane(&self, rings: &Rings) -> usize {
        self.account.node.index() as usize % rings.lane_count()
    }

    fn has_room(&self, len: usize, rings: &Rings) -> bool {
        let welcome = &rings.attachment.welcome;
        self.lengths.len() < welcome.message_window as usize
            && (!is_large(len, rings) || self.large < welcome.large_message_window)
    }

    fn forget_read(&mut self, rings: &Rings) {
        let count =
            (self.account.settle(rings.attachment.roster()) - self.read).min(self.lengths.len() as u64) as usize;
        let lengths = self.lengths.drain(..count).map(usize::from);
        let bytes: usize = lengths.inspect(|&len| self.large -= u32::from(is_large(len, rings))).sum();
        self.bytes.drain(..bytes);
        self.read += count as u64;
        self.posted = (self.posted.0.saturating_sub(count), self.posted.1.saturating_sub(bytes));
    }

    /// Returns whether they all found room.
    fn post(&mut self, rings: &mut Rings) -> bool {
        let (lane, node, (front, back)) = (self.lane(rings), self.account.node.to_bits(), self.bytes.as_slices());
        while let Some(&len) = self.lengths.get(self.posted.0) {
            let (start, end, wrap) = (self.posted.1, self.posted.1 + usize::from(len), front.len());
            let parts =
                [&front[start.min(wrap)..end.min(wrap)], &back[start.saturating_sub(wrap)..end.saturating_sub(wrap)]];
            let number = self.read + self.posted.0 as u64 + 1;
            if !rings.try_command(
                lane,
                Command { node, number, detail: self.detail, ..command(Command::MESSAGE, Session::from_bits(0)) },
                &parts,
            ) {
                return false;
            }
            self.posted = (self.posted.0 + 1, end);
        }
        true
    }
}

impl Mail {
    pub(super) fn new(new_accounts: mpsc::Sender<Arc<Account>>) -> Self {
        Self { readers: Vec::new(), new_accounts, has_unposted: false, detail: 0 }
    }

    fn reader(&mut self, node: Address, rings: &Rings) -> Result<&mut Reader, SendError> {
        let (roster, index) = (rings.attachment.roster(), node.index() as usize);
        if !roster.has(node) {
            return Err(SendError::NoSuchNode);
        }
        if self.readers.len() <= index {
            self.readers.resize_with(index + 1, || None);
        }
        self.readers[index].take_if(|last| last.account.node != node).inspect(|last| _ = last.account.settle(roster));
        Ok(self.readers[index].get_or_insert_with(|| {
            let account = Arc::new(Account::new(node));
            _ = self.new_accounts.send(account.clone());
            // The node may have left, and the inbox have looked, since we did.
            rings.attachment.count(lane::DEPARTURES).map(|word| word.fetch_add(1, Ordering::Release));
            Reader {
                account,
                detail: self.detail,
                read: 0,
                lengths: VecDeque::new(),
                bytes: VecDeque::new(),
                large: 0,
                posted: (0, 0),
            }
        }))
    }

    #[cold]
    pub(super) fn post_all(&mut self, rings: &mut Rings) {
        self.has_unposted = false;
        for place in &mut self.readers {
            place.take_if(|reader| !rings.attachment.roster().has(reader.account.node));
            self.has_unposted |= place.as_mut().is_some_and(|reader| !reader.post(rings));
        }
    }

    /// Readies all that the `last` router gave no receipt for to be posted again.
    pub(super) fn start_over(&mut self, last: &Rings) {
        for reader in self.readers.iter_mut().flatten() {
            reader.forget_read(last);
            reader.posted = (0, 0);
            self.has_unposted = true;
        }
    }
}

impl Outbox {
    /// This node's address. It changes only if a router exits cleanly, and another is started.
    pub fn id(&self) -> NodeId {
        NodeId::from_bits(self.rings.attachment.welcome.address)
    }

    /// The nodes that are attached, with this one, and then those of the other hosts that can be reached.
    pub fn nodes(&mut self) -> Vec<NodeInfo> {
        self.follow_inbox();
        let mut nodes = self.rings.attachment.roster().all();
        nodes.retain(|node| !node.name.starts_with(gateway::NAME));
        let state = self.rings.attachment.remote.lock();
        nodes.extend(state.nodes.iter().map(|(&id, peer)| NodeInfo {
            id: NodeId(id),
            name: peer.name.clone(),
            port: peer.port,
        }));
        nodes
    }

    /// A node that has this [name](crate::Builder::name), on this host if there is one. It makes no system call and does not allocate.
    pub fn find(&mut self, name: &str) -> Option<NodeId> {
        self.follow_inbox();
        let attachment = &self.rings.attachment;
        let remote =
            || attachment.remote.lock().nodes.iter().find(|(_, peer)| peer.name == name).map(|(&id, _)| NodeId(id));
        attachment.roster().find(name).or_else(remote)
    }

    /// Asks for [`Event::NodeLeft`](crate::Event::NodeLeft) when that node ends. Sending it a message does too.
    pub fn watch_node(&mut self, node: NodeId) -> Result<(), SendError> {
        self.follow_inbox();
        if self.rings.attachment.is_remote(node.0) {
            let mut state = self.rings.attachment.remote.lock();
            return state.nodes.get_mut(&node.0).map(|peer| peer.is_watched = true).ok_or(SendError::NoSuchNode);
        }
        self.mail.reader(node.0, &self.rings).map(drop)
    }

    /// Queues a message for a node, of up to [`max_payload`](Self::max_payload) bytes.
    ///
    /// That node gets this one's messages once each and in order, even across a crash of the router, or else
    /// [`Event::NodeLeft`](crate::Event::NodeLeft) says how many it did not. While it has too many unread, by default 512, or the router is behind, the call
    /// fails with [`SendError::Full`]. Messages to other nodes, and datagrams, are not held up by that.
    pub fn send_message(&mut self, to: NodeId, payload: &[u8]) -> Result<(), SendError> {
        self.follow_inbox();
        self.check_length(payload.len())?;
        if self.rings.attachment.is_remote(to.0) {
            self.send_remote_message(to.0, payload)
        } else {
            self.try_message(to.0, [payload, &[]])
        }
    }

    /// The same for the node that [`find`](Self::find) gives. Returns which that is.
    pub fn send_message_to(&mut self, name: &str, payload: &[u8]) -> Result<NodeId, SendError> {
        let node = self.find(name).ok_or(SendError::NoSuchNode)?;
        self.send_message(node, payload).map(|()| node)
    }

    /// These are for a node of this host.
    pub(crate) fn try_message(&mut self, to: Address, parts: [&[u8]; 2]) -> Result<(), SendError> {
        let (reader, rings, len) =
            (self.mail.reader(to, &self.rings)?, &mut self.rings, parts[0].len() + parts[1].len());
        if !reader.has_room(len, rings) {
            reader.forget_read(rings);
        }
        if !(reader.has_room(len, rings) && reader.post(rings) && rings.has_room_for_command(reader.lane(rings), len)) {
            self.flush_queued();
            self.ask_for_receipts(to);
            return Err(SendError::Full);
        }
        self.queue_message(to, parts)
    }

    /// However many the reader has unread.
    pub(super) fn queue_message(&mut self, to: Address, parts: [&[u8]; 2]) -> Result<(), SendError> {
        let (reader, rings, len) =
            (self.mail.reader(to, &self.rings)?, &mut self.rings, parts[0].len() + parts[1].len());
        // Early enough that a reader who keeps up costs little memory, and seldom enough to leave the receipt's line alone.
        if reader.lengths.len() % 64 == 63 {
            reader.forget_read(rings);
        }
        if !reader.account.count_one() {
            return Err(SendError::NoSuchNode);
        }
        reader.lengths.push_back(len as u16);
        parts.into_iter().for_each(|part| reader.bytes.extend(part));
        reader.large += u32::from(is_large(len, rings));
        self.mail.has_unposted |= !reader.post(rings);
        Ok(())
    }

    pub(crate) fn send_postcard(&mut self, to: Address, parts: [&[u8]; 2]) -> Result<(), SendError> {
        let (reader, rings) = (self.mail.reader(to, &self.rings)?, &mut self.rings);
        let postcard = Command {
            node: to.to_bits(),
            detail: reader.detail,
            ..command(Command::UNRELIABLE_MESSAGE, Session::from_bits(0))
        };
        if reader.post(rings) && rings.try_command(reader.lane(rings), postcard, &parts) {
            Ok(())
        } else {
            Err(SendError::Full)
        }
    }

    /// How many of this node's messages it has read, as of the router's last receipt.
    pub(crate) fn read_by(&mut self, node: Address) -> Option<u64> {
        let reader = self.mail.reader(node, &self.rings).ok()?;
        reader.forget_read(&self.rings);
        Some(reader.read)
    }

    /// A reader releases without a word, so a router that sleeps has given no receipt.
    pub(crate) fn ask_for_receipts(&self, reader: Address) {
        let lanes = self.rings.lane_count();
        self.rings.ring_doorbell(lanes + reader.index() as usize % lanes);
    }
}
