//! Traffic that goes on while a test breaks something.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

use net64_e2e::Client;
use net64_testbed::wait_until;

/// The most datagrams that a client sends before it waits for their echoes.
const WINDOW: u64 = 32;
/// After this long the client takes the rest as lost.
const PAUSE: Duration = Duration::from_millis(50);

/// A datagram whose first bytes determine its length and the rest.
pub fn numbered(number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    let mut payload = vec![0; random.usize(8..=1400)];
    random.fill(&mut payload);
    payload[..8].copy_from_slice(&number.to_le_bytes());
    payload
}

/// The number of such a datagram, which must be intact.
pub fn number_of(payload: &[u8]) -> u64 {
    let number = u64::from_le_bytes(*payload.first_chunk().expect("a datagram was cut short"));
    let sent = numbered(number);
    let wrong: Vec<_> = (0..payload.len().min(sent.len())).filter(|&at| payload[at] != sent[at]).collect();
    assert!(
        payload == sent,
        "datagram {number} came back with {} of {} bytes, and {} wrong from {:?} to {:?}: {:02x?}",
        payload.len(),
        sent.len(),
        wrong.len(),
        wrong.first(),
        wrong.last(),
        wrong.iter().take(48).map(|&at| payload[at]).collect::<Vec<_>>()
    );
    number
}

/// A client that keeps sending. It puts up with loss, but not with damage.
#[derive(Default)]
pub struct Load {
    echoes: AtomicU64,
}

impl Load {
    /// Sends from `client` for as long as `work` takes.
    pub fn during<T>(client: &Client, work: impl FnOnce(&Self) -> T) -> T {
        let load = &Self::default();
        client.0.set_read_timeout(Some(PAUSE)).unwrap();
        thread::scope(|scope| {
            // Dropped on a panic too.
            let (_working, done) = mpsc::channel::<()>();
            scope.spawn(move || {
                let rounds = (0..).take_while(|_| done.try_recv() == Err(TryRecvError::Empty));
                rounds.for_each(|round| load.exchange(client, round * WINDOW));
            });
            work(load)
        })
    }

    fn exchange(&self, client: &Client, first: u64) {
        for number in first..first + WINDOW {
            // The server's kernel refuses datagrams while the port has no node.
            _ = client.0.send(&numbered(number));
        }
        let mut buffer = [0; 2048];
        for _ in 0..WINDOW {
            let Ok(len) = client.0.recv(&mut buffer) else { return thread::sleep(PAUSE) };
            number_of(&buffer[..len]);
            self.echoes.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits for more echoes than can have been on their way already.
    pub fn assert_served(&self) {
        let goal = self.echoes.load(Ordering::Relaxed) + 10 * WINDOW;
        wait_until("the load to be echoed", || (self.echoes.load(Ordering::Relaxed) >= goal).then_some(())).unwrap();
    }
}
