//! A constructor for each use of a [`Command`]. No other module of the SDK decides what a command's fields mean.
//!
//! The lane fills in `len` and `barriers` when it queues a command.

use std::net::{IpAddr, SocketAddr};

use bytemuck::Zeroable;
use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::gateway;
use net64_abi::packet::Ip;
use net64_abi::record::{EventRecord, IpOptions};

use crate::addresses;

fn of_kind(kind: u16) -> Command {
    Command { kind, ..Command::zeroed() }
}

fn about_session(kind: u16, session: Address) -> Command {
    Command { session: session.to_bits(), ..of_kind(kind) }
}

fn with_peer(command: Command, peer: SocketAddr) -> Command {
    Command { peer_ip: Ip::from(peer.ip()).0, peer_port: peer.port(), ..command }
}

fn with_options(command: Command, options: IpOptions) -> Command {
    Command { options: options.to_bits(), ..command }
}

/// Delivers this node's message `number` to a node of this host, whose record gets `detail`.
pub(crate) fn message(recipient: Address, number: u64, detail: u16) -> Command {
    Command { node: recipient.to_bits(), number, detail, ..of_kind(Command::MESSAGE) }
}

/// Delivers a message that may be lost to a node of this host.
pub(crate) fn unreliable_message(recipient: Address) -> Command {
    Command { node: recipient.to_bits(), ..of_kind(Command::UNRELIABLE_MESSAGE) }
}

/// Sends a datagram to `peer`, from `source` if that is given, and opens an accepted session with it.
pub(crate) fn send_first(source: Option<IpAddr>, local_port: u16, peer: SocketAddr, options: IpOptions) -> Command {
    let source = source.map_or([0; 16], |source| Ip::from(source).0);
    let command =
        Command { scope: addresses::scope_of(peer), local_port, ..of_kind(Command::SEND_FIRST) }.with_source(source);
    with_options(with_peer(command, peer), options)
}

/// Sends a datagram to the address that a session claims to have moved to.
pub(crate) fn challenge_address(session: Address, peer: SocketAddr, options: IpOptions) -> Command {
    with_options(with_peer(about_session(Command::CHALLENGE, session), peer), options)
}

/// Moves a session to the address that it claims to have moved to.
pub(crate) fn confirm_address(session: Address, peer: SocketAddr) -> Command {
    with_peer(about_session(Command::CONFIRM, session), peer)
}

/// Begins to hand a session off to `taker`.
pub(crate) fn fence(session: Address, taker: Address) -> Command {
    Command { node: taker.to_bits(), ..about_session(Command::FENCE, session) }
}

/// Offers a fenced session to its taker.
pub(crate) fn offer(session: Address) -> Command {
    about_session(Command::OFFER, session)
}

/// Takes the session that came in the offer with this number.
pub(crate) fn take_offer(session: Address, offer: u64) -> Command {
    Command { number: offer, ..about_session(Command::TAKE, session) }
}

/// Refuses the session that came in the offer with this number.
pub(crate) fn refuse_offer(session: Address, offer: u64) -> Command {
    Command { number: offer, ..about_session(Command::REFUSE, session) }
}

/// Closes a session that is being handed off, or that is relayed.
pub(crate) fn close(session: Address) -> Command {
    about_session(Command::CLOSE, session)
}

/// Calls off a hand-off that this node has begun.
pub(crate) fn resume(session: Address) -> Command {
    about_session(Command::RESUME, session)
}

// Only a cluster uses the rest. The first five give a field a second meaning.

/// Begins to hand a session off to `stand_in`, while the giver's events name `taker`. The field `number` holds the
/// taker's address.
pub(crate) fn fence_through_stand_in(session: Address, stand_in: Address, taker: Address) -> Command {
    Command { number: taker.to_bits(), ..fence(session, stand_in) }
}

/// Offers a fenced session in the name of `giver`, a node of another host. The field `node` holds the giver's address.
pub(crate) fn offer_on_behalf_of(session: Address, giver: Address) -> Command {
    Command { node: giver.to_bits(), ..offer(session) }
}

/// Refuses an offer on behalf of a taker on another host. The field `detail` holds the reason that the giver is told.
pub(crate) fn refuse_offer_with_reason(session: Address, offer: u64, reason: u16) -> Command {
    Command { detail: reason, ..refuse_offer(session, offer) }
}

/// Asks the gateway to deliver a message to another host. The field `number` holds the recipient's listing.
pub(crate) fn message_to_other_host(recipient: Address, listing: u64) -> Command {
    Command { node: recipient.to_bits(), number: listing, ..of_kind(Command::MESSAGE) }
}

/// Delivers the notice of a relayed packet to a node of this host, as a message that may be lost. The fields `peer_ip`
/// and `options` hold the address to which the packet came, and its TOS.
pub(crate) fn relayed_packet(recipient: Address, local_ip: IpAddr, tos: u8) -> Command {
    let command =
        Command { peer_ip: Ip::from(local_ip).0, detail: EventRecord::WRAPPED, ..unreliable_message(recipient) };
    with_options(command, IpOptions { tos, dont_fragment: false })
}

/// Asks the gateway to send a datagram to the client of a relayed session.
pub(crate) fn relayed_reply(session: Address, options: IpOptions) -> Command {
    with_options(about_session(gateway::REPLY, session), options)
}

/// Asks the gateway for something that concerns no session and no node: a key, or its status.
pub(crate) fn gateway_request(kind: u16) -> Command {
    of_kind(kind)
}
