//! What a socket remembers of clients whose sessions have ended, in bounded memory.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

/// Each of the two kinds of client is remembered until at least this many more of its kind have departed. With both
/// kinds at their limit, the tables take a few MiB.
const GENERATION_LEN: usize = 14_000;

/// What is known of a client address, whichever session it has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct History {
    /// How many datagrams it has been sent, up to 255.
    pub(super) sends: u8,
    /// Whether the socket's user has accepted or admitted it.
    pub(super) is_approved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct DepartedClient {
    /// The server's address that it last used.
    pub(super) local_ip: Option<IpAddr>,
    pub(super) history: History,
}

/// The clients that have departed lately. Those that were answered at most once are kept apart, so that a flood of
/// queries does not make the socket forget a player.
#[derive(Default)]
pub(super) struct Departed {
    players: Recent,
    passers_by: Recent,
}

impl Departed {
    pub(super) fn insert(&mut self, peer: SocketAddr, client: DepartedClient) {
        let is_player = client.history.is_approved || client.history.sends > 1;
        if is_player { self.players.insert(peer, client) } else { self.passers_by.insert(peer, client) }
    }

    pub(super) fn get_mut(&mut self, peer: SocketAddr) -> Option<&mut DepartedClient> {
        self.players.get_mut(peer).or_else(|| self.passers_by.get_mut(peer))
    }

    pub(super) fn remove(&mut self, peer: SocketAddr) -> Option<DepartedClient> {
        self.players.remove(peer).or_else(|| self.passers_by.remove(peer))
    }
}

/// A map that forgets its older half whenever its newer half is full.
#[derive(Default)]
struct Recent {
    newer: HashMap<SocketAddr, DepartedClient>,
    older: HashMap<SocketAddr, DepartedClient>,
}

impl Recent {
    fn insert(&mut self, peer: SocketAddr, client: DepartedClient) {
        if self.newer.len() >= GENERATION_LEN {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(peer, client);
    }

    fn get_mut(&mut self, peer: SocketAddr) -> Option<&mut DepartedClient> {
        self.newer.get_mut(&peer).or_else(|| self.older.get_mut(&peer))
    }

    fn remove(&mut self, peer: SocketAddr) -> Option<DepartedClient> {
        self.newer.remove(&peer).or_else(|| self.older.remove(&peer))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_flood_of_queries_takes_bounded_memory_and_displaces_no_player() {
        let peer = |number| SocketAddr::from((Ipv4Addr::from_bits(number), 9));
        let sent = |sends| DepartedClient { local_ip: None, history: History { sends, is_approved: false } };
        let mut departed = Departed::default();

        departed.insert(peer(0), sent(2));
        for number in 1..=100_000 {
            departed.insert(peer(number), sent(1));
        }
        assert!(departed.passers_by.newer.len() + departed.passers_by.older.len() <= 2 * GENERATION_LEN);
        assert_eq!(departed.remove(peer(0)), Some(sent(2)));
        assert_eq!(departed.remove(peer(1)), None);
        assert_eq!(departed.remove(peer(100_000 - GENERATION_LEN as u32)), Some(sent(1)));
    }
}
