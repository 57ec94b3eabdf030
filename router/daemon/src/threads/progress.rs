//! What a packet thread and its parts tell each other between two turns.

/// How far a turn has got, which decides whether its thread may sleep.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    /// There was nothing to do.
    Idle,
    /// All work is done, but for any that shows in a ring.
    Finished,
    Unfinished,
}

impl Progress {
    #[inline]
    pub(super) fn of(was_busy: bool, is_finished: impl FnOnce() -> bool) -> Self {
        match was_busy {
            false => Self::Idle,
            true if is_finished() => Self::Finished,
            true => Self::Unfinished,
        }
    }
}

/// How a packet thread's sleep will end.
#[derive(Clone, Copy)]
pub(super) enum Sleep {
    /// By a timer, in a moment.
    Nap,
    UntilWoken,
}
