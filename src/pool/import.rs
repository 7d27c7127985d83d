//! Mapping another process's buffer.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use crate::cache::Region;
use crate::device::{HandleTypes, MemoryKind, Origin, PointerInfo};
use crate::memory::socket::{Connection, Deadline};
use crate::memory::{Backing, Descriptor, HandlePolicy, Source, Ticket};
use crate::sys::vmm::Physical;
use crate::sys::{Context, forked, not_forked};
use crate::{Device, Error, Result};

/// Another process's buffer, mapped for one device. It is a region like any other: it can be queried and
/// registered. It stays valid whatever the exporter does.
///
/// Dropping it is **blocking**: it waits for the context, undoes the region's registrations and unmaps it.
pub struct Import {
    device: Device,
    region: Arc<Region>,
    offset: usize,
    bytes: usize,
}

impl Import {
    /// Maps all `bytes` of an imported handle.
    pub(crate) fn map(device: &Device, physical: Physical, bytes: usize) -> Result<Self> {
        let shared = &device.runtime.0;
        let source =
            Source::new(device.gpu.clone(), shared.quarantine.get(), Backing::Vmm, HandlePolicy::Fd, false)?;
        let _current = device.context().enter()?;
        let prop = physical.properties()?;
        let (base, memory) = source.map(physical, bytes)?;
        let info = PointerInfo {
            base,
            bytes,
            kind: MemoryKind::of_vmm(prop.location),
            origin: Origin::Imported,
            handles: HandleTypes::from_mask(prop.handle_types),
            rdma: prop.rdma != 0,
            ..source.template
        };
        Ok(Self { device: device.clone(), region: shared.cache.adopt(info, memory, 0)?, offset: 0, bytes })
    }

    pub(crate) fn context(&self) -> &Context {
        self.device.context()
    }

    /// The buffer's GPU address in this process.
    pub fn address(&self) -> usize {
        self.region.seen.info.base + self.offset
    }

    /// That address as a pointer, for C libraries.
    pub fn as_ptr<T>(&self) -> *mut T {
        self.address() as *mut T
    }

    /// The buffer's size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if forked() {
            return;
        }
        match self.device.context().synchronize() {
            Ok(()) => self.device.runtime.0.cache.disown(self.region.clone()),
            Err(error) => {
                tracing::warn!(%error, "keeping an import mapped, as GPU work could not be waited for")
            }
        }
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Import({} bytes at {:#x})", self.bytes, self.address())
    }
}

impl Device {
    /// Maps a buffer that was [exported](crate::Pool::export). For an fd, it waits at most `timeout` for the exporter
    /// to [serve](crate::Export::serve) it.
    pub fn import(&self, descriptor: &Descriptor, timeout: Duration) -> Result<Import> {
        not_forked()?;
        let cuda = self.runtime.cuda();
        let refused = |remedy: &'static str| {
            move |error| match Error::from(error) {
                error if error.kind() == crate::ErrorKind::OutOfMemory => error,
                error => Error::Sharing(format!("the memory could not be imported: {error}. {remedy}")),
            }
        };
        let _current = self.context().enter()?;
        let (physical, exporter) = match descriptor.ticket {
            Ticket::Fabric(handle) => {
                let remedy = "The buffer must still be allocated, and both processes need one IMEX channel in one \
                    fabric domain. Within a node, export an fd instead.";
                (Physical::import_fabric(cuda, &handle).map_err(refused(remedy))?, None)
            }
            Ticket::Socket(name) => {
                let deadline = Deadline::after(timeout);
                let exporter = Connection::to(name, deadline)?;
                let gone =
                    "the exporter went away before it had sent the memory. Keep the export, and serve it.";
                let fd = exporter.receive_fd(deadline)?.ok_or_else(|| Error::Sharing(gone.into()))?;
                let remedy = "Both processes must use one driver, and this one must see the exporter's GPU.";
                (Physical::import_fd(cuda, fd.as_fd()).map_err(refused(remedy))?, Some(exporter))
            }
        };
        let mut import = Import::map(self, physical, descriptor.chunk_bytes)?;
        (import.offset, import.bytes) = (descriptor.offset, descriptor.bytes);
        exporter.map(|exporter| exporter.send(None)).transpose()?;
        Ok(import)
    }
}
