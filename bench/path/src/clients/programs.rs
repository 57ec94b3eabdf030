//! Loading the XDP programs of `reflector/`, and reaching their maps.

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, Map, XskMap};
use aya::programs::{Xdp, XdpMode};

use super::Histogram;
use super::shared::{BUCKETS, Slot};

/// The compiled programs, as built by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../reflector/reflector.o");

const STALE: &str = "reflector.o is out of date; run `cargo xtask ebpf`";

/// The loaded programs and their maps. Dropping this detaches whatever was attached.
pub struct Programs(Ebpf);

impl Programs {
    /// Attaches one program to an interface of the calling thread's namespace.
    pub fn attach(name: &str, iface: &str) -> Result<Self> {
        let mut programs = Self(Ebpf::load(OBJECT).context("cannot load XDP programs; run as root")?);
        let program: &mut Xdp = programs.0.program_mut(name).context(STALE)?.try_into()?;
        program.load().with_context(|| format!("cannot load the XDP program `{name}`"))?;
        let attached = program.attach(iface, XdpMode::Driver);
        attached.with_context(|| format!("cannot attach the XDP program `{name}` to {iface} in native mode"))?;
        Ok(programs)
    }

    /// Gives the program `steer` the AF_XDP socket to which it redirects packets.
    pub fn steer_to(&mut self, socket: BorrowedFd<'_>) -> Result<()> {
        Ok(XskMap::try_from(self.map("SOCKET")?)?.set(0, socket, 0)?)
    }

    pub(super) fn get(&self, slot: Slot) -> Result<u64> {
        Ok(Array::try_from(self.0.map("SLOTS").context(STALE)?)?.get(&(slot as u32), 0)?)
    }

    pub(super) fn set(&mut self, values: &[(Slot, u64)]) -> Result<()> {
        let mut slots = Array::<_, u64>::try_from(self.map("SLOTS")?)?;
        for &(slot, value) in values {
            slots.set(slot as u32, value, 0)?;
        }
        Ok(())
    }

    /// The round trips since the last call.
    pub(super) fn take_round_trips(&mut self) -> Result<Histogram> {
        let mut map = Array::<_, [u32; BUCKETS]>::try_from(self.map("ROUND_TRIPS")?)?;
        let counts = map.get(&0, 0)?;
        map.set(0, [0; BUCKETS], 0)?;
        Ok(Histogram::from_buckets(&counts))
    }

    fn map(&mut self, name: &str) -> Result<&mut Map> {
        self.0.map_mut(name).context(STALE)
    }
}
