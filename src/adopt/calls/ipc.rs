//! The driver's legacy IPC calls, and the questions by which MPI decides to use them.

use super::memory::{self, POINTER_SYNC_MEMOPS, put};
use crate::Error;
use crate::adopt::ipc::{Handle, Mapped};
use crate::adopt::{Adopter, complain};
use crate::sys::cuda::abi;
use crate::sys::frees::Offer;
use crate::sys::{Context, CudaError};

fn failure(call: &str, error: Error) -> i32 {
    complain(format_args!("{call} fails: {error}"));
    match error {
        Error::Cuda(error) => error.code,
        Error::OutOfMemory { .. } => CudaError::OUT_OF_MEMORY,
        _ => CudaError::INVALID_VALUE,
    }
}

/// The mapping at `address` if it can be exported, unless NCCL asks: that has its own way to share VMM memory.
fn exportable(offer: &Offer, address: usize) -> Option<(&'static Adopter, Mapped)> {
    let adopter = Adopter::start(offer).filter(|_| !offer.is_from_nccl())?;
    Some((adopter, Mapped::at(&**adopter.runtime.cuda(), address)?))
}

/// `cuIpcGetMemHandle(&handle, address)`. The handle opens at the base that `cuMemGetAddressRange` gives.
pub(super) unsafe fn get_handle(offer: &Offer) -> i32 {
    let [out, address, ..] = offer.arguments;
    let Some((adopter, mapped)) = exportable(offer, address).filter(|_| out != 0) else {
        return offer.forward();
    };
    let start = adopter.served.find(address).map(|served| served.range.start);
    match adopter.exporter.handle(adopter.runtime.cuda(), &mapped, start) {
        // SAFETY: it is where the handle goes, and ours is as large as the driver's.
        Ok(handle) => unsafe { (out as *mut Handle).write_unaligned(handle) },
        Err(error) => return failure("cudaIpcGetMemHandle", error),
    }
    0
}

/// `cuIpcOpenMemHandle(&address, handle, flags)`, whose handle is passed by value.
pub(super) unsafe fn open(offer: &Offer) -> i32 {
    // x86-64 puts so large a struct on the stack, after six registers. AArch64 passes the address of a copy.
    let place =
        if cfg!(target_arch = "x86_64") { offer.arguments[6..].as_ptr().addr() } else { offer.arguments[1] };
    // SAFETY: that is where the handle is, and any bytes make one.
    let (out, handle) = (offer.arguments[0], unsafe { (place as *const Handle).read_unaligned() });
    let Some(adopter) = (handle.is_ours() && out != 0).then(|| Adopter::start(offer)).flatten() else {
        return offer.forward();
    };
    let runtime = &adopter.runtime;
    let current = runtime.cuda().context_device().and_then(|_| runtime.cuda().context_current());
    // SAFETY: the context is current, and every later use checks by its id that it still lives.
    let device = current.map_err(Error::from).and_then(|current| unsafe { runtime.device_in(current, ()) });
    adopter.importer.forget_lost();
    match device.and_then(|device| adopter.importer.open(&handle, &device)) {
        // SAFETY: it is where the address goes.
        Ok(address) => unsafe { put(out, address) },
        Err(error) => return failure("cudaIpcOpenMemHandle", error),
    }
    0
}

/// `cuIpcCloseMemHandle(address)`.
pub(super) fn close(offer: &Offer) -> i32 {
    if Adopter::started().is_some_and(|adopter| adopter.importer.close(offer.arguments[0])) {
        0
    } else {
        offer.forward()
    }
}

/// Gives exportable memory the two attributes by which MPI knows `cuMemAlloc` memory.
///
/// # Safety
/// The driver has written the attribute to `out`.
unsafe fn amend(offer: &Offer, attribute: i32, out: usize, address: usize) {
    // SAFETY: a context is a word, and a flag at least a byte.
    unsafe {
        match attribute {
            abi::POINTER_CONTEXT if (out as *const usize).read_unaligned() == 0 => {
                let Some((adopter, mapped)) = exportable(offer, address) else { return };
                let cuda = adopter.runtime.cuda();
                if cuda.primary_active(mapped.device()) == Ok(true)
                    && let Ok(primary) = Context::primary(cuda, mapped.device() as usize)
                {
                    put(out, primary.raw().0);
                }
            }
            // UCX shares fabric handles by itself, also between nodes, and would prefer legacy IPC to that.
            abi::POINTER_LEGACY_IPC if (out as *const u8).read() == 0 => {
                let is_wanted =
                    exportable(offer, address).is_some_and(|(_, mapped)| !mapped.has_fabric_handles());
                (out as *mut u8).write(is_wanted.into());
            }
            _ => {}
        }
    }
}

/// `cuPointerGetAttribute(out, attribute, address)`.
pub(super) unsafe fn attribute(offer: &Offer) -> i32 {
    // SAFETY: the offer is of this function.
    let ([out, attribute, address, ..], status) = (offer.arguments, unsafe { memory::attribute(offer) });
    if status == 0 {
        // SAFETY: the call has succeeded.
        unsafe { amend(offer, attribute as i32, out, address) };
    }
    status
}

/// `cuPointerGetAttributes(count, attributes, outs, address)`.
pub(super) unsafe fn attributes(offer: &Offer) -> i32 {
    // SAFETY: the offer is of this function.
    let ([count, attributes, outs, address, ..], status) =
        (offer.arguments, unsafe { memory::attributes(offer) });
    let indices = if status == 0 { 0..count as u32 as usize } else { 0..0 };
    // SAFETY: the driver has just read `count` attributes, and written to as many outputs. The type is an `unsigned`.
    unsafe {
        let asked =
            indices.map(|index| (*(attributes as *const i32).add(index), *(outs as *const usize).add(index)));
        // MPI asks this of every host buffer, where a further query is slow.
        let is_elsewhere = |(attribute, out)| {
            attribute == abi::POINTER_MEMORY_TYPE
                && (out as *const u32).read_unaligned() != abi::MEMORY_DEVICE
        };
        if !asked.clone().any(is_elsewhere) {
            asked.for_each(|(attribute, out)| amend(offer, attribute, out, address));
        }
    }
    status
}

/// `cuPointerSetAttribute(&value, attribute, address)`. Open MPI gives up on memory that refuses `SYNC_MEMOPS`.
pub(super) unsafe fn set_attribute(offer: &Offer) -> i32 {
    // SAFETY: the offer is of this function.
    let ([value, attribute, address, ..], status) =
        (offer.arguments, unsafe { memory::set_attribute(offer) });
    let is_refused =
        status == CudaError::NOT_SUPPORTED && attribute as i32 == POINTER_SYNC_MEMOPS && value != 0;
    match is_refused.then(|| exportable(offer, address)).flatten() {
        // SAFETY: the value is a flag.
        Some(_) if unsafe { (value as *const u8).read() } == 0 => 0,
        Some((adopter, _)) => memory::synchronise_memory_operations(adopter).map_or(status, |()| 0),
        None => status,
    }
}
