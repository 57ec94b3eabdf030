//! Segments and rings that unrelated processes find by name.

use std::io;

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::shm::{self, OFlags};

use super::files::system_error;
use crate::{Error, Options, Ring, Segment, layout};

impl Segment {
    /// Creates the POSIX shared-memory object `name`, which shows in `/dev/shm`. Only this user can open it.
    ///
    /// It outlives every process, until [`Segment::unlink`]. Any process that opens it could truncate it, and so kill
    /// the others with `SIGBUS`; [`Segment::anonymous`] rules that out.
    ///
    /// # Errors
    ///
    /// [`Error::AlreadyExists`], [`Error::NoSpace`], [`Error::InvalidName`], [`Error::ZeroLength`] or
    /// [`Error::System`]. A failure leaves nothing behind.
    pub fn create(name: &str, len: usize) -> Result<Self, Error> {
        let name = file_name(name)?;
        let fd = match shm::open(name, OFlags::CREATE | OFlags::EXCL | OFlags::RDWR, Mode::RUSR | Mode::WUSR) {
            Ok(fd) => fd,
            Err(Errno::EXIST) => return Err(Error::AlreadyExists { name: name.to_owned() }),
            Err(errno) => return Err(system_error("shm_open", errno)),
        };
        Self::allocate(fd, len).map_err(|error| {
            let _ = shm::unlink(name);
            match error {
                Error::System { cause, .. } if cause.kind() == io::ErrorKind::StorageFull => Error::NoSpace { len },
                other => other,
            }
        })
    }

    /// Maps the segment that [`Segment::create`] made.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] and then [`Error::NotReady`] until its creator has finished. [`Error::PermissionDenied`],
    /// [`Error::InvalidName`] or [`Error::System`].
    pub fn open(name: &str) -> Result<Self, Error> {
        let name = file_name(name)?;
        let fd = shm::open(name, OFlags::RDWR, Mode::empty()).map_err(|errno| named_error("shm_open", name, errno))?;
        Self::from_fd(fd)
    }

    /// Removes the name. Those who have the segment mapped keep it, and its memory is freed after the last of them.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`], [`Error::PermissionDenied`], [`Error::InvalidName`] or [`Error::System`].
    pub fn unlink(name: &str) -> Result<(), Error> {
        let name = file_name(name)?;
        shm::unlink(name).map_err(|errno| named_error("shm_unlink", name, errno))
    }
}

impl Ring {
    /// Creates a named segment that holds just this ring. [`Segment::unlink`] removes the name.
    ///
    /// # Errors
    ///
    /// [`Error::Capacity`], and those of [`Segment::create`].
    pub fn create(name: &str, options: Options) -> Result<Self, Error> {
        layout::check_capacity(options.capacity)?;
        Self::create_in(&Segment::create(name, options.segment_len())?, 0, options)
    }

    /// Opens the ring that [`Ring::create`] made.
    ///
    /// # Errors
    ///
    /// The errors of [`Segment::open`] and [`Ring::open_in`].
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::open_in(&Segment::open(name)?, 0)
    }
}

/// Checks a segment's name, and returns it as it shows in `/dev/shm`.
fn file_name(name: &str) -> Result<&str, Error> {
    let file = name.strip_prefix('/').unwrap_or(name);
    if matches!(file, "" | "." | "..") || file.len() > 255 || file.contains(['/', '\0']) {
        return Err(Error::InvalidName { name: name.to_owned() });
    }
    Ok(file)
}

/// The error for a failed system call on the segment `name`.
fn named_error(call: &'static str, name: &str, errno: Errno) -> Error {
    match errno {
        Errno::NOENT => Error::NotFound { name: name.to_owned() },
        Errno::ACCESS | Errno::PERM => Error::PermissionDenied { name: name.to_owned() },
        _ => system_error(call, errno),
    }
}
