//! The client of the counting game that an [`Agent`](crate::agent::Agent) plays.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use net64_e2e::until;
use net64_node::NodeId;

pub struct Reply {
    /// The number of the request.
    pub number: u64,
    /// How many requests the session has had.
    pub count: u64,
    /// The node that replied.
    pub node: NodeId,
    /// The rest of the request.
    pub rest: Vec<u8>,
}

/// Sends a request, which may ask for the session to be handed to the node `next`.
pub fn send_request(socket: &UdpSocket, number: u64, next: Option<NodeId>, rest: &[u8]) {
    let header = [number, next.map_or(0, NodeId::to_bits)];
    _ = socket.send(&[bytemuck::bytes_of(&header), rest].concat());
}

pub fn recv_reply(socket: &UdpSocket, timeout: Duration) -> Option<Reply> {
    let mut buffer = [0; 16_384];
    socket.set_read_timeout(Some(timeout)).unwrap();
    let len = socket.recv(&mut buffer).ok()?;
    let [number, count, node] = bytemuck::pod_read_unaligned::<[u64; 3]>(&buffer[..24]);
    Some(Reply { number, count, node: NodeId::from_bits(node), rest: buffer[24..len].to_vec() })
}

/// A client that keeps playing in the background until it is dropped, and keeps asking to be with one node.
pub struct Player {
    counters: Arc<Counters>,
}

#[derive(Default)]
struct Counters {
    /// How many replies have come from the node that the player asks for.
    replies: AtomicU64,
    /// How often the count has gone back, as it does in a new session.
    restarts: AtomicU64,
}

impl Player {
    /// Starts playing, and waits until `node` replies.
    pub fn start(socket: UdpSocket, node: NodeId) -> Self {
        let player = Self { counters: Arc::default() };
        let counters = Arc::downgrade(&player.counters);
        std::thread::spawn(move || {
            let mut last_count = 0;
            while let Some(counters) = counters.upgrade() {
                send_request(&socket, 0, Some(node), &[]);
                while let Some(reply) = recv_reply(&socket, Duration::from_millis(2)) {
                    if reply.node == node {
                        counters.replies.fetch_add(1, Relaxed);
                    }
                    if reply.count <= last_count {
                        counters.restarts.fetch_add(1, Relaxed);
                    }
                    last_count = reply.count;
                }
            }
        });
        player.assert_playing();
        player
    }

    /// Waits for more replies from the player's node.
    #[track_caller]
    pub fn assert_playing(&self) {
        let before = self.counters.replies.load(Relaxed);
        until("more replies", || self.counters.replies.load(Relaxed) > before + 20);
    }

    /// Returns how often the player has found itself in a new session.
    pub fn restarts(&self) -> u64 {
        self.counters.restarts.load(Relaxed)
    }
}
