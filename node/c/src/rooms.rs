//! Rooms, whose game is a set of C functions.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use net64_node::{NodeId, Room, Rooms, Session};

use crate::boundary::{Failure, bytes, free, non_null, utf8, value_or_code, value_or_errno, zero_or_code};
use crate::inbox::net64_inbox;
use crate::outbox::{net64_outbox, on_outbox};

/// The rooms of one node. Each room of a pool is on one node at a time, and its players are brought there. When the node is
/// drained, its rooms move to another with their players. Messages and states that start with the byte 255 and "N64room"
/// belong to the rooms.
pub struct net64_rooms(Rooms<Game>);

/// The game's side of its rooms. Only `can_move` may be null. None of these may throw, or use the rooms or the outbox.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct net64_room_calls {
    /// What `open` is given.
    pub context: *mut c_void,
    /// Makes a room, or returns null to refuse. `state` is null for a new room, and otherwise what `save` gave on another node.
    pub open: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            name: *const c_char,
            state: *const c_void,
            len: usize,
        ) -> *mut c_void,
    >,
    /// A player has come in, with the greeting that was given to net64_rooms_join().
    pub enter: Option<unsafe extern "C" fn(room: *mut c_void, session: u64, greeting: *const c_void, len: usize)>,
    /// A player has sent a packet, which was given to net64_rooms_deliver() on whichever node.
    pub receive: Option<unsafe extern "C" fn(room: *mut c_void, session: u64, payload: *const c_void, len: usize)>,
    /// A player has gone.
    pub leave: Option<unsafe extern "C" fn(room: *mut c_void, session: u64)>,
    /// Returns all that another node needs to go on with the room, and writes its length to `len`. It is copied at once.
    pub save: Option<unsafe extern "C" fn(room: *mut c_void, len: *mut usize) -> *const c_void>,
    /// Says whether the room may move now.
    pub can_move: Option<unsafe extern "C" fn(room: *mut c_void) -> bool>,
    /// Frees a room, which has lost its last player or has moved.
    pub close: Option<unsafe extern "C" fn(room: *mut c_void)>,
    /// Reserved for later releases. It must be zeros.
    pub reserved: [u64; 4],
}

/// The game's functions, for a closure that must be `Send` and `Sync`.
struct Calls(net64_room_calls);

// SAFETY: the header lets one thread at a time use the rooms, and only they make these calls.
unsafe impl Send for Calls {}
// SAFETY: as for `Send`.
unsafe impl Sync for Calls {}

impl Calls {
    fn open(&self, name: &str, state: Option<&[u8]>) -> Option<Game> {
        let (name, open) = (CString::new(name).ok()?, self.0.open?);
        let (state, len) = state.map_or((ptr::null(), 0), |state| (state.as_ptr().cast(), state.len()));
        // SAFETY: the caller's function takes its own context, a C string, and null or `len` bytes.
        let room = unsafe { open(self.0.context, name.as_ptr(), state, len) };
        (!room.is_null()).then(|| Game { room, calls: self.0 })
    }
}

/// A room that `calls.open` has made, and that has not been closed.
struct Game {
    room: *mut c_void,
    calls: net64_room_calls,
}

impl Room for Game {
    fn enter(&mut self, session: Session, greeting: &[u8]) {
        if let Some(enter) = self.calls.enter {
            // SAFETY: the caller's function takes its own room, and bytes of the length that it is given.
            unsafe { enter(self.room, session.to_bits(), greeting.as_ptr().cast(), greeting.len()) };
        }
    }

    fn receive(&mut self, session: Session, payload: &[u8]) {
        if let Some(receive) = self.calls.receive {
            // SAFETY: the caller's function takes its own room, and bytes of the length that it is given.
            unsafe { receive(self.room, session.to_bits(), payload.as_ptr().cast(), payload.len()) };
        }
    }

    fn leave(&mut self, session: Session) {
        if let Some(leave) = self.calls.leave {
            // SAFETY: the caller's function takes its own room.
            unsafe { leave(self.room, session.to_bits()) };
        }
    }

    fn save(&self) -> Vec<u8> {
        let mut len = 0;
        // SAFETY: the caller's function takes its own room, and a place for a length.
        let state = self.calls.save.map_or(ptr::null(), |save| unsafe { save(self.room, &raw mut len) });
        // SAFETY: it returns null, or `len` bytes.
        unsafe { bytes(state, len) }.unwrap_or_default().to_vec()
    }

    fn can_move(&self) -> bool {
        // SAFETY: the caller's function takes its own room.
        self.calls.can_move.is_none_or(|can_move| unsafe { can_move(self.room) })
    }
}

impl Drop for Game {
    fn drop(&mut self) {
        if let Some(close) = self.calls.close {
            // SAFETY: the caller's function takes its own room, which is not used again.
            unsafe { close(self.room) };
        }
    }
}

/// Starts with no room, and writes the handle to `rooms`. It keeps a copy of `calls`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_rooms_new(
    outbox: Option<&mut net64_outbox>,
    calls: Option<&net64_room_calls>,
    rooms: Option<&mut MaybeUninit<*mut net64_rooms>>,
) -> c_int {
    on_outbox(outbox, |out| {
        let handle = non_null(rooms)?.write(ptr::null_mut());
        let calls = *non_null(calls)?;
        non_null(calls.open.and(calls.enter).and(calls.receive).and(calls.leave).and(calls.save).and(calls.close))?;
        if calls.reserved != [0; _] {
            return Err(Failure::Invalid("the calls must start from zeros, or are for a newer libnet64"));
        }
        let calls = Calls(calls);
        *handle = Box::into_raw(Box::new(net64_rooms(Rooms::new(out, move |name, state| calls.open(name, state))?)));
        Ok(())
    })
}

