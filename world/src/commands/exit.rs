//! How the world's processes end.

use std::fmt;
use std::time::Duration;

/// How long a clean exit waits for the last saves. After that, it is an exit with an error.
pub const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(10);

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

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Superseded => "the store has been replaced",
            Self::Hopeless => "the store has given up, because trying again cannot help",
        })
    }
}
