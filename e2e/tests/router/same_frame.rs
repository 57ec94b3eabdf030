//! Proof that nothing between the kernel and the node copies a payload.
//!
//! The kernel writes down which frame it filled in the RX ring, and which it sent in the completion ring. The test
//! reads both out of the router's memory, resolves them and the node's own pointers to a byte of a file through
//! `/proc`, and finds them to be the same byte.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use net64_e2e::{Setup, TestRouter, until};
use net64_node::Event;
use net64_router::{Config, Plan, Queues, Source};
use rustix::net::xdp::{XDP_PGOFF_RX_RING, XDP_UMEM_PGOFF_COMPLETION_RING, XdpMmapOffsets};
use rustix::net::{AddressFamily, SocketType};

const HEADER_BYTES: u64 = 14 + 20 + 8;

/// A line of `/proc/PID/maps`.
struct Mapping {
    start: u64,
    end: u64,
    access: String,
    offset: u64,
    /// The device and the inode.
    file: (String, u64),
    name: String,
}

struct AddressSpace(Vec<Mapping>);

impl AddressSpace {
    fn of(pid: u32) -> Self {
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let mappings = maps.lines().map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let (start, end) = fields[0].split_once('-').unwrap();
            let file = (fields[3].to_owned(), fields[4].parse().unwrap());
            let name = fields[5..].join(" ");
            Mapping {
                start: hex(start),
                end: hex(end),
                access: fields[1].to_owned(),
                offset: hex(fields[2]),
                file,
                name,
            }
        });
        Self(mappings.collect())
    }

    fn start_of(&self, name: &str, offset: u64) -> u64 {
        self.0.iter().find(|mapping| mapping.name.contains(name) && mapping.offset == offset).unwrap().start
    }

    fn mapping_at(&self, address: u64) -> &Mapping {
        self.0.iter().find(|mapping| (mapping.start..mapping.end).contains(&address)).unwrap()
    }

    /// Returns the device and inode of the file behind an address, and the offset in it.
    fn byte_at(&self, address: u64) -> (&(String, u64), u64) {
        let mapping = self.mapping_at(address);
        assert!(mapping.access.ends_with('s'), "{} is not shared", mapping.name);
        (&mapping.file, mapping.offset + address - mapping.start)
    }
}

fn ring_layout() -> XdpMmapOffsets {
    let socket = rustix::net::socket(AddressFamily::XDP, SocketType::RAW, None).unwrap();
    rustix::net::sockopt::xdp_mmap_offsets(socket).unwrap()
}

#[test]
fn the_node_reads_the_frame_that_the_kernel_filled_and_the_kernel_sends_the_frame_that_the_node_wrote() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let router = TestRouter::start(Setup::Xdp, "");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    router.open_on_xdp(&client, &mut inbox, &mut out);
    let in_router = AddressSpace::of(router.process.pid());
    let in_node = AddressSpace::of(std::process::id());
    let router_memory = File::open(format!("/proc/{}/mem", router.process.pid())).unwrap();

    let word_at = |address| {
        let mut bytes = [0; 8];
        router_memory.read_exact_at(&mut bytes, address).unwrap();
        u64::from_ne_bytes(bytes)
    };

    let layout = ring_layout();
    let umem = in_router.start_of("net64-receive", 0);
    // The kernel's addresses start at the queue's frames, which the frames to send from follow.
    let frames = Plan::new(&Config::default(), Source::Queues(Queues::of_count(1)), 1).layout().unwrap();
    let received_from = umem + u64::from(frames.queue_area(0).offset);
    let sent_from = umem + u64::from(frames.copy_frames(0)) - u64::from(frames.bank_bytes(1));
    let rx_ring = in_router.start_of("socket:", XDP_PGOFF_RX_RING) + layout.rx.desc;
    let completion_ring = in_router.start_of("socket:", XDP_UMEM_PGOFF_COMPLETION_RING) + layout.cr.desc;

    let mut checked = 0;
    for round in 0..40 {
        let before = router.status().packets;
        client.send(&[round as u8; 300]);
        let batch = inbox.recv().unwrap();
        let Some(Event::Packet { session, payload, .. }) = batch.iter().last() else { panic!("{:?}", batch.iter()) };
        assert_eq!(payload, [round as u8; 300]);
        let read_at = payload.as_ptr() as u64;
        assert_eq!(in_node.mapping_at(read_at).access, "r--s");

        let mut written_at = 0;
        let write = |buffer: &mut [u8]| {
            written_at = buffer.as_ptr() as u64;
            buffer.fill(!round as u8);
            buffer.len()
        };
        out.send_with(session, 500, write).unwrap();
        out.flush();
        assert_eq!(client.recv(), [!round as u8; 500]);

        // A packet that renews a lease goes through the kernel, and is in no ring.
        let after = router.status().packets;
        if after.received_by.socket + after.sent_by.socket > before.received_by.socket + before.sent_by.socket {
            continue;
        }
        let filled = word_at(rx_ring + 16 * before.received_by.xdp);
        let filled = (filled & 0xffff_ffff_ffff) + (filled >> 48);
        assert_eq!(in_node.byte_at(read_at), in_router.byte_at(received_from + filled + HEADER_BYTES));

        let completion = || word_at(completion_ring + 8 * before.sent_by.xdp);
        until("the completion", || completion() != 0);
        assert_eq!(in_node.byte_at(written_at), in_router.byte_at(sent_from + completion() + HEADER_BYTES));
        checked += 1;
    }
    assert!(checked >= 20, "only {checked} packets went by XDP");
}