/// Closes every room, and frees the handle. A null pointer does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn net64_rooms_free(rooms: Option<Box<net64_rooms>>) {
    free(rooms);
}

/// Takes in the event that net64_next() has just given. Call it for every one. It returns 1 if the event was only the rooms'
/// own business, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn net64_rooms_handle(
    rooms: Option<&mut net64_rooms>,
    inbox: Option<&net64_inbox>,
    outbox: Option<&mut net64_outbox>,
) -> c_int {
    value_or_code(|| Ok(non_null(rooms)?.0.handle(&mut non_null(outbox)?.0, non_null(inbox)?.last_event()?).into()))
}

/// Goes on with the moves and the joins that have had to wait. Call it on every tick.
#[unsafe(no_mangle)]
pub extern "C" fn net64_rooms_tick(rooms: Option<&mut net64_rooms>, outbox: Option<&mut net64_outbox>) -> c_int {
    on_outbox(outbox, |out| {
        non_null(rooms)?.0.tick(out);
        Ok(())
    })
}

/// Accepts a session, and brings it into the room of this name: here if no node has that, and else on the node that has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_rooms_join(
    rooms: Option<&mut net64_rooms>,
    outbox: Option<&mut net64_outbox>,
    session: u64,
    name: *const c_char,
    greeting: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or a C string.
        let name = unsafe { utf8(name) }?;
        // SAFETY: the caller passes null, or `len` bytes at `greeting`.
        let greeting = unsafe { bytes(greeting, len) }?;
        Ok(non_null(rooms)?.0.join(out, Session::from_bits(session), name, greeting)?)
    })
}

/// Takes a session out of its room. Call it before you close one, or let it join another.
#[unsafe(no_mangle)]
pub extern "C" fn net64_rooms_leave(
    rooms: Option<&mut net64_rooms>,
    outbox: Option<&mut net64_outbox>,
    session: u64,
) -> c_int {
    on_outbox(outbox, |out| {
        non_null(rooms)?.0.leave(out, Session::from_bits(session));
        Ok(())
    })
}

/// Gives a packet to its session's room, even if that is moving. It does nothing for a session that is in no room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_rooms_deliver(
    rooms: Option<&mut net64_rooms>,
    outbox: Option<&mut net64_outbox>,
    session: u64,
    payload: *const c_void,
    len: usize,
) -> c_int {
    on_outbox(outbox, |out| {
        // SAFETY: the caller passes null, or `len` bytes at `payload`.
        non_null(rooms)?.0.deliver(out, Session::from_bits(session), unsafe { bytes(payload, len) }?);
        Ok(())
    })
}

/// Returns the room that a session is in, or null if it is in none or that is moving.
#[unsafe(no_mangle)]
pub extern "C" fn net64_room_of(rooms: Option<&mut net64_rooms>, session: u64) -> *mut c_void {
    value_or_errno(ptr::null_mut(), || {
        Ok(non_null(rooms)?.0.of(Session::from_bits(session)).map_or(ptr::null_mut(), |game| game.room))
    })
}

/// Has a room of this node's move to another node of the pool. If that node refuses it or has left, the room stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_rooms_hand_off(
    rooms: Option<&mut net64_rooms>,
    name: *const c_char,
    node: u64,
) -> c_int {
    zero_or_code(|| {
        // SAFETY: the caller passes null, or a C string.
        non_null(rooms)?.0.hand_off(unsafe { utf8(name) }?, NodeId::from_bits(node));
        Ok(())
    })
}

/// Returns 1 if no room is here and no player is on the way in or out, so that a draining node may end. Otherwise it returns 0.
#[unsafe(no_mangle)]
pub extern "C" fn net64_rooms_is_empty(rooms: Option<&net64_rooms>) -> c_int {
    value_or_code(|| Ok(non_null(rooms)?.0.is_empty().into()))
}

/// Calls `visit` for each room that runs here, with its members. That may use the outbox, but not `rooms`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_rooms_each(
    rooms: Option<&mut net64_rooms>,
    visit: Option<unsafe extern "C" fn(context: *mut c_void, room: *mut c_void, members: *const u64, count: usize)>,
    context: *mut c_void,
) -> c_int {
    zero_or_code(|| {
        let visit = non_null(visit)?;
        for (game, members) in non_null(rooms)?.0.iter_mut() {
            // SAFETY: the caller's function takes its own context and room. A `Session` has the layout of a `u64`.
            unsafe { visit(context, game.room, members.as_ptr().cast(), members.len()) };
        }
        Ok(())
    })
}

/// Calls `visit` for each room of the pool, with the node that has it. That may not use `rooms`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn net64_rooms_directory(
    rooms: Option<&net64_rooms>,
    visit: Option<unsafe extern "C" fn(context: *mut c_void, name: *const c_char, node: u64)>,
    context: *mut c_void,
) -> c_int {
    zero_or_code(|| {
        let visit = non_null(visit)?;
        for (name, node) in non_null(rooms)?.0.directory() {
            let name = CString::new(name).unwrap_or_default();
            // SAFETY: the caller's function takes its own context, and a C string.
            unsafe { visit(context, name.as_ptr(), node.to_bits()) };
        }
        Ok(())
    })
}
