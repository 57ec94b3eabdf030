//! How a router goes on where another left off: by taking over from a running one, or from the files of one that crashed.
//!
//! A takeover has these steps. [`predecessor`] is the new router's side of them, and [`successor`] the old one's.
//!
//! | the new router | the old one | packets meanwhile |
//! |---|---|---|
//! | Asks on the admin socket | Makes an [`Offer`](messages::Offer) | as before |
//! | [`Lists`](messages::Step::Lists) | Sends what operators have listed | as before |
//! | Loads its program, allocates its frames, starts its threads, loads the lists | | as before |
//! | [`Release`](messages::Step::Release) | Closes its AF_XDP sockets | served by the old one, through the companion sockets |
//! | Binds its own, then [`Pause`](messages::Step::Pause) | Stops reading, and sends its [`Handover`](messages::Handover) | wait in the companion sockets |
//! | Makes lanes and sessions, then [`Commit`](messages::Step::Commit) | Agrees | wait |
//! | Reads the sockets, welcomes the nodes, puts its program in the link; [`Live`](messages::Step::Live) | Sends the nodes' last replies, and exits | served by the new one |
//!
//! Until it has agreed, the old router goes on as before if the new one hangs up or takes too long. The new one touches
//! nothing that they share until then.

mod messages;
mod predecessor;
mod restore;
mod successor;

pub(crate) use predecessor::Predecessor;
pub(crate) use restore::recover;
pub(crate) use successor::Upgrade;
