//! How the world's processes end.

use std::fmt;
use std::time::Duration;

use net64_world::store::Fault;

/// How long a clean exit waits for the last saves. After that, it is an exit with an error.
pub const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long the store goes on for the host's shards when they have been asked to end. They give up a little sooner.
pub const LINGER_TIMEOUT: Duration = LAST_SAVE_TIMEOUT.saturating_add(Duration::from_secs(1));

/// The context of an error that has an exit status of its own. Any other error gives 1.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum ExitStatus {
    /// Another host runs the store now.
    Superseded = 75,
    /// The database has a fault that no restart can mend, so the whole world on this host stops.
    Hopeless = 78,
}

impl ExitStatus {
    pub fn from_code(code: i32) -> Option<Self> {
        [Self::Superseded, Self::Hopeless].into_iter().find(|&status| status as i32 == code)
    }

    /// Returns the status with which to exit after an error.
    pub fn code_for(error: &anyhow::Error) -> u8 {
        error.downcast_ref::<Self>().map_or(1, |&status| status as u8)
    }
}

/// Gives an error from the database the exit status that says not to try again, if that cannot help.
pub fn with_exit_status(error: anyhow::Error) -> anyhow::Error {
    match Fault::of(&error) {
        Fault::Temporary => error,
        Fault::Permanent => error.context(ExitStatus::Hopeless),
        Fault::Superseded => error.context(ExitStatus::Superseded),
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Superseded => "the store has been replaced",
            Self::Hopeless => "the store has given up, because trying again cannot help",
        })
    }
}
