//! What can go wrong while setting up, and afterwards.

use std::io;

/// A failure to set up a segment, a ring or a handle.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    /// The name cannot be that of a POSIX shared-memory object.
    #[error("{name:?} cannot name a segment: use 1 to 255 bytes, with no slash but an optional leading one")]
    #[non_exhaustive]
    InvalidName { name: String },

    /// A segment of this name exists.
    #[error(
        "segment {name:?} already exists: it is in use, or an earlier run left it behind; \
         open it, or remove it with `rm /dev/shm/{name}`"
    )]
    #[non_exhaustive]
    AlreadyExists { name: String },

    /// No segment has this name.
    #[error("segment {name:?} does not exist: start its creator first, and check that both see the same /dev/shm")]
    #[non_exhaustive]
    NotFound { name: String },

    /// The segment belongs to another user.
    #[error("no permission to use segment {name:?}: run as its creator's user, whom `ls -l /dev/shm/{name}` shows")]
    #[non_exhaustive]
    PermissionDenied { name: String },

    /// `/dev/shm` cannot hold the segment.
    #[error(
        "/dev/shm has no room for {len} bytes: remove unused segments, or enlarge it with \
         `mount -o remount,size=SIZE /dev/shm` (in a container, `--shm-size`)"
    )]
    #[non_exhaustive]
    NoSpace { len: usize },

    /// A segment was asked for with no bytes in it.
    #[error("a segment cannot be empty: ask for at least one byte")]
    ZeroLength,

    /// The creator has not finished. Trying again is safe.
    #[error(
        "the shared memory is not set up: its creator is still at work, or died half-way; \
         try again, and if this lasts, create it afresh"
    )]
    NotReady,

    /// The memory holds something else.
    #[error("there is no ring at offset {offset}: check the segment's name and the offset against its creator's")]
    #[non_exhaustive]
    NotARing { offset: usize },

    /// The ring was made by a release of this crate with another memory layout.
    #[error(
        "the ring has layout version {found}, but this program uses version {expected}: \
         build both programs with the same release of shm-ring, and create the ring afresh"
    )]
    #[non_exhaustive]
    Version { found: u32, expected: u32 },

    /// The segment is smaller than what it should hold.
    #[error(
        "{len} bytes are needed at offset {offset}, but the segment has {segment_len} bytes: \
         create a larger one, and check that both sides agree on its layout"
    )]
    #[non_exhaustive]
    OutOfBounds { offset: usize, len: usize, segment_len: usize },

    /// An offset is not aligned for what is placed there.
    #[error("offset {offset} is misaligned: use a multiple of {align}")]
    #[non_exhaustive]
    Misaligned { offset: usize, align: usize },

    /// The capacity in the [`Options`](crate::Options) is not allowed.
    #[error("a ring cannot have capacity {capacity}: use a power of two from 1 to 2^28")]
    #[non_exhaustive]
    Capacity { capacity: usize },

    /// An exclusive side already has its handle.
    #[error(
        "the ring's exclusive {side} is taken: drop the other handle or, \
         if its process is dead, call `Ring::take_over_{side}`"
    )]
    #[non_exhaustive]
    Taken { side: &'static str },

    /// The text names no [`WaitStrategy`](crate::WaitStrategy).
    #[error("{text:?} is not a wait strategy: use spin, sleep or adaptive")]
    #[non_exhaustive]
    UnknownWaitStrategy { text: String },

    /// The ring's header makes no sense.
    #[error(transparent)]
    Corrupt(#[from] Corrupt),

    /// A system call failed for another reason.
    #[error("{call} failed on a shared-memory segment: {cause}; {advice}")]
    #[non_exhaustive]
    System { call: &'static str, cause: io::Error, advice: &'static str },
}

/// The ring's memory is in a state that no correct participant leaves, even by dying. Stop using the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the ring is corrupt: a process has overwritten its memory; create it afresh")]
pub struct Corrupt;

/// Why a value was not pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PushError {
    /// Every slot holds a value.
    #[error("the ring is full: try again once a consumer has popped")]
    Full,
    /// Other producers won every race that this call entered. An exclusive producer is never busy.
    #[error("the ring is busy with other producers: try again")]
    Busy,
    /// See [`Corrupt`].
    #[error("{}", Corrupt)]
    Corrupt,
}

impl From<Corrupt> for PushError {
    fn from(_: Corrupt) -> Self {
        Self::Corrupt
    }
}
