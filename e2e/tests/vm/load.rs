//! Traffic that goes on while a test breaks something.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use net64_e2e::{Client, SetOnDrop, until};

/// The most datagrams that a client sends before it waits for their echoes.
const WINDOW: u64 = 32;
/// After this long the client takes the missing echoes as lost.
const ECHO_TIMEOUT: Duration = Duration::from_millis(50);

/// Returns a datagram whose first bytes determine its length and the rest.
pub fn numbered(number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    let mut payload = vec![0; random.usize(8..=1400)];
    random.fill(&mut payload);
    payload[..8].copy_from_slice(&number.to_le_bytes());
    payload
}

/// Returns the number of a datagram that [`numbered`] made, and checks that it is intact.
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
        let is_over = &AtomicBool::new(false);
        client.0.set_read_timeout(Some(ECHO_TIMEOUT)).unwrap();

        thread::scope(|scope| {
            let _stop = SetOnDrop(is_over);
            scope.spawn(move || {
                let mut first = 0;
                while !is_over.load(Ordering::Relaxed) {
                    load.exchange(client, first);
                    first += WINDOW;
                }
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
            let Ok(len) = client.0.recv(&mut buffer) else { return thread::sleep(ECHO_TIMEOUT) };
            number_of(&buffer[..len]);
            self.echoes.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits for more echoes than can have been on their way already.
    pub fn assert_served(&self) {
        let goal = self.echoes.load(Ordering::Relaxed) + 10 * WINDOW;
        until("the load to be echoed", || self.echoes.load(Ordering::Relaxed) >= goal);
    }
}
