//! What the program's epoll sets want of its UDP sockets.
//!
//! The kernel's sets stay as the program made them, and report all that the kernel knows. This module adds the events for
//! datagrams that only the library has. A set that is nested in another, or polled, is readable if it has such an event.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use foldhash::HashMap;
use libc::epoll_event;

use crate::ffi::sys;
use crate::socket::{FileId, Socket};

/// The data of the event by which the library wakes threads that wait in the kernel. It is no address in user space.
pub(crate) const KICK: u64 = u64::from_be_bytes(*b"\xffNet64\xff\xff");

const READABLE: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
const WRITABLE: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM | libc::EPOLLWRBAND) as u32;

pub(crate) type Sockets = HashMap<FileId, Socket>;

/// The kernel tells a set's entries apart by the file and the descriptor together.
type Key = (FileId, RawFd);

#[derive(Default)]
pub(crate) struct Epolls {
    sets: HashMap<FileId, Epoll>,
    /// An eventfd that is always readable, once one has been needed.
    kicker: Option<OwnedFd>,
}

#[derive(Default)]
struct Epoll {
    /// The entries for UDP sockets and for other sets.
    interests: BTreeMap<Key, Interest>,
    /// Those for which the library may have datagrams. The first has its turn first.
    watched: Vec<Key>,
    /// One of the set's descriptors, while the kicker is in the set.
    kicked_at: Option<RawFd>,
    /// Whether the kernel's events come first, if the program next takes a single one.
    is_kernels_turn: bool,
}

#[derive(Clone, Copy)]
struct Interest {
    events: u32,
    data: u64,
    /// How many datagrams the file had had when this entry was last reported.
    reported_at: Option<u64>,
    /// False once an entry with `EPOLLONESHOT` has been reported.
    is_armed: bool,
}

impl Interest {
    fn has(&self, flag: libc::c_int) -> bool {
        self.events & flag.cast_unsigned() != 0
    }

    /// Whether the kernel may have made an event for this entry. Only the program's data tell them apart.
    fn could_give(&self, epoll_event { events, u64: data }: epoll_event) -> bool {
        let unasked = (libc::EPOLLERR | libc::EPOLLHUP).cast_unsigned();
        self.is_armed && data == self.data && events & !(self.events | unasked) == 0
    }
}

/// Following the program's changes.
impl Epolls {
    pub(crate) fn create(&mut self, id: FileId) {
        self.sets.insert(id, Epoll::default());
    }

    /// Adds or changes an entry, or with `None` removes it.
    pub(crate) fn set_interest(&mut self, id: FileId, key: Key, event: Option<epoll_event>) {
        let Some(set) = self.sets.get_mut(&id) else { return };
        match event {
            Some(epoll_event { events, u64: data }) => {
                set.interests.insert(key, Interest { events, data, reported_at: None, is_armed: true })
            }
            None => set.interests.remove(&key),
        };
    }

    /// Forgets a socket or a set that has been closed.
    pub(crate) fn remove_file(&mut self, id: FileId) {
        self.sets.remove(&id);
        for set in self.sets.values_mut() {
            set.interests.extract_if((id, RawFd::MIN)..=(id, RawFd::MAX), |_, _| true).for_each(drop);
        }
    }

    /// Works out again which entries the library may have datagrams for. `descriptor_of` gives a set's descriptor.
    pub(crate) fn review(&mut self, sockets: &Sockets, descriptor_of: impl Fn(FileId) -> Option<RawFd>) {
        let before: HashMap<_, _> =
            self.sets.iter_mut().map(|(&id, set)| (id, std::mem::take(&mut set.watched))).collect();
        let mut files: Vec<_> = sockets.iter().filter(|(_, socket)| socket.is_watched()).map(|(&id, _)| id).collect();
        while let Some(file) = files.pop() {
            for (&id, set) in &mut self.sets {
                let was_watched = !set.watched.is_empty();
                set.watched.extend(set.interests.range((file, RawFd::MIN)..=(file, RawFd::MAX)).map(|(&key, _)| key));
                if !was_watched && !set.watched.is_empty() {
                    files.push(id);
                }
            }
        }

        for (id, set) in &mut self.sets {
            for key in set.watched.iter().filter(|key| before.get(id).is_none_or(|before| !before.contains(key))) {
                if let Some(interest) = set.interests.get_mut(key).filter(|interest| interest.has(libc::EPOLLONESHOT)) {
                    // The kernel may have reported it while the library was not looking.
                    interest.is_armed = !descriptor_of(*id).is_some_and(|fd| is_spent(fd, key.1));
                }
            }
        }
    }

