//! Devices and contexts. A context is known by its handle.

use super::state::{Call, Driver, Handles, Outcome, State, require};
use super::{Fabric, Usage};
use crate::sys::CudaError as E;
use crate::sys::cuda::{Contexts, CudaResult, RawContext, abi};
use crate::sys::frees::Kind;

type Table = Handles<Context, 1>;

struct Context {
    device: i32,
    /// `None` while a primary context is inactive.
    id: Option<u64>,
    /// Retains of a primary context; one for any other.
    holds: usize,
    /// A kernel has faulted, so that its calls fail until it is reset.
    has_crashed: bool,
    is_green: bool,
    flags: u32,
}

impl Context {
    fn new(device: i32, id: Option<u64>, is_green: bool) -> Self {
        Self { device, id, holds: id.is_some().into(), has_crashed: false, is_green, flags: 0 }
    }
}

/// All contexts. The first ones are the devices' primary contexts, which keep their handles for good.
pub(super) struct ContextTable(Table);

impl ContextTable {
    pub(super) fn new(devices: usize) -> Self {
        let primaries = (0..devices).map(|key| (key, Context::new(key as i32, None, false)));
        Self(Handles(primaries.collect()))
    }

    pub(super) fn count(&self, usage: &mut Usage) {
        usage.contexts = self.0.values().map(|context| context.holds).sum();
    }

    /// The device of a context that is known to exist.
    pub(super) fn device(&self, context: usize) -> i32 {
        self.0.get(context).map_or(0, |context| context.device)
    }

    /// The primary context that a green one is part of, and otherwise the context itself.
    pub(super) fn whole(&self, context: usize) -> usize {
        let green = self.0.get(context).filter(|context| context.is_green);
        green.map_or(context, |green| Table::handle(green.device as usize))
    }

    /// Whether a wait for `context` is also one for `other`.
    pub(super) fn covers(&self, context: usize, other: usize) -> bool {
        other == context || self.whole(other) == context
    }

    pub(super) fn crash(&mut self, context: usize) {
        self.0.get_mut(context).into_iter().for_each(|context| context.has_crashed = true);
    }

    pub(super) fn not_crashed(&self, context: usize) -> Outcome {
        require(self.0.get(context).is_none_or(|context| !context.has_crashed), E::LAUNCH_FAILED)
    }
}

impl State {
    pub(super) fn device(&self, device: i32) -> Outcome {
        require((0..self.profile.devices as i32).contains(&device), E::INVALID_DEVICE)
    }

    /// The calling thread's context, which must be live.
    pub(super) fn current(&mut self) -> Outcome<usize> {
        let handle = *self.thread().contexts.last().ok_or(E::INVALID_CONTEXT)?;
        self.contexts.0.get(handle).and_then(|context| context.id).ok_or(E::CONTEXT_IS_DESTROYED)?;
        self.contexts.not_crashed(handle).map(|()| handle)
    }

    pub(super) fn current_device(&mut self) -> Outcome<i32> {
        self.current().map(|context| self.contexts.device(context))
    }

    pub(super) fn set_current(&mut self, context: usize) {
        let stack = &mut self.thread().contexts;
        stack.pop();
        stack.extend(Some(context).filter(|&context| context != 0));
    }

    fn primary(&mut self, device: i32) -> Outcome<&mut Context> {
        self.device(device)?;
        Ok(&mut self.contexts.0.0[device as usize])
    }

    fn context(&mut self, handle: usize) -> Outcome<&mut Context> {
        require(handle != 0, E::INVALID_CONTEXT)?;
        if self.contexts.0.get(handle).is_none() {
            return Err(self.dead(E::INVALID_CONTEXT, "context", handle));
        }
        self.contexts.0.get_mut(handle).ok_or(E::INVALID_CONTEXT)
    }
}

impl Call<'_> {
    /// Finishes a context's work, and destroys what it owns.
    fn end_context(&mut self, context: usize) -> Outcome {
        let work = self.work_of(context);
        let finished = self.finish(&work);
        self.destroy_streams_of(context);
        self.free_memory_of(context);
        let context = self.context(context)?;
        context.id = None;
        if std::mem::take(&mut context.has_crashed) { Ok(()) } else { finished }
    }
}

impl Contexts for Driver {
    fn is_simulated(&self) -> bool {
        true
    }

