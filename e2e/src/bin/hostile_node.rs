//! A node that does its worst to the router and to the other nodes, when a packet tells it to.
//!
//! Its argument is the port to own, or with a second argument `pool` the port to share. It echoes every packet that is not one of these orders:
//!
//! | order | the node | and answers |
//! |---|---|---|
//! | `find HEX` | Searches all the memory that it has from the router for these bytes | `true` or `false` |
//! | `peers` | Lists the nodes that it is shown | their names |
//! | `call COUNT` | Sends first to so many ports of the client's host | how many sessions it got |
//! | `write ADDRESS` | Sends first to this address | `done` |
//! | `lock` | Locks all of its presence file | `done` |
//! | `crowd` | Makes many connections to the control socket, and says nothing on them | `done` |
//! | `return HEX` | Says hello again, with this ticket | the port that it gets |
//! | `ignore` | Says hello as a new node, hangs up once it is welcomed, and never reads the welcome | `done` |
//! | `block` | Makes each eventfd blocking and full, and keeps asking to be woken | |
//! | `burden` | Puts its bell in many epolls, many times each, and from then on keeps asking to be woken by it | `done` |
//! | `hoard HOW` | Attaches, keeps its memory and leaves, until it is refused. `HOW` is one of [`keep`]'s ways | how often it was welcomed, and the refusal |
//! | `keep` | Keeps the files that it has mapped, even after it has moved to another router | `done` |
//! | `flee` | Hangs up, goes on filling its outbox for a while, and exits | |
//! | `ring` | Rings each doorbell for a second, with nothing to send | |
//! | `free NAME` | Frees the pages of the mapping with this name | |
//! | `linger HEX` | Hangs up, keeps its mappings, searches them for these bytes and overwrites them | |

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{env, thread};

use bytemuck::{Zeroable, bytes_of};
use net64_abi::control::{Header, Hello, MAX_DESCRIPTORS, MAX_MESSAGE_BYTES, PATH_VARIABLE, Welcome, read_prefix};
use net64_abi::lane;
use net64_node::{Event, Inbox, Node, Outbox, Session};
use rustix::event::{PollFd, PollFlags, epoll};
use rustix::fs::{FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, Shutdown, SocketAddrUnix,
    SocketType,
};
use rustix::pipe::SpliceFlags;

/// The pause between two rounds of a deed that goes on until the node is killed.
const PAUSE: Duration = Duration::from_millis(2);

fn main() {
    let port = env::args().nth(1).expect("the argument is a port").parse().unwrap();
    let is_in_pool = env::args().nth(2).is_some_and(|word| word == "pool");
    let builder = if is_in_pool { Node::builder().pool(port) } else { Node::builder().port(port) };
    let (mut inbox, mut out) = builder.name(format!("hostile-{port}")).attach().unwrap();
    println!("attached");

    loop {
        let mut packets = Vec::new();
        for event in &inbox.recv().unwrap() {
            if let Event::Packet { session, peer, payload, .. } = event {
                packets.push((session, peer, payload.to_vec()));
            }
        }
        for (session, peer, payload) in packets {
            if payload == b"flee" {
                flee(session, &mut out);
            }
            let answer = obey(&String::from_utf8_lossy(&payload), peer, &mut inbox, &mut out);
            out.accept(session).unwrap();
            out.send(session, &answer.map_or(payload, String::into_bytes)).unwrap();
        }
        out.flush();
    }
}

/// Carries out an order and returns the answer, or returns `None` if the text is no order.
fn obey(text: &str, client: SocketAddr, inbox: &mut Inbox, out: &mut Outbox) -> Option<String> {
    let (order, argument) = text.split_once(' ').unwrap_or((text, ""));
    match order {
        "find" => return Some(find(&hex::decode(argument).unwrap()).to_string()),
        "peers" => return Some(out.nodes().into_iter().map(|node| node.name).collect::<Vec<_>>().join(" ")),
        "call" => return Some(call(client, argument.parse().unwrap(), inbox, out).to_string()),
        "return" => return Some(return_with(hex::decode(argument).unwrap().try_into().unwrap()).port.to_string()),
        "write" => out.send_first(argument.parse().unwrap(), b"hostile").unwrap(),
        "lock" => rustix::fs::fcntl_lock(descriptors(".nodes")[0], FlockOperation::NonBlockingLockShared).unwrap(),
        "crowd" => std::mem::forget([(); 200].map(|()| connect())),
        "ignore" => ignore_welcome(),
        "block" => block(),
        "burden" => burden(),
        "hoard" => return Some(hoard(argument)),
        "keep" => keep_mappings(),
        "ring" => ring(),
        "free" => free(argument),
        "linger" => linger(&hex::decode(argument).unwrap()),
        _ => return None,
    }
    Some("done".to_owned())
}

