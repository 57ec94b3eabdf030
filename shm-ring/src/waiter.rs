//! Waiting for work by spinning, sleeping or both.

use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fmt, hint, io};

use crate::adaptive::AdaptiveSpin;
use crate::{Error, Signal};

/// A sleeper looks for work at least this often, in case a notifier died before its wake-up. Shorter costs idle CPU
/// time; longer delays the dead notifier's last values.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// How often a pure spin looks for work between clock readings. Fewer adds latency; more overshoots the deadline.
const LOOKS_PER_CLOCK_READING: u32 = 16;

/// How to pass the time until there is work.
///
/// ```
/// use shm_ring::WaitStrategy;
///
/// assert_eq!("sleep".parse::<WaitStrategy>()?, WaitStrategy::Sleep);
/// assert_eq!(WaitStrategy::default().to_string(), "adaptive");
/// # Ok::<(), shm_ring::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitStrategy {
    /// Never sleep. This has the lowest latency, and needs a core of its own.
    Spin,
    /// Sleep at once. This uses the least CPU time, and each wake-up costs both sides a system call.
    Sleep,
    /// Spin briefly for as long as that keeps finding work, and otherwise sleep at once.
    #[default]
    Adaptive,
}

impl fmt::Display for WaitStrategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Spin => "spin",
            Self::Sleep => "sleep",
            Self::Adaptive => "adaptive",
        })
    }
}

impl FromStr for WaitStrategy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "spin" => Ok(Self::Spin),
            "sleep" => Ok(Self::Sleep),
            "adaptive" => Ok(Self::Adaptive),
            _ => Err(Error::UnknownWaitStrategy { text: text.to_owned() }),
        }
    }
}

/// Which handlers of Unix signals end a [wait](Waiter::wait_interruptibly).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interruption {
    /// Any handler does, as it ends a `poll`.
    Always,
    /// A handler that was installed without `SA_RESTART` does, as it ends a `read`. Before Linux 5.16, any handler does.
    UnlessRestarted,
}

/// Waits by a [`WaitStrategy`], and remembers whether recent spins have found work. Keep one for each loop that waits.
///
/// [`Signal`] has an example.
#[derive(Clone, Debug, Default)]
pub struct Waiter {
    strategy: WaitStrategy,
    adaptive: AdaptiveSpin,
}

impl Waiter {
    /// A waiter with no history.
    pub fn new(strategy: WaitStrategy) -> Self {
        Self { strategy, adaptive: AdaptiveSpin::default() }
    }

    /// Waits until `ready` returns `true`, or returns `false` at the deadline.
    ///
    /// Whoever makes `ready` true must then call [`Signal::notify`]. If it dies first, a sleeper finds the work within
    /// a second. `ready` is called at least once, and never again after it has returned `true`.
    pub fn wait(&mut self, signal: &Signal, deadline: Instant, mut ready: impl FnMut() -> bool) -> bool {
        loop {
            if let Ok(is_ready) = self.wait_interruptibly(signal, deadline, Interruption::Always, &mut ready) {
                return is_ready;
            }
        }
    }

    /// Waits as [`Waiter::wait`] does, unless the handler of a Unix signal runs while the thread is asleep. A handler
    /// that runs while it spins goes unnoticed.
    ///
    /// # Errors
    ///
    /// `EINTR`, if a handler has ended the wait.
    pub fn wait_interruptibly(
        &mut self,
        signal: &Signal,
        deadline: Instant,
        interruption: Interruption,
        mut ready: impl FnMut() -> bool,
    ) -> io::Result<bool> {
        if self.spin(deadline, &mut ready) {
            return Ok(true);
        }
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Ok(false);
            }
            if let Some(armed) = signal.arm_for_sleep() {
                if ready() {
                    return Ok(true);
                }
                let was_interrupted = armed.sleep(left.min(LONGEST_SLEEP), interruption);
                if was_interrupted {
                    return Err(rustix::io::Errno::INTR.into());
                }
            }
            // Looking before arming again spares the next notifier a system call.
            if ready() {
                return Ok(true);
            }
        }
    }

    /// Does only the spinning part of [`Waiter::wait`], for a caller that sleeps by itself after [`Signal::arm`].
    ///
    /// Returns `true` as soon as `ready` does, and `false` at the deadline or when it is time to sleep.
    ///
    /// ```
    /// use shm_ring::{WaitStrategy, Waiter};
    /// use std::time::{Duration, Instant};
    ///
    /// let in_an_hour = Instant::now() + Duration::from_secs(3600);
    /// assert!(!Waiter::new(WaitStrategy::Adaptive).spin(in_an_hour, || false));
    /// ```
    pub fn spin(&mut self, deadline: Instant, mut ready: impl FnMut() -> bool) -> bool {
        ready()
            || match self.strategy {
                WaitStrategy::Spin => spin_until(deadline, ready),
                WaitStrategy::Sleep => false,
                WaitStrategy::Adaptive => self.adaptive.spin(deadline, Instant::now, ready),
            }
    }
}

fn spin_until(deadline: Instant, mut ready: impl FnMut() -> bool) -> bool {
    while Instant::now() < deadline {
        for _ in 0..LOOKS_PER_CLOCK_READING {
            hint::spin_loop();
            if ready() {
                return true;
            }
        }
    }
    false
}
