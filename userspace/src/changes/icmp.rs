//! The ICMP messages from which the kernel learns a path's MTU or a better gateway. It announces neither.
//!
//! Anybody can forge these messages. They are not believed: one only makes the flows of the destination that it quotes
//! ask the kernel again. To keep a flood cheap, the socket is left alone for a moment after each read, and the kernel
//! drops what does not fit its buffer. If a real message is lost, the flow's next packet draws another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use libc::{BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET, sock_filter};
use rustix::event::epoll;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType, ipproto};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::{Changes, Source, ranges, wake_on};
use crate::sys;

/// How many messages are read before a pause. With [`PAUSE`], this allows 16,000 a second.
const MESSAGES_PER_READ: usize = 64;

/// How long the socket is left alone after a read. This is well under a tick at 60 Hz, so a message that has to wait
/// still takes effect before the player's next packet.
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 4_000_000 };

/// How much of a message is read: enough for the longest IPv4 header, the ICMP header, and the quoted IP header.
const MESSAGE_BYTES: usize = 96;

const V4_UNREACHABLE: u8 = 3;
const V4_FRAGMENTATION_NEEDED: u8 = 4;
const V4_REDIRECT: u8 = 5;
const V6_PACKET_TOO_BIG: u8 = 2;
const V6_REDIRECT: u8 = 137;

/// What differs between ICMP and ICMPv6.
pub struct Version {
    family: AddressFamily,
    protocol: Protocol,
    /// A socket filter that passes only the messages of interest.
    filter: &'static [sock_filter],
    /// Finds the destination that a message is about.
    destination: fn(&[u8]) -> Option<&[u8]>,
}

/// ICMP, whose raw sockets receive the IP header too.
pub const V4: Version = Version {
    family: AddressFamily::INET,
    protocol: ipproto::ICMP,
    filter: &[
        // Load the IP header's length, and then the type and code that follow the header.
        instruction(BPF_LDX | BPF_B | BPF_MSH, 0),
        instruction(BPF_LD | BPF_H | BPF_IND, 0),
        skip_if_equal(u32::from_be_bytes([0, 0, V4_UNREACHABLE, V4_FRAGMENTATION_NEEDED]), 3),
        instruction(BPF_LD | BPF_B | BPF_IND, 0),
        skip_if_equal(V4_REDIRECT as u32, 1),
        DROP,
        KEEP,
    ],
    destination: |packet| {
        let header_bytes = 4 * usize::from(packet.first()? & 0xf);
        match packet.get(header_bytes..)? {
            message @ ([V4_UNREACHABLE, V4_FRAGMENTATION_NEEDED, ..] | [V4_REDIRECT, ..]) => message.get(24..28),
            _ => None,
        }
    },
};

/// ICMPv6, whose raw sockets receive only the message.
pub const V6: Version = Version {
    family: AddressFamily::INET6,
    protocol: ipproto::ICMPV6,
    filter: &[
        instruction(BPF_LD | BPF_B | BPF_ABS, 0),
        skip_if_equal(V6_PACKET_TOO_BIG as u32, 2),
        skip_if_equal(V6_REDIRECT as u32, 1),
        DROP,
        KEEP,
    ],
    destination: |message| match *message.first()? {
        V6_PACKET_TOO_BIG => message.get(32..48),
        V6_REDIRECT => message.get(24..40),
        _ => None,
    },
};

const DROP: sock_filter = instruction(BPF_RET, 0);
const KEEP: sock_filter = instruction(BPF_RET, MESSAGE_BYTES as u32);

const fn instruction(code: u32, operand: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: operand }
}

const fn skip_if_equal(value: u32, instructions: u8) -> sock_filter {
    sock_filter { jt: instructions, ..instruction(BPF_JMP | BPF_JEQ, value) }
}

pub struct Icmp {
    version: &'static Version,
    socket: OwnedFd,
    /// Expires at the end of a pause.
    timer: OwnedFd,
    /// Watches the timer, and the socket except during a pause.
    epoll: OwnedFd,
    paused: bool,
}

impl Icmp {
    pub fn open(version: &'static Version) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(version.family, SocketType::RAW, flags, Some(version.protocol))?;
        sys::attach_filter(&socket, version.filter)?;

        let timer =
            rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        wake_on(&epoll, &socket)?;
        wake_on(&epoll, &timer)?;
        Ok(Self { version, socket, timer, epoll, paused: false })
    }

    /// Reads some of the waiting messages, and returns whether there were any.
    fn read(&self, changes: &mut Changes) -> bool {
        let mut message = [0; MESSAGE_BYTES];
        for count in 0..MESSAGES_PER_READ {
            let Ok((length, _)) = rustix::net::recv(&self.socket, &mut message, RecvFlags::empty()) else {
                return count > 0;
            };
            if let Some(address) = (self.version.destination)(&message[..length]).and_then(ranges::number) {
                changes.clients.push(address);
            }
        }
        true
    }

    fn start_timer(&self) -> io::Result<()> {
        let once = Itimerspec { it_interval: Timespec::default(), it_value: PAUSE };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }

    fn has_timer_expired(&self) -> bool {
        rustix::io::read(&self.timer, &mut [0; size_of::<u64>()]).is_ok()
    }

    fn set_paused(&mut self, paused: bool) {
        let events = if paused { epoll::EventFlags::empty() } else { epoll::EventFlags::IN };
        // This allocates nothing, and fails only for a descriptor that is not in the set.
        _ = epoll::modify(&self.epoll, &self.socket, epoll::EventData::new_u64(0), events);
        self.paused = paused;
    }
}

impl Source for Icmp {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn drain(&mut self, changes: &mut Changes) {
        if self.paused && !self.has_timer_expired() {
            return;
        }
        let pause = self.read(changes) && self.start_timer().is_ok();
        if pause != self.paused {
            self.set_paused(pause);
        }
    }
}