/// Returns this process's mappings whose file has `name` in its name.
fn mappings(name: &str) -> Vec<Range<u64>> {
    let range_of = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
        bounds.next().unwrap()..bounds.next().unwrap()
    };
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("memfd:net64") && line.contains(name)).map(range_of).collect()
}

/// Returns the SDK's descriptors whose file has `name` in its name.
fn descriptors(name: &str) -> Vec<BorrowedFd<'static>> {
    let mut found = Vec::new();
    for entry in fs::read_dir("/proc/self/fd").unwrap().flatten() {
        let number = entry.file_name().to_string_lossy().parse().unwrap();
        if number > 2 && fs::read_link(entry.path()).is_ok_and(|file| file.to_string_lossy().contains(name)) {
            // SAFETY: the SDK keeps its descriptors open for as long as the node is not read, and no order reads it
            // while it has these.
            found.push(unsafe { BorrowedFd::borrow_raw(number) });
        }
    }
    assert!(!found.is_empty(), "there is no descriptor of {name}");
    found
}

fn own_memory() -> File {
    File::options().read(true).write(true).open("/proc/self/mem").unwrap()
}

fn read(mapping: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; (mapping.end - mapping.start) as usize];
    own_memory().read_exact_at(&mut bytes, mapping.start).unwrap();
    bytes
}

fn find(wanted: &[u8]) -> bool {
    mappings("").into_iter().any(|mapping| memchr::memmem::find(&read(mapping), wanted).is_some())
}

fn call(client: SocketAddr, count: u16, inbox: &mut Inbox, out: &mut Outbox) -> usize {
    let mut sessions = 0;
    for port in 1..=count {
        out.send_first((client.ip(), port).into(), b"hello").unwrap();
        out.flush();
        sessions += inbox.recv().unwrap().iter().filter(|event| matches!(event, Event::Connected { .. })).count();
    }
    sessions
}

fn connect() -> OwnedFd {
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    rustix::net::connect(&socket, &SocketAddrUnix::new(env::var(PATH_VARIABLE).unwrap()).unwrap()).unwrap();
    socket
}

fn say_hello(ticket: [u8; 16]) -> OwnedFd {
    let socket = connect();
    let hello = Hello { claim: Hello::OWN, ticket, ..Zeroable::zeroed() };
    let message = [bytes_of(&Header::new(Header::HELLO)), bytes_of(&hello)].concat();
    rustix::net::send(&socket, &message, SendFlags::empty()).unwrap();
    socket
}

fn ignore_welcome() {
    let socket = say_hello([0; 16]);
    rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::IN)], None).unwrap();
    rustix::net::shutdown(&socket, Shutdown::Write).unwrap();
    std::mem::forget(socket);
}

fn return_with(ticket: [u8; 16]) -> Welcome {
    let socket = say_hello(ticket);
    let mut answer = [0; MAX_MESSAGE_BYTES];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty()).unwrap();
    let (header, body) = Header::split(&answer).unwrap();
    assert_eq!(header.kind, Header::WELCOME, "{}", String::from_utf8_lossy(body));
    read_prefix(body).unwrap()
}

fn flee(session: Session, out: &mut Outbox) -> ! {
    out.accept(session).unwrap();
    // Replies of different lengths cannot leave as one message.
    for (number, len) in [1, 2].into_iter().cycle().take(30_000).enumerate() {
        if number == 1000 {
            rustix::net::shutdown(descriptors("socket")[0], Shutdown::Write).unwrap();
        }
        if out.send(session, &[0; 2][..len]).is_err() {
            break;
        }
        out.flush();
    }
    std::process::exit(0)
}

fn hoard(how: &str) -> String {
    for welcomes in 0..20 {
        let socket = say_hello([0; 16]);
        let mut answer = [0; MAX_MESSAGE_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut answer)];
        let len = rustix::net::recvmsg(&socket, parts, &mut ancillary, RecvFlags::empty()).unwrap().bytes;

        let Some(RecvAncillaryMessage::ScmRights(mut files)) = ancillary.drain().next() else {
            return format!("{welcomes}: {}", String::from_utf8_lossy(Header::split(&answer[..len]).unwrap().1));
        };
        keep(&files.nth(1).unwrap(), how);
    }
    "never refused".to_owned()
}

