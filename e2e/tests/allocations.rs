//! The packet path allocates nothing, in the router or in a node.
//!
//! Both run inside this process, under an allocator that counts. It is a test binary of its own, with one test, so that
//! nothing else can be counted.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use net64_e2e::{TEST_TIMEOUT, until};
use net64_node::{Event, Inbox, Node, Outbox};
use net64_router::status::{Backend, Status};
use net64_router::{BackendChoice, Config, Limit, PoolPolicy, PortRange, TxPlacement};
use net64_testbed::{Network, free_udp_port, privileged, wait_until};
use rustix::process::getpid;
use rustix::thread::gettid;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Threads count unless they say otherwise, so every thread that the router starts does.
    static EXEMPT: Cell<bool> = const { Cell::new(false) };
}

/// Whether this is one of the threads that close connections for the control thread, which they may do late.
fn closes_connections() -> bool {
    let mut name = [0_u8; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(b"net64-close") || name.starts_with(b"net64-interrupt")
}

struct CountingAllocator;

// SAFETY: every call goes to the system's allocator. Growing and zeroing default to `alloc`, and so are counted too.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // The test harness prints a notice from the main thread if the test is slow.
        if !EXEMPT.get() && gettid() != getpid() && !closes_connections() {
            ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        }
        // SAFETY: the caller promises that the layout's size is not zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller promises that `alloc` returned this pointer for this layout, so it is the system's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Echoes until the router has gone. A payload of `stay` leaves its session pending, and `quit` closes it.
fn echo((mut inbox, mut out): (Inbox, Outbox), closed: &AtomicU64) {
    EXEMPT.set(false);
    while let Ok(batch) = inbox.recv() {
        for event in &batch {
            match event {
                Event::Packet { session, payload, .. } => {
                    if payload != b"stay" {
                        out.accept(session).unwrap();
                    }
                    out.send(session, payload).unwrap();
                    if payload == b"quit" {
                        out.close(session);
                    }
                }
                Event::Closed { .. } => _ = closed.fetch_add(1, Ordering::Relaxed),
                _ => {}
            }
        }
        out.flush();
    }
}

/// Opens sessions, echoes every size, closes some, and lets the rest expire. There is no warming up.
fn play(clients: &[UdpSocket], closed: &AtomicU64) {
    let mut buffer = vec![0; 20_000];
    for (number, client) in clients.iter().enumerate() {
        let mut exchange = |payload: &[u8]| {
            // A session may expire just as it is answered, so a reply that does not come is asked for again.
            client.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            let answered = || client.send(payload).and_then(|_| client.recv(&mut buffer)).ok();
            wait_until("an echo", answered).unwrap();
        };
        match number % 3 {
            0 => exchange(b"stay"),
            1 => exchange(b"quit"),
            _ => {
                for round in (0..200).rev() {
                    exchange(&[7; 9000][..round * round * round / 880]);
                }
            }
        }
        client.send(&[0; 17_000]).unwrap();
    }
    let expiring = (0..clients.len()).filter(|number| number % 3 != 1).count() as u64;
    until("the sessions to expire", || closed.load(Ordering::Relaxed) >= expiring);
}

fn assert_no_allocations(backend: BackendChoice, network: Option<&Network>, loops: u32, tx_worker: TxPlacement) {
    let folder = tempfile::tempdir().unwrap();
    let port = free_udp_port();
    let control = folder.path().join("control");
    let soon = Some(Duration::from_millis(300));

    let config = Config {
        iface: network.map(|network| network.server.iface.clone()),
        backend,
        ports: vec![PortRange::only(port)],
        control: Some(control.clone()),
        pool: PoolPolicy {
            pending_timeout: soon.map(Limit::Hard),
            idle_timeout: soon.map(Limit::Hard),
            ..PoolPolicy::default()
        },
        loops: Some(loops),
        tx_worker,
        ..Config::default()
    };

    let server = SocketAddr::from((network.map_or(Ipv4Addr::LOCALHOST, |network| network.server.ipv4), port));
    let connect = || {
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.connect(server).unwrap();
        socket
    };
    let clients = || [(); 60].map(|()| connect());
    let clients = network.map_or_else(clients, |network| network.client.namespace.run(clients));

    let (stop, stop_on_drop) = UnixStream::pair().unwrap();
    let closed = AtomicU64::new(0);
    let serve = || {
        EXEMPT.set(true);
        net64_router::serve(&config, &mut stop.try_clone().unwrap()).unwrap();
    };

    std::thread::scope(|scope| {
        let _stop_on_drop = stop_on_drop;
        scope.spawn(|| match network {
            Some(network) => network.server.namespace.run(serve),
            None => serve(),
        });
        let node = Node::builder().control(&control).timeout(TEST_TIMEOUT);
        let halves = node.rejoin_timeout(Duration::ZERO).attach().unwrap();
        let (started, has_started) = std::sync::mpsc::sync_channel(1);
        let closed = &closed;
        scope.spawn(move || {
            started.send(()).unwrap();
            echo(halves, closed);
        });
        has_started.recv().unwrap();

        let before = ALLOCATIONS.load(Ordering::Relaxed);
        assert!(before > 0, "the allocator does not count");
        play(&clients, closed);
        assert_eq!(ALLOCATIONS.load(Ordering::Relaxed) - before, 0, "with {config:?}");

        let status = Status::fetch(Some(&control)).unwrap();
        assert_eq!(matches!(status.backend, Backend::IoUring | Backend::Socket), network.is_none());
        assert!(status.packets.sent >= 4000, "{status:?}");
        assert!(status.drops["too_large"] > 0, "{status:?}");
        assert!(network.is_none() || status.packets.sent_by.xdp > 2000, "{status:?}");
    });
}

#[test]
fn the_packet_path_allocates_nothing() {
    EXEMPT.set(true);
    for backend in [BackendChoice::IoUring, BackendChoice::Socket] {
        assert_no_allocations(backend, None, 1, TxPlacement::Inline);
        assert_no_allocations(backend, None, 2, TxPlacement::Thread);
    }
    if privileged("XDP on a veth pair") {
        assert_no_allocations(BackendChoice::Xdp, Some(&Network::new(1).unwrap()), 1, TxPlacement::Inline);
        assert_no_allocations(BackendChoice::Xdp, Some(&Network::new(4).unwrap()), 2, TxPlacement::Thread);
    }
}
