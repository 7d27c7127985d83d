//! Making handles, and the one thread that serves them.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;

use super::{Handle, MAGIC, Voucher};
use crate::memory::socket::{Connection, Deadline, Listener};
use crate::sync::Mutex;
use crate::sys::Cuda;
use crate::sys::cuda::{PointerAttributes, abi};
use crate::sys::vmm::Physical;
use crate::{Error, Result};

/// An importer sends its voucher as soon as it has connected. One that stalls holds up the others for this long.
const PATIENCE: Duration = Duration::from_secs(10);
/// After a failure to accept, as when the process has no descriptor to spare.
const PAUSE: Duration = Duration::from_millis(100);

/// A mapping that can be exported.
pub(in crate::adopt) struct Mapped(PointerAttributes);

impl Mapped {
    /// The one at `address`, if it is device memory with an fd handle type. It must fill its reservation: where mappings
    /// lie end to end, as in PyTorch's expandable segments, a message could run past the one that was imported.
    pub(in crate::adopt) fn at(cuda: &dyn Cuda, address: usize) -> Option<Self> {
        let found = cuda.pointer_attributes(address).ok()?;
        let is_mapped_at = |address| cuda.buffer_id(address) == Ok(found.buffer_id);
        let can_export = found.memory_type == abi::MEMORY_DEVICE
            && found.handle_types & abi::HANDLE_POSIX_FD != 0
            && found.mempool == 0
            && is_mapped_at(found.range_start)
            && is_mapped_at(found.range_start + found.range_size - 1);
        can_export.then_some(Self(found))
    }

    pub(in crate::adopt) fn device(&self) -> i32 {
        self.0.device
    }

    pub(in crate::adopt) fn has_fabric_handles(&self) -> bool {
        self.0.handle_types & abi::HANDLE_FABRIC != 0
    }
}

/// What the thread needs.
struct Server {
    cuda: Arc<dyn Cuda>,
    listener: Listener,
    key: RandomState,
}

impl Server {
    fn voucher(&self, base: usize, buffer_id: u64) -> Voucher {
        Voucher { base, buffer_id, proof: self.key.hash_one((base, buffer_id)) }
    }

    fn run(&self) -> ! {
        loop {
            match self.listener.next() {
                // The importer reports that it got nothing.
                Ok(importer) => _ = self.serve(&importer),
                Err(_) => std::thread::sleep(PAUSE),
            }
        }
    }

    fn serve(&self, importer: &Connection) -> Result<bool> {
        let mut voucher = Voucher::zeroed();
        let late = ("the importer sent nothing", "");
        importer.receive(bytemuck::bytes_of_mut(&mut voucher), Deadline::after(PATIENCE), late)?;
        importer.send(Some(self.descriptor(voucher)?.as_fd()))
    }

    fn descriptor(&self, voucher: Voucher) -> Result<OwnedFd> {
        let gone = Error::UnknownPointer { address: voucher.base };
        if voucher != self.voucher(voucher.base, voucher.buffer_id) {
            return Err(gone);
        }
        // In this order, so that memory which takes the address meanwhile is not handed out.
        let physical = Physical::behind(&self.cuda, voucher.base)?;
        if self.cuda.buffer_id(voucher.base)? == voucher.buffer_id {
            Ok(physical.export_fd()?)
        } else {
            Err(gone)
        }
    }
}

/// Its thread starts with the first handle, and runs until the process ends.
#[derive(Default)]
pub(in crate::adopt) struct Exporter(Mutex<Option<Arc<Server>>>);

impl Exporter {
    fn server(&self, cuda: &Arc<dyn Cuda>) -> Result<Arc<Server>> {
        let mut running = self.0.lock();
        if let Some(server) = &*running {
            return Ok(server.clone());
        }
        let server =
            Arc::new(Server { cuda: cuda.clone(), listener: Listener::new()?, key: RandomState::new() });
        let (thread, own) = (std::thread::Builder::new().name("dunnage-ipc".into()), server.clone());
        thread.spawn(move || own.run()).map_err(|error| {
            Error::Sharing(format!(
                "no thread could be started to serve IPC handles: {error}. Raise `ulimit -u`."
            ))
        })?;
        Ok(running.insert(server).clone())
    }

    /// A handle that opens at `start`, or else at the mapping's base.
    pub(in crate::adopt) fn handle(
        &self,
        cuda: &Arc<dyn Cuda>,
        mapped: &Mapped,
        start: Option<usize>,
    ) -> Result<Handle> {
        let (server, PointerAttributes { range_start: base, range_size: bytes, buffer_id, .. }) =
            (self.server(cuda)?, mapped.0);
        let (voucher, offset) = (server.voucher(base, buffer_id), start.map_or(0, |start| start - base));
        Ok(Handle { magic: MAGIC, socket: server.listener.name, voucher, bytes, offset })
    }
}