    fn driver_version(&self) -> CudaResult<i32> {
        self.call("cuDriverGetVersion", |call| Ok(call.profile.driver_version))
    }

    fn device_count(&self) -> CudaResult<i32> {
        self.call("cuDeviceGetCount", |call| Ok(call.profile.devices as i32))
    }

    fn device_name(&self, device: i32) -> CudaResult<String> {
        self.call("cuDeviceGetName", |call| call.device(device).map(|()| "dunnage simulated GPU".into()))
    }

    fn device_uuid(&self, device: i32) -> CudaResult<[u8; 16]> {
        self.call("cuDeviceGetUuid", |call| {
            call.device(device)?;
            Ok(bytemuck::cast([*b"dunn", *b"-sim", call.profile.host.to_be_bytes(), device.to_be_bytes()]))
        })
    }

    fn device_total_memory(&self, device: i32) -> CudaResult<usize> {
        self.call("cuDeviceTotalMem", |call| call.device(device).map(|()| call.profile.device_bytes))
    }

    fn device_attribute(&self, device: i32, attribute: i32) -> CudaResult<i32> {
        self.call("cuDeviceGetAttribute", |call| {
            call.device(device)?;
            let profile = &call.profile;
            Ok(match attribute {
                abi::ATTRIBUTE_VMM | abi::ATTRIBUTE_POSIX_FD => profile.vmm.into(),
                abi::ATTRIBUTE_RDMA_WITH_VMM => (profile.vmm && profile.rdma).into(),
                abi::ATTRIBUTE_MEMORY_POOLS => 1,
                abi::ATTRIBUTE_RDMA => profile.rdma.into(),
                abi::ATTRIBUTE_RDMA_FLUSH_OPTIONS => i32::from(profile.rdma) * abi::FLUSH_OPTION_HOST,
                abi::ATTRIBUTE_RDMA_WRITES_ORDERING => profile.rdma_ordering,
                abi::ATTRIBUTE_DMA_BUF => profile.dma_buf.into(),
                abi::ATTRIBUTE_FABRIC if profile.driver_version >= 12030 => {
                    (profile.vmm && profile.fabric != Fabric::Absent).into()
                }
                abi::ATTRIBUTE_HOST_NUMA_ID if profile.driver_version >= 12020 => 0,
                _ => return Err(E::INVALID_VALUE),
            })
        })
    }

    fn can_access_peer(&self, device: i32, peer: i32) -> CudaResult<bool> {
        self.call("cuDeviceCanAccessPeer", |call| {
            call.device(device).and(call.device(peer)).map(|()| device != peer && call.profile.peers)
        })
    }

    fn primary_retain(&self, device: i32) -> CudaResult<RawContext> {
        self.call("cuDevicePrimaryCtxRetain", |call| {
            let id = call.new_id();
            let context = call.primary(device)?;
            context.holds += 1;
            context.id.get_or_insert(id);
            Ok(RawContext(Table::handle(device as usize)))
        })
    }

    unsafe fn primary_release(&self, device: i32) -> CudaResult {
        self.hooked("cuDevicePrimaryCtxRelease", Kind::Release, [0, 0], |call| {
            let Some(holds) = call.primary(device)?.holds.checked_sub(1) else {
                return Err(call.refuse(E::INVALID_CONTEXT, "the primary context is not retained"));
            };
            call.primary(device)?.holds = holds;
            if holds == 0 { call.end_context(Table::handle(device as usize)) } else { Ok(()) }
        })
    }

    unsafe fn primary_reset(&self, device: i32) -> CudaResult {
        self.hooked("cuDevicePrimaryCtxReset", Kind::ContextReset, [device as usize, 0], |call| {
            call.device(device)?;
            call.end_context(Table::handle(device as usize))
        })
    }

    fn primary_active(&self, device: i32) -> CudaResult<bool> {
        self.call("cuDevicePrimaryCtxGetState", |call| Ok(call.primary(device)?.id.is_some()))
    }

    fn context_create(&self, device: i32, _flags: u32) -> CudaResult<RawContext> {
        self.call("cuCtxCreate", |call| {
            call.device(device)?;
            let id = Some(call.new_id());
            let handle = call.contexts.0.insert(Context::new(device, id, false));
            call.thread().contexts.push(handle);
            Ok(RawContext(handle))
        })
    }

