//! The nodes that one loop serves, and the account of the buffers that each of them uses.
//!
//! A node may use only so many buffers, which is its *quota*. A buffer counts against the quota in one of two ways:
//!
//! - It is *lent*: its event is in the node's inbox, and the node has not yet released it. The [`ledger`] lists these.
//! - It is *reserved*: the router keeps it on the node's behalf, for a message that waits or a hand-off under way.
//!
//! Nothing outside this module adds to either count or takes from it. A buffer is lent only through a [`Room`] or a
//! [`Reservation`], which an inbox gives out only within its quota, and which are consumed when they are used.
//!
//! A large packet for a node that has used up its large buffers is lent in [`parts`].
//!
//! An isolated node cannot see the buffers that it is lent. When they are published, their events are copied to its
//! [`own_area`]. The buffers stay lent until it releases the copies, so its quota works as any other node's does.

mod inbox;
mod ledger;
mod node;
mod overload;
mod own_area;
mod parts;
mod queue;
mod quota;
mod table;

pub(crate) use inbox::InboxParts;
pub(crate) use inbox::Room;
pub(crate) use node::Node;
pub(crate) use own_area::OwnArea;
pub(crate) use queue::ReservationQueue;
pub(crate) use quota::Reservation;
pub(crate) use table::NodeTable;
