//! What surrounds the engine in a router: its memory, a way in for nodes, a NIC and clients.

mod clients;
mod door;
mod nic;
mod responder;
mod router;

pub use clients::{Clients, Family};
pub use door::Door;
pub use nic::Nic;
pub use responder::Responder;
pub use router::{Host, MAX_SESSIONS, Router};

const PORT: u16 = 7777;
const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