    pub(crate) fn contains(&self, id: FileId) -> bool {
        self.sets.contains_key(&id)
    }

    pub(crate) fn is_watched(&self, id: FileId) -> bool {
        self.sets.get(&id).is_some_and(|set| !set.watched.is_empty())
    }

    pub(crate) fn watches(&self, id: FileId, key: Key) -> bool {
        self.sets.get(&id).is_some_and(|set| set.watched.contains(&key))
    }

    /// Whether the library has seen this file being added to this set.
    pub(crate) fn has_interest(&self, id: FileId, file: FileId) -> bool {
        let entries_of = |set: &Epoll| set.interests.range((file, RawFd::MIN)..=(file, RawFd::MAX)).count();
        self.sets.get(&id).is_some_and(|set| entries_of(set) > 0)
    }

    /// Wakes every thread that waits on a set in the kernel, until [`stop_kicking`](Self::stop_kicking).
    pub(crate) fn kick(&mut self, id: FileId, fd: RawFd) {
        if self.kicker.is_none() {
            self.kicker = sys::eventfd(1).ok();
        }
        if let (Some(set), Some(kicker)) = (self.sets.get_mut(&id), &self.kicker) {
            set.kicked_at = Some(fd);
            sys::epoll_control(fd, libc::EPOLL_CTL_ADD, kicker.as_raw_fd(), libc::EPOLLIN, KICK);
        }
    }

    /// Takes the kicker out of the sets at whose descriptor `is_done` holds.
    pub(crate) fn stop_kicking(&mut self, is_done: impl Fn(RawFd) -> bool) {
        let Some(kicker) = &self.kicker else { return };
        for fd in self.sets.values_mut().filter_map(|set| set.kicked_at.take_if(|&mut fd| is_done(fd))) {
            sys::epoll_control(fd, libc::EPOLL_CTL_DEL, kicker.as_raw_fd(), 0, 0);
        }
    }

    /// Forgets the parent's kicker. It is for a child of `fork`.
    pub(crate) fn start_in_child(&mut self) {
        std::mem::forget(self.kicker.take());
    }
}

/// Readiness.
impl Epolls {
    /// Whether a socket or a set is readable for a reason that the kernel does not know.
    #[inline]
    pub(crate) fn is_readable(&self, id: FileId, sockets: &Sockets) -> bool {
        match sockets.get(&id) {
            Some(socket) => !socket.queue.is_empty(),
            None => self.entries(id).any(|(key, interest)| self.is_due(key, interest, sockets)),
        }
    }

    /// Calls `visit` with each socket whose datagrams would end a wait for this socket or set.
    pub(crate) fn visit_sockets(&self, id: FileId, sockets: &mut Sockets, visit: &mut impl FnMut(&mut Socket)) {
        if let Some(socket) = sockets.get_mut(&id) {
            return visit(socket);
        }
        for ((file, _), _) in self.entries(id).filter(|(_, interest)| interest.events & READABLE != 0) {
            self.visit_sockets(file, sockets, visit);
        }
    }

    fn entries(&self, id: FileId) -> impl Iterator<Item = (Key, Interest)> {
        let set = self.sets.get(&id).into_iter();
        set.flat_map(|set| set.watched.iter().filter_map(|key| Some((*key, *set.interests.get(key)?))))
    }

    /// How many datagrams a socket, or the sockets in a set, have ever been given.
    fn datagrams_of(&self, id: FileId, sockets: &Sockets) -> u64 {
        match sockets.get(&id) {
            Some(socket) => socket.queue.added(),
            None => self.entries(id).map(|((file, _), _)| self.datagrams_of(file, sockets)).sum(),
        }
    }

