//! What the outbox asks of the [gateway](net64_abi::gateway): messages to other hosts, and replies to the clients that they relay.

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::gateway::REPLY;

use super::messages::is_large;
use super::{Outbox, command};
use crate::{SendError, Session};

impl Outbox {
    fn gateway(&self) -> Option<Address> {
        self.rings.attachment.remote.lock().gateway
    }

    /// It never fails for lack of room. If the gateway has gone, so has all that the request was about.
    pub(crate) fn request(&mut self, request: Command, payload: &[u8]) {
        _ = self.gateway().map(|gateway| self.queue_message(gateway, [bytemuck::bytes_of(&request), payload]));
    }

    /// The same for one that may be lost, as a datagram may.
    pub(super) fn request_unless_full(&mut self, request: Command, payload: &[u8]) -> Result<(), SendError> {
        let sent =
            self.send_postcard(self.gateway().ok_or(SendError::Closed)?, [bytemuck::bytes_of(&request), payload]);
        sent.map_err(|error| if error == SendError::NoSuchNode { SendError::Closed } else { error })
    }

    pub(super) fn send_relayed(
        &mut self,
        session: Session,
        max_len: usize,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.resize(max_len.max(scratch.len()), 0);
        let sent = match write(&mut scratch[..max_len]) {
            len if len > max_len => Err(SendError::TooLarge { len, max: max_len }),
            len => self.request_unless_full(command(REPLY, session), &scratch[..len]),
        };
        self.scratch = scratch;
        sent
    }

    /// The window is the same as for a node of this host, and its receipts come from the reader's.
    pub(super) fn send_remote_message(&mut self, to: Address, payload: &[u8]) -> Result<(), SendError> {
        let attachment = self.rings.attachment.clone();
        // Held throughout, so that the reader's leaving counts this message or forbids it.
        let state = &mut *attachment.remote.lock();
        let (gateway, peer) = state.gateway.zip(state.nodes.get_mut(&to)).ok_or(SendError::NoSuchNode)?;
        let (welcome, is_large) = (&attachment.welcome, is_large(size_of::<Command>() + payload.len(), &self.rings));
        if peer.unread.len() >= welcome.message_window as usize
            || (is_large && peer.unread_large >= welcome.large_message_window)
        {
            self.rings.flush();
            return Err(SendError::Full);
        }
        let request =
            Command { node: to.to_bits(), number: peer.listing, ..command(Command::MESSAGE, Session::from_bits(0)) };
        self.try_message(gateway, [bytemuck::bytes_of(&request), payload])?;
        peer.unread.push_back(is_large);
        (peer.is_watched, peer.unread_large) = (true, peer.unread_large + u32::from(is_large));
        Ok(())
    }
}
