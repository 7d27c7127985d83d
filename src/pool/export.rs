//! Offering a buffer to other processes.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::{Buffer, Pool};
use crate::cache::Region;
use crate::device::{MemoryKind, Origin};
use crate::memory::socket::{Deadline, Listener};
use crate::memory::{Descriptor, HandlePolicy, Memory, Ticket};
use crate::sys::not_forked;
use crate::sys::vmm::Physical;
use crate::{Error, Result, Runtime};

/// Options for [`Pool::export`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct ExportOptions {
    handles: HandlePolicy,
    expose_chunk: bool,
}

impl ExportOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How the memory travels; by default as a fabric handle if the pool has those, and otherwise as an fd.
    pub fn handles(mut self, policy: HandlePolicy) -> Self {
        self.handles = policy;
        self
    }

    /// Also takes a buffer that shares its chunk. The importer can then read and write all of that chunk, and
    /// its free part is lost to the pool.
    pub fn expose_chunk(mut self, allow: bool) -> Self {
        self.expose_chunk = allow;
        self
    }
}

/// An offer of one buffer. Dropping it ends the offer of an fd; imports that were made stay valid.
///
/// An offer of an fd holds the physical memory. A fabric handle can be imported until the buffer is freed.
pub struct Export {
    descriptor: Descriptor,
    by_fd: Option<(Listener, OwnedFd)>,
}

impl Export {
    /// What the importer needs.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Hands the fd to one importer, and waits until that has mapped the memory. Call it once for each import, at
    /// the same time as that. A fabric handle needs no serving, and this returns at once.
    pub fn serve(&self, timeout: Duration) -> Result<()> {
        not_forked()?;
        let Some((listener, fd)) = &self.by_fd else { return Ok(()) };
        listener.serve(fd.as_fd(), Deadline::after(timeout))
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Export").field(&self.descriptor).finish()
    }
}

/// How an importer gets `physical`, and for an fd what serves it.
fn ticket(physical: &Physical, by_fabric: bool) -> Result<(Ticket, Option<(Listener, OwnedFd)>)> {
    if by_fabric {
        return Ok((Ticket::Fabric(physical.export_fabric()?), None));
    }
    let listener = Listener::new()?;
    Ok((Ticket::Socket(listener.name), Some((listener, physical.export_fd()?))))
}

impl Pool {
    /// Offers the buffer that starts at `address` to other processes, which [import](crate::Device::import) it.
    ///
    /// An importer maps the whole chunk, so the buffer must have a [dedicated](crate::AllocOptions::dedicated) one,
    /// unless the options say otherwise. That chunk gets no further buffers, and is released with its last.
    pub fn export(&self, address: usize, options: &ExportOptions) -> Result<Export> {
        not_forked()?;
        if self.0.executor.tenants.at(address).is_some() {
            return Err(Error::invalid(format!(
                "{address:#x} is in a heap, whose chunks are shared only within its group. Ask the heap for a peer's address."
            )));
        }
        let (span, bytes) = {
            let ledger = self.0.executor.lock();
            let (lane, live) = ledger.buffer(address)?;
            (ledger.lanes.lock(lane).heap().span(live.block), live.bytes)
        };
        let region = self.chunk_at(span.chunk.base)?;
        let fabric = self.exports_by_fabric(options.handles)?;
        if span.bytes() != region.seen.info.bytes && !options.expose_chunk {
            return Err(Error::invalid(format!(
                "the buffer at {address:#x} shares its chunk, and an importer would see all of that. Allocate it \
                 with a dedicated chunk, or allow that in the export's options."
            )));
        }
        let (ticket, by_fd) = self.share(&region, |physical| ticket(physical, fabric))?;
        let (chunk_bytes, offset) = (region.seen.info.bytes, address - span.chunk.base);
        Ok(Export { descriptor: Descriptor { chunk_bytes, offset, bytes, ticket }, by_fd })
    }