    fn is_due(&self, (file, _): Key, interest: Interest, sockets: &Sockets) -> bool {
        interest.is_armed
            && interest.events & READABLE != 0
            && self.is_readable(file, sockets)
            && !(interest.has(libc::EPOLLET) && interest.reported_at == Some(self.datagrams_of(file, sockets)))
    }

    /// Returns how many of `room` events the kernel may fill. The rest are kept for the library's, so that neither starves.
    pub(crate) fn room_for_kernel(&mut self, id: FileId, room: usize, sockets: &Sockets) -> usize {
        let due = self.entries(id).filter(|&(key, interest)| self.is_due(key, interest, sockets)).count();
        match self.sets.get_mut(&id) {
            Some(set) if room == 1 && due > 0 => {
                set.is_kernels_turn = !set.is_kernels_turn;
                set.is_kernels_turn.into()
            }
            _ => room - due.min(room / 2),
        }
    }

    /// Adds the library's events to the first `count` of `events`, which are the kernel's for the set at `fd`. Returns how
    /// many there are then. A socket that the kernel has reported as readable is given to `on_kernel_input`.
    pub(crate) fn add_events(
        &mut self,
        (id, fd): Key,
        events: &mut [epoll_event],
        mut count: usize,
        sockets: &Sockets,
        mut on_kernel_input: impl FnMut(FileId),
    ) -> usize {
        // The kernel's events that have yet to be matched with an entry.
        let mut unmatched = 0..count;
        let mut served = 0;
        for position in 0..self.sets.get(&id).map_or(0, |set| set.watched.len()) {
            let Some(set) = self.sets.get(&id) else { break };
            let key @ (file, target) = set.watched[position];
            let Some(&interest) = set.interests.get(&key) else { continue };

            if let Some(found) = unmatched.clone().find(|&index| interest.could_give(events[index])) {
                events.swap(found, unmatched.start);
                let event = &mut events[unmatched.start];
                unmatched.start += 1;
                if event.events & !WRITABLE != 0 {
                    on_kernel_input(file);
                }
                if self.is_readable(file, sockets) {
                    event.events |= interest.events & READABLE;
                }
            } else if count < events.len() && self.is_due(key, interest, sockets) {
                // A UDP socket nearly always has room to send.
                let state = if sockets.contains_key(&file) { READABLE | WRITABLE } else { READABLE };
                events[count] = epoll_event { events: interest.events & state, u64: interest.data };
                count += 1;
                served = position + 1;
                if interest.has(libc::EPOLLONESHOT) {
                    sys::epoll_control(fd, libc::EPOLL_CTL_MOD, target, libc::EPOLLONESHOT, interest.data);
                }
            } else {
                continue;
            }

            let reported_at = Some(self.datagrams_of(file, sockets));
            let reported = Interest { reported_at, is_armed: !interest.has(libc::EPOLLONESHOT), ..interest };
            self.sets.entry(id).and_modify(|set| _ = set.interests.insert(key, reported));
        }
        self.sets.entry(id).and_modify(|set| set.watched.rotate_left(served));
        count
    }
}

/// Returns the kernel's description of an epoll set, which has a line for each entry.
pub(crate) fn describe_set(fd: RawFd) -> String {
    std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap_or_default()
}

/// Whether the kernel has reported a set's entry for `target` that has `EPOLLONESHOT`. It then asks for no event.
fn is_spent(set: RawFd, target: RawFd) -> bool {
    describe_set(set).lines().any(|line| match Vec::from_iter(line.split_whitespace())[..] {
        ["tfd:", fd, "events:", events, ..] => {
            fd.parse() == Ok(target) && u32::from_str_radix(events, 16).is_ok_and(|events| events & READABLE == 0)
        }
        _ => false,
    })
}

/// Takes the library's own event out of those that the kernel has given, and returns how many are left.
pub(crate) fn remove_kick(events: &mut [epoll_event]) -> usize {
    let mut count = 0;
    for position in 0..events.len() {
        if { events[position].u64 } != KICK {
            events[count] = events[position];
            count += 1;
        }
    }
    count
}
