//! A thread that reads a router's metrics far more often than any Prometheus would.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use net64_bench_kit::cores;
use net64_testbed::Namespace;

/// The pause between two reads of the metrics.
const PAUSE: Duration = Duration::from_millis(100);

/// The handle to the thread. Dropping it stops the thread.
pub(super) struct Scraper {
    pages: Arc<AtomicU64>,
    _stop: Sender<()>,
}

impl Scraper {
    /// Starts reading from `address` in `namespace`, on `core`.
    pub(super) fn start(namespace: &Namespace, address: SocketAddr, core: usize) -> Self {
        let pages = Arc::new(AtomicU64::new(0));
        let count = Arc::clone(&pages);
        let (stop, stopped) = mpsc::channel();
        let run = move || {
            _ = cores::pin(None, core);
            while stopped.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                if read_page(address).is_ok_and(|page| page.contains("net64_packets_received_total")) {
                    count.fetch_add(1, Ordering::Relaxed);
                }
            }
        };
        // A thread stays in the namespace in which it was started.
        namespace.run(|| thread::spawn(run));
        Self { pages, _stop: stop }
    }

    /// How many pages of metrics have been read so far.
    pub(super) fn pages(&self) -> u64 {
        self.pages.load(Ordering::Relaxed)
    }
}

fn read_page(address: SocketAddr) -> io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    let mut page = String::new();
    stream.read_to_string(&mut page)?;
    Ok(page)
}
