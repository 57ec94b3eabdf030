//! Stand-ins for what surrounds the engine in a router: the daemon, its control socket, a NIC, the kernel and clients.

mod clients;
mod control_socket;
mod kernel;
mod nic;
mod responder;
mod router;

pub use clients::{Clients, Family};
pub use control_socket::ControlSocket;
pub use nic::Nic;
pub use responder::Responder;
pub use router::{Host, MAX_SESSIONS, Router};

const PORT: u16 = 7777;
const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
