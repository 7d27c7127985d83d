//! Opening and closing handles. All that are open in one mapping share one import.

use std::collections::hash_map::Entry;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Handle, Voucher};
use crate::memory::socket::{Connection, Deadline};
use crate::sync::Mutex;
use crate::sys::cuda::RawContext;
use crate::sys::vmm::Physical;
use crate::{Device, Error, Import, Result};

/// The exporter's thread answers at once, unless its process is stopped.
const PATIENCE: Duration = Duration::from_secs(60);

type Key = (Voucher, RawContext);

struct Opened {
    key: Key,
    import: Arc<Import>,
    /// The opens that have not been closed.
    count: usize,
}

#[derive(Default)]
struct Tables {
    /// By the address that the program was given.
    opened: FxHashMap<usize, Opened>,
    imports: FxHashMap<Key, Weak<Import>>,
}

impl Tables {
    /// Dropping the result may wait for the GPU, so do that after unlocking.
    fn remove(&mut self, address: usize) -> Option<Import> {
        let Opened { key, import, .. } = self.opened.remove(&address)?;
        Arc::into_inner(import).inspect(|_| _ = self.imports.remove(&key))
    }
}

/// Every clone of an import is in the tables.
#[derive(Default)]
pub(in crate::adopt) struct Importer(Mutex<Tables>);

impl Importer {
    /// Maps a handle's memory for a device's context, unless it is mapped already, and gives its address.
    pub(in crate::adopt) fn open(&self, handle: &Handle, device: &Device) -> Result<usize> {
        let (key, mut fetched) = ((handle.voucher, device.context().raw()), None);
        loop {
            let mut tables = self.0.lock();
            // If another thread was quicker, what this one fetched is dropped after unlocking.
            if let Some(import) = tables.imports.get(&key).and_then(Weak::upgrade).or_else(|| fetched.take())
            {
                let address = import.address() + handle.offset;
                tables.imports.insert(key, Arc::downgrade(&import));
                tables.opened.entry(address).or_insert(Opened { key, import, count: 0 }).count += 1;
                return Ok(address);
            }
            drop(tables);
            fetched = Some(Arc::new(fetch(handle, device)?));
        }
    }

    /// Undoes one open, and says whether `address` is from one. The last in a mapping is **blocking**.
    pub(in crate::adopt) fn close(&self, address: usize) -> bool {
        let mut tables = self.0.lock();
        let Entry::Occupied(mut opened) = tables.opened.entry(address) else { return false };
        opened.get_mut().count -= 1;
        let _dropped_after_unlocking = (opened.get().count == 0).then(|| tables.remove(address));
        drop(tables);
        true
    }

    /// Closes what was open in contexts that have ended, as the driver does with its own.
    pub(in crate::adopt) fn forget_lost(&self) {
        let mut tables = self.0.lock();
        let lost = tables.opened.iter().filter(|(_, opened)| opened.import.context().is_lost());
        let lost: Vec<_> = lost.map(|(&address, _)| address).collect();
        let _dropped_after_unlocking: Vec<_> =
            lost.into_iter().map(|address| tables.remove(address)).collect();
        drop(tables);
    }
}

fn fetch(handle: &Handle, device: &Device) -> Result<Import> {
    if handle.offset >= handle.bytes {
        return Err(Error::invalid("the IPC handle is damaged. Pass all 64 bytes on as they are."));
    }
    let deadline = Deadline::after(PATIENCE);
    let exporter = Connection::to(handle.socket, deadline)?;
    exporter.send_bytes(bytemuck::bytes_of(&handle.voucher), None)?;
    let gone = "the exporter does not have this IPC handle's memory. Free it only after every importer has opened it.";
    let fd = exporter.receive_fd(deadline)?.ok_or_else(|| Error::Sharing(gone.into()))?;
    Import::map(device, Physical::import_fd(device.runtime().cuda(), fd.as_fd())?, handle.bytes)
}