/// Keeps a page of a send area without keeping the area open: in a `pipe`, in a pipe once it is `removed` from the area,
/// or by a `path` descriptor. With `nothing` it behaves.
fn keep(area: &OwnedFd, how: &str) {
    if let "pipe" | "removed" = how {
        // A page that was never written would be spliced as the page of zeros.
        let page = rustix::param::page_size();
        let (read, write) = (ProtFlags::READ, ProtFlags::WRITE);
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel picks the address, so the mapping replaces nothing.
        let mapping = unsafe { rustix::mm::mmap(std::ptr::null_mut(), page, read | write, flags, area, 0) }.unwrap();
        // SAFETY: nothing refers to the mapping.
        unsafe { rustix::mm::munmap(mapping, page) }.unwrap();
        let pipe = std::io::pipe().unwrap();
        assert_eq!(rustix::pipe::splice(area, Some(&mut 0), &pipe.1, None, 1, SpliceFlags::empty()), Ok(1));
        std::mem::forget(pipe);
    }
    if how == "removed" {
        rustix::fs::fallocate(area, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 1 << 16).unwrap();
    }
    if how == "path" {
        let path = format!("/proc/self/fd/{}", area.as_raw_fd());
        std::mem::forget(rustix::fs::open(path, OFlags::PATH, Mode::empty()).unwrap());
    }
}

fn keep_mappings() {
    for mapping in mappings("lanes") {
        let len = (mapping.end - mapping.start) as usize;
        // SAFETY: given an old size of zero, this maps the same pages again at a free address, and changes no mapping.
        unsafe { rustix::mm::mremap(mapping.start as *mut _, 0, len, MremapFlags::MAYMOVE) }.unwrap();
    }
}

fn block() -> ! {
    for eventfd in descriptors("eventfd") {
        _ = rustix::io::read(eventfd, &mut [0; 8]);
        rustix::io::write(eventfd, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        rustix::fs::fcntl_setfl(eventfd, OFlags::empty()).unwrap();
    }
    keep_asking_to_be_woken("blocking")
}

fn burden() {
    // The bell is the first eventfd of the welcome.
    let bell = descriptors("eventfd")[0];
    let copies = [(); 250].map(|()| bell.try_clone_to_owned().unwrap());
    let epolls = [(); 250].map(|()| epoll::create(epoll::CreateFlags::empty()).unwrap());
    for copy in &copies {
        for epoll in &epolls {
            epoll::add(epoll, copy, epoll::EventData::new_u64(0), epoll::EventFlags::IN).unwrap();
        }
    }
    std::mem::forget((copies, epolls));
    thread::spawn(|| keep_asking_to_be_woken("burdening"));
}

/// Arms both wake words over and over, and prints `progress` each time.
fn keep_asking_to_be_woken(progress: &str) -> ! {
    let (memory, lanes) = (own_memory(), mappings("lanes")[0].start);
    loop {
        for wake_word in [lane::NODE_SIGNAL, lane::NODE_BELL] {
            memory.write_all_at(&1_u32.to_ne_bytes(), lanes + wake_word as u64).unwrap();
        }
        println!("{progress}");
        thread::sleep(PAUSE);
    }
}

fn ring() {
    let eventfds = descriptors("eventfd");
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(1) {
        for eventfd in &eventfds {
            rustix::io::write(eventfd, &1_u64.to_ne_bytes()).unwrap();
        }
    }
}

fn free(name: &str) -> ! {
    // The last page is one that the router has no reason to look at.
    let page = rustix::param::page_size();
    let last_page = mappings(name)[0].end as usize - page;
    // SAFETY: the page stays mapped, and nothing in this process looks at it again.
    let outcome = unsafe { rustix::mm::madvise(last_page as *mut _, page, rustix::mm::Advice::LinuxRemove) };
    println!("freed: {}", outcome.is_ok());
    loop {
        thread::park();
    }
}

fn linger(wanted: &[u8]) -> ! {
    rustix::net::shutdown(descriptors("socket")[0], Shutdown::Both).unwrap();
    println!("hung up");

    let send_area = mappings("send").remove(0);
    let garbage = vec![0xff; (send_area.end - send_area.start) as usize];
    loop {
        println!("found: {}", find(wanted));
        own_memory().write_all_at(&garbage, send_area.start).unwrap();
        thread::sleep(PAUSE);
    }
}
