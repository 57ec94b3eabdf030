//! A TCP proxy on loopback that delays all that passes, as a network between two hosts would.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// How a PostgreSQL server reports a commit.
const COMMITTED: &[u8] = b"C\0\0\0\x0bCOMMIT\0";

#[derive(Default)]
struct Shared {
    round_trips: AtomicU64,
    /// Whether the client has sent anything since the server last did.
    is_answer_due: AtomicBool,
    must_lose_commit: AtomicBool,
    is_closed: AtomicBool,
}

pub struct DelayingProxy {
    pub port: u16,
    shared: Arc<Shared>,
}

impl DelayingProxy {
    /// Starts a proxy to a port of loopback. It adds half of `round_trip` in each direction.
    pub fn start(server_port: u16, round_trip: Duration) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.is_closed.load(Ordering::SeqCst)) {
                if let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)) {
                    connect(&client, &server, round_trip / 2, &shared);
                }
            }
        });
        proxy
    }

    /// How many times a client has sent something, and the server has then answered.
    pub fn round_trips(&self) -> u64 {
        self.shared.round_trips.load(Ordering::SeqCst)
    }

    /// Has the connection break in place of the server's next report of a commit. That works only without TLS.
    pub fn lose_next_commit(&self) {
        self.shared.must_lose_commit.store(true, Ordering::SeqCst);
    }
}

impl Drop for DelayingProxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::SeqCst);
        // This wakes the thread that accepts.
        _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

fn connect(client: &TcpStream, server: &TcpStream, delay: Duration, shared: &Arc<Shared>) {
    let on_request = shared.clone();
    relay(client, server, delay, move |_| {
        on_request.is_answer_due.store(true, Ordering::SeqCst);
        true
    });

    let on_answer = shared.clone();
    relay(server, client, delay, move |bytes| {
        let is_first_of_answer = on_answer.is_answer_due.swap(false, Ordering::SeqCst);
        on_answer.round_trips.fetch_add(is_first_of_answer.into(), Ordering::SeqCst);
        let is_commit = bytes.windows(COMMITTED.len()).any(|window| window == COMMITTED);
        !(is_commit && on_answer.must_lose_commit.swap(false, Ordering::SeqCst))
    });
}

/// Copies one direction of a connection, until it ends or `may_pass` returns false. One thread reads while another
/// waits, so the delay does not limit the rate.
fn relay(from: &TcpStream, to: &TcpStream, delay: Duration, may_pass: impl Fn(&[u8]) -> bool + Send + 'static) {
    let mut from = from.try_clone().unwrap();
    let mut to = to.try_clone().unwrap();
    to.set_nodelay(true).unwrap();
    let (sender, receiver) = mpsc::channel();

    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer)
            && may_pass(&buffer[..len])
        {
            _ = sender.send((Instant::now() + delay, buffer[..len].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in receiver {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            _ = to.write_all(&bytes);
        }
        _ = to.shutdown(Shutdown::Both);
    });
}