    unsafe fn context_destroy(&self, RawContext(context): RawContext) -> CudaResult {
        self.hooked("cuCtxDestroy", Kind::ContextDestroy, [context, 0], |call| {
            let device = call.context(context)?.device;
            require(call.contexts.whole(context) != Table::handle(device as usize), E::INVALID_CONTEXT)?;
            let finished = call.end_context(context);
            call.contexts.0.remove(context);
            call.thread().contexts.pop_if(|top| *top == context);
            finished
        })
    }

    fn green_create(&self, device: i32) -> CudaResult<(usize, RawContext)> {
        self.primary_retain(device)?;
        self.call("cuGreenCtxCreate", |call| {
            let id = Some(call.new_id());
            let handle = call.contexts.0.insert(Context::new(device, id, true));
            Ok((handle, RawContext(handle)))
        })
    }

    unsafe fn green_destroy(&self, green: usize) -> CudaResult {
        let device = self.call("cuGreenCtxDestroy", |call| {
            let &mut Context { device, is_green, .. } = call.context(green)?;
            require(is_green, E::INVALID_CONTEXT)?;
            call.end_context(green)?;
            call.contexts.0.remove(green);
            Ok(device)
        })?;
        // SAFETY: this undoes the green context's retain.
        unsafe { self.primary_release(device) }
    }

    fn context_current(&self) -> CudaResult<RawContext> {
        self.call("cuCtxGetCurrent", |call| {
            Ok(RawContext(call.thread().contexts.last().copied().unwrap_or(0)))
        })
    }

    unsafe fn context_set_current(&self, RawContext(context): RawContext) -> CudaResult {
        self.call("cuCtxSetCurrent", |call| {
            if context != 0 {
                call.context(context)?;
            }
            call.set_current(context);
            Ok(())
        })
    }

    unsafe fn context_push(&self, RawContext(context): RawContext) -> CudaResult {
        self.call("cuCtxPushCurrent", |call| {
            call.context(context)?;
            call.thread().contexts.push(context);
            Ok(())
        })
    }

    fn context_pop(&self) -> CudaResult<RawContext> {
        self.call("cuCtxPopCurrent", |call| {
            call.thread().contexts.pop().map(RawContext).ok_or(E::INVALID_CONTEXT)
        })
    }

    unsafe fn context_id(&self, RawContext(context): RawContext) -> CudaResult<u64> {
        self.call("cuCtxGetId", |call| {
            let context = if context == 0 { call.current()? } else { context };
            call.context(context)?.id.ok_or(E::CONTEXT_IS_DESTROYED)
        })
    }

    fn context_device(&self) -> CudaResult<i32> {
        self.call("cuCtxGetDevice", |call| {
            // It answers for a primary context that was reset, too.
            let context = call.thread().contexts.last().copied().unwrap_or(0);
            Ok(call.context(context)?.device)
        })
    }

    fn context_set_limit(&self, limit: i32, _value: usize) -> CudaResult {
        self.call("cuCtxSetLimit", |call| {
            call.current()?;
            require((abi::LIMIT_STACK..=abi::LIMIT_MALLOC_HEAP).contains(&limit), E::INVALID_VALUE)
        })
    }

    fn context_flags(&self) -> CudaResult<u32> {
        self.call("cuCtxGetFlags", |call| call.current().and_then(|it| call.context(it)).map(|it| it.flags))
    }

    fn context_set_flags(&self, flags: u32) -> CudaResult {
        self.call("cuCtxSetFlags", |call| {
            require(call.profile.driver_version >= 12010, E::NOT_FOUND)?;
            call.current().and_then(|it| call.context(it)).map(|it| it.flags = flags)
        })
    }

    fn context_synchronize(&self) -> CudaResult {
        self.call("cuCtxSynchronize", |call| {
            let context = call.current()?;
            let handles = call.contexts.0.0.iter().map(|(key, _)| Table::handle(key));
            let covered: Vec<_> = handles.filter(|&other| call.contexts.covers(context, other)).collect();
            call.break_captures(|capture| covered.contains(&capture.context))?;
            call.wait_for_context(context)
        })
    }

    fn flush_rdma_writes(&self, scope: i32) -> CudaResult {
        self.call("cuFlushGPUDirectRDMAWrites", |call| {
            call.current()?;
            require([abi::ORDERING_OWNER, abi::ORDERING_ALL_DEVICES].contains(&scope), E::INVALID_VALUE)?;
            require(call.profile.rdma, E::NOT_SUPPORTED)
        })
    }
}
