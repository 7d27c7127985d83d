//! The GDRCopy route: the CPU reads and writes device memory through a mapping.
//!
//! A progress-safe copy may pin, but calls no other registrar. So if freed memory at the same address still has an NCCL
//! record, GDRCopy is passed over until a sweep.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::locate::Piece;
use super::{CopierOptions, GdrcopyPolicy};
use crate::cache::{Reach, Registering};
use crate::sync::Mutex;
use crate::sys::gdrcopy::PAGE;
use crate::{Error, ErrorKind, Gdrcopy, GdrcopyOptions, Result, Runtime};

/// While pins keep failing, a copy that has another route tries a new one at least this often.
const LONGEST_PAUSE: u32 = 1024;

pub(super) struct Mapped {
    gdrcopy: Result<Gdrcopy>,
    options: CopierOptions,
    last_fallback: Mutex<Option<Error>>,
    /// The copies that went without a pin since a new one was last made.
    setbacks: AtomicU32,
}

impl Mapped {
    pub(super) fn new(runtime: &Runtime, mut options: CopierOptions) -> Result<Self> {
        let gdrcopy = match (options.policy, options.gdrcopy.take()) {
            (GdrcopyPolicy::Off, _) => Err(Error::invalid("the copier's options switch GDRCopy off.")),
            (_, Some(given)) if std::sync::Arc::ptr_eq(&given.runtime().0, &runtime.0) => Ok(given),
            (_, Some(_)) => {
                return Err(Error::invalid(
                    "this GDRCopy registrar belongs to another runtime than the copier. Make both from one.",
                ));
            }
            (GdrcopyPolicy::Required, None) => Ok(Gdrcopy::with_options(runtime, GdrcopyOptions::new())?),
            (GdrcopyPolicy::Auto, None) => Gdrcopy::with_options(runtime, GdrcopyOptions::new()),
        };
        Ok(Self { gdrcopy, options, last_fallback: Mutex::default(), setbacks: AtomicU32::new(0) })
    }

    pub(super) fn is_open(&self) -> bool {
        self.gdrcopy.is_ok()
    }

    /// Whether it is the better route for that many bytes to or from a device.
    #[inline]
    pub(super) fn prefers(&self, bytes: usize, reads: bool) -> bool {
        let threshold = if reads { self.options.read_threshold } else { self.options.write_threshold };
        bytes <= threshold && self.options.policy != GdrcopyPolicy::Off
    }

    pub(super) fn is_preferred(&self, piece: &Piece) -> bool {
        self.prefers(piece.bytes, piece.to.on_host()) && piece.device_end().is_some()
    }

    pub(super) fn fallback(&self) -> Option<Error> {
        self.gdrcopy.as_ref().err().cloned().or_else(|| self.last_fallback.lock().clone())
    }

    /// Keeps the reason why a copy takes another route, or fails with it if GDRCopy is required.
    pub(super) fn fall_back(&self, error: Error) -> Result<()> {
        if self.options.policy == GdrcopyPolicy::Required {
            return Err(error);
        }
        tracing::debug!(%error, "copying without GDRCopy");
        *self.last_fallback.lock() = Some(error);
        Ok(())
    }

    /// Makes sure that a range is pinned. A failed pin costs system calls and evicts good ones, so unless the
    /// caller `insists`, it is tried ever more rarely.
    fn pin(
        &self,
        gdrcopy: Registering<'_>,
        address: usize,
        bytes: usize,
        insist: bool,
    ) -> Result<crate::Lease> {
        let setbacks = self.setbacks.load(Relaxed);
        if setbacks > 0 {
            if let Some(lease) = gdrcopy.lookup(address, bytes)? {
                return Ok(lease);
            }
            let is_due = setbacks.is_power_of_two() || setbacks.is_multiple_of(LONGEST_PAUSE);
            if let Some(error) = self.fallback().filter(|_| !insist && !is_due) {
                self.setbacks.fetch_add(1, Relaxed);
                return Err(error);
            }
        }
        let lease = gdrcopy.acquire(address, bytes);
        match &lease {
            Ok(_) if setbacks > 0 => self.setbacks.store(0, Relaxed),
            Err(error) if error.kind() == ErrorKind::RegistrationFailed => {
                self.setbacks.fetch_add(1, Relaxed);
            }
            _ => {}
        }
        lease
    }

    /// Copies between the CPU's memory and a device's, one GPU page at a time, so that any budget of one window is
    /// enough and no two pins overlap.
    pub(super) fn copy(&self, piece: &Piece, insist: bool, reach: Reach) -> Result<()> {
        let gdrcopy = self.gdrcopy.as_ref().map_err(Error::clone)?;
        let reads = piece.to.on_host();
        let (device, host) = if reads { (piece.from, piece.to) } else { (piece.to, piece.from) };
        let mut done = 0;
        while done < piece.bytes {
            let (address, cpu) = (device.address + done, (host.address + done) as *mut u8);
            let bytes = (PAGE - (address - device.region.base) % PAGE).min(piece.bytes - done);
            let lease = self.pin(gdrcopy.registering().reach(reach), address, bytes, insist)?;
            done += bytes;
            // SAFETY: the spans behind the piece keep both ends alive, and let us write the target.
            unsafe {
                let mut mapping = gdrcopy.mapping_of(lease, address, bytes);
                if reads {
                    mapping.read(0, std::slice::from_raw_parts_mut(cpu, bytes))?;
                } else {
                    mapping.write(0, std::slice::from_raw_parts(cpu, bytes))?;
                    if done == piece.bytes {
                        // PCIe writes are posted. A read does not pass them, so after it they have arrived.
                        mapping.read(bytes - 1, &mut [0])?;
                    }
                }
            }
        }
        Ok(())
    }
}
