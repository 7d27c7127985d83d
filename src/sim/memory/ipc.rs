//! Legacy IPC, for `cuMemAlloc` memory.

use std::sync::Arc;

use super::alloc::Block;
use super::{GRANULARITY, Kind, Physical, Region, share};
use crate::sim::state::{Call, Outcome, State, require};
use crate::sys::CudaError as E;
use crate::sys::cuda::{FabricHandle, IpcHandle};

/// What a handle says. Its first half is that of a fabric handle, whose second half is empty.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Contents {
    file: [u64; 4],
    /// Which simulator of the exporting process made it.
    exporter: usize,
    id: u64,
    offset: usize,
    bytes: usize,
}

/// A handle that a context has open.
pub(super) struct Opened {
    handle: IpcHandle,
    count: usize,
}

impl State {
    fn identity(&self) -> usize {
        Arc::as_ptr(&self.memory.ledger).addr() ^ (std::process::id() as usize) << 40
    }

    pub(super) fn ipc_handle(&mut self, address: usize) -> Outcome<IpcHandle> {
        self.current()?;
        let region =
            self.memory.region(address).filter(|it| it.kind == Kind::Device).ok_or(E::INVALID_VALUE)?;
        let (physical, start) = region.physical.as_ref().ok_or(E::INVALID_VALUE)?;
        let fabric =
            physical.with_file(&self.profile, |file, label| Ok(share::fabric_handle(file, label)))?;
        let ([file, _], &Region { id, base, bytes, .. }) =
            (bytemuck::cast::<_, [[u64; 4]; 2]>(fabric.0), region);
        Ok(IpcHandle(bytemuck::cast(Contents {
            file,
            exporter: self.identity(),
            id,
            offset: base - start,
            bytes,
        })))
    }

    pub(super) fn ipc_open(&mut self, handle: &IpcHandle) -> Outcome<usize> {
        let (context, device) = (self.current()?, self.current_device()?);
        let Contents { file, exporter, offset, bytes, .. } = bytemuck::cast(handle.0);
        require(exporter != self.identity(), E::INVALID_CONTEXT)?;
        let (regions, opened) = (&self.memory.regions, &mut self.memory.opened);
        opened.retain(|base, _| regions.get(base).is_some_and(|region| region.kind == Kind::Opened));
        let mut all = opened.iter_mut();
        if let Some((&base, again)) =
            all.find(|(base, it)| it.handle == *handle && regions[base].context == context)
        {
            again.count += 1;
            return Ok(base);
        }
        let held = share::hold_fabric(&FabricHandle(bytemuck::cast([file, [0; 4]])));
        let (file, label) =
            held.ok().filter(|it| it.1.host() == self.profile.host).ok_or(E::INVALID_VALUE)?;
        require(offset.checked_add(bytes).is_some_and(|end| end <= label.bytes()), E::INVALID_VALUE)?;
        let physical = Physical::imported(self.new_id(), file, label);
        let start = self.memory.space.take(physical.bytes, GRANULARITY).ok_or(E::OUT_OF_MEMORY)?;
        self.memory.blocks.insert(start, Block::of_one(physical.clone()));
        let (base, id, kind, physical) =
            (start + offset, self.new_id(), Kind::Opened, Some((physical, start)));
        let region =
            Region { base, bytes, id, kind, device, context, physical, access: vec![], freed_on: None };
        self.memory.regions.insert(base, region);
        self.memory.opened.insert(base, Opened { handle: *handle, count: 1 });
        Ok(base)
    }
}

impl Call<'_> {
    pub(super) fn ipc_close(&mut self, base: usize) -> Outcome {
        self.memory.region(base).filter(|region| region.kind == Kind::Opened).ok_or(E::INVALID_VALUE)?;
        let opened = self.memory.opened.get_mut(&base).ok_or(E::INVALID_VALUE)?;
        if opened.count == 1 {
            return self.free(base, &[Kind::Opened]);
        }
        opened.count -= 1;
        Ok(())
    }
}