    fn exports_by_fabric(&self, policy: HandlePolicy) -> Result<bool> {
        let source = &self.0.executor.source;
        match (source.template.handles.fabric, policy) {
            (false, HandlePolicy::Fabric) => Err(Error::Unsupported {
                what: "a fabric handle was required",
                cause: source.fabric_fallback.clone().unwrap_or("the pool was made without them".into()),
                remedy: "Export from a pool that has fabric handles, or allow an fd.",
            }),
            (fabric, policy) => Ok(fabric && policy != HandlePolicy::Fd),
        }
    }

    /// The chunk that starts at `base`.
    pub(crate) fn chunk_at(&self, base: usize) -> Result<Arc<Region>> {
        let region = self.0.executor.lock().chunks.get(base).map(|record| record.region.clone());
        region.ok_or(Error::UnknownPointer { address: base })
    }

    /// Makes a shareable handle of a chunk that has a live buffer, and takes the chunk out of service.
    pub(crate) fn share<T, E: Into<Error>>(
        &self,
        chunk: &Region,
        export: impl FnOnce(&Physical) -> Result<T, E>,
    ) -> Result<T> {
        let physical =
            chunk.memory.as_ref().and_then(Memory::physical).ok_or_else(|| Error::Unsupported {
                what: "this memory cannot be exported",
                cause: "it is from cuMemAlloc".into(),
                remedy: "Use a pool with the VMM backing, or cudaIpcGetMemHandle.",
            })?;
        let handle = {
            let _current = self.0.executor.context().enter()?;
            export(physical).map_err(E::into)?
        };
        self.expose(chunk);
        Ok(handle)
    }

    /// Takes a chunk that has a live buffer out of service, as other processes have it mapped.
    pub(crate) fn expose(&self, chunk: &Region) {
        self.0.executor.lock().expose(chunk.seen.info.base);
    }
}

impl Runtime {
    /// As [`Pool::export`] for any pool's buffer. It also takes VMM memory that another allocator made with an fd or a
    /// fabric handle type, and offers it from `address` to the end of its mapping. The importer maps all of that
    /// mapping, and the allocator may reuse it meanwhile, so the options must [allow](ExportOptions::expose_chunk) that.
    pub fn export(&self, address: usize, options: &ExportOptions) -> Result<Export> {
        let region = self.classify(address)?;
        if region.origin == Origin::Owned || region.kind == MemoryKind::Host {
            return self.pool_of(address)?.export(address, options);
        }
        let by_fabric = region.handles.fabric && options.handles != HandlePolicy::Fd;
        let by_fd = region.handles.fd && options.handles != HandlePolicy::Fabric;
        if !matches!(region.kind, MemoryKind::Vmm | MemoryKind::HostVmm) || !(by_fabric || by_fd) {
            return Err(Error::Unsupported {
                what: "this memory cannot be exported",
                cause: format!(
                    "it is {} without a handle type that the options allow, or is an import",
                    region.kind
                ),
                remedy: "Allocate it from a pool, or with cuMemCreate and that handle type.",
            });
        }
        if !options.expose_chunk {
            return Err(Error::invalid(format!(
                "{address:#x} is another allocator's, and an importer would see all that it keeps in that mapping. \
                 Allow that in the export's options."
            )));
        }
        let device = self.device(region.device.unwrap_or(0) as usize)?;
        let _current = device.context().enter()?;
        let (ticket, by_fd) = ticket(&Physical::behind(self.cuda(), address)?, by_fabric)?;
        let (chunk_bytes, offset) = (region.bytes, address - region.base);
        Ok(Export {
            descriptor: Descriptor { chunk_bytes, offset, bytes: chunk_bytes - offset, ticket },
            by_fd,
        })
    }
}

impl<T> Buffer<T> {
    /// See [`Pool::export`].
    pub fn export(&self, options: &ExportOptions) -> Result<Export> {
        self.pool().export(self.address(), options)
    }
}
