//! The driver's calls that allocate, free and ask about what is served.

use crate::adopt::Adopter;
use crate::adopt::served::{ALIGNMENT, Found};
use crate::sys::cuda::{CudaResult, abi};
use crate::sys::frees::Offer;
use crate::sys::{CudaError, is_called_from};
use crate::{Error, RawStream, StreamRef};

pub(super) const POINTER_SYNC_MEMOPS: i32 = 6;
const CONTEXT_SYNC_MEMOPS: u32 = 0x80;

/// The attributes in which `cuMemAlloc` memory differs from a slice of a chunk, but for its range.
const OF_THE_TWIN: [i32; 5] = [
    abi::POINTER_CONTEXT,
    POINTER_SYNC_MEMOPS,
    abi::POINTER_BUFFER_ID,
    abi::POINTER_LEGACY_IPC,
    abi::POINTER_HANDLE_TYPES,
];

/// # Safety
/// `out` is zero, or the address of a word that the program has passed for a result.
pub(super) unsafe fn put(out: usize, value: usize) {
    if out != 0 {
        // SAFETY: the caller vouches for it.
        unsafe { (out as *mut usize).write_unaligned(value) };
    }
}

/// Has a pool serve `bytes`, and gives the address to `deliver`. What a pool cannot serve is left to the driver, which
/// either can, or has the right error.
fn serve(offer: &Offer, call: &'static str, bytes: usize, deliver: impl FnOnce(usize)) -> i32 {
    let Some(adopter) = (bytes > 0 && offer.arguments[0] != 0).then(|| Adopter::start(offer)).flatten()
    else {
        return offer.forward();
    };
    let outcome = (!is_called_from("libnccl")).then(|| adopter.served.alloc(adopter.homes.current()?, bytes));
    let why_not = match outcome {
        Some(Ok(Ok(address))) => {
            adopter.tally.note_allocation(call, bytes, None);
            deliver(address);
            return 0;
        }
        Some(Ok(Err(error))) if error.code != CudaError::OUT_OF_MEMORY => return error.code,
        None => "it is NCCL's own",
        Some(Err(Error::LimitReached { .. })) => "the pool has reached DUNNAGE_POOL_LIMIT",
        Some(Ok(Err(_)) | Err(Error::OutOfMemory { .. })) => "the device had no room for a whole chunk",
        Some(Err(Error::Unsupported { .. })) => "the device has no VMM memory",
        Some(Err(Error::Unreachable(_))) => {
            "another device cannot reach this one, and could not copy VMM memory"
        }
        Some(Err(Error::InvalidArgument(_))) => "the current context is not a primary one",
        Some(Err(_)) => "the pool could not grow",
    };
    let status = offer.forward();
    if status == 0 {
        adopter.tally.note_allocation(call, bytes, Some(why_not));
    }
    status
}

/// `cuMemAlloc(&address, bytes)`.
pub(super) unsafe fn alloc(offer: &Offer) -> i32 {
    let [out, bytes, ..] = offer.arguments;
    // SAFETY: it is where the address goes.
    serve(offer, "cudaMalloc", bytes, |address| unsafe { put(out, address) })
}

/// `cuMemAllocPitch(&address, &pitch, width, height, element_bytes)`.
pub(super) unsafe fn alloc_pitched(offer: &Offer) -> i32 {
    let [out, pitch_out, width, height, element_bytes, ..] = offer.arguments;
    let is_valid = pitch_out != 0 && matches!(element_bytes as u32, 4 | 8 | 16);
    let pitch = width.checked_next_multiple_of(ALIGNMENT).filter(|_| is_valid).unwrap_or(0);
    // SAFETY: they are where the address and the pitch go.
    serve(offer, "cudaMallocPitch", pitch.saturating_mul(height), |address| unsafe {
        put(out, address);
        put(pitch_out, pitch);
    })
}

/// `cuMemFree(address)`, or `cuMemFreeAsync(address, stream)` with the stream that null stands for.
pub(super) unsafe fn free(offer: &Offer, null_stream: Option<RawStream>) -> i32 {
    let [address, given, ..] = offer.arguments;
    // SAFETY: the program keeps the stream alive during its call.
    let stream = null_stream
        .map(|null| unsafe { StreamRef::from_raw(if given == 0 { null.0 } else { given } as *mut _) });
    // SAFETY: the twin is live `cuMemAlloc` memory, which nothing uses.
    let free_twin = |twin| unsafe { offer.forward_with(&[twin]) };
    Adopter::started()
        .and_then(|adopter| adopter.served.free(address, stream, free_twin))
        .unwrap_or_else(|| offer.forward())
}

/// `cuMemCreate(&handle, bytes, &prop, flags)`, by which other allocators fill the device.
pub(super) unsafe fn create(offer: &Offer) -> i32 {
    let status = offer.forward();
    if let Some(adopter) = Adopter::started().filter(|_| status == 0 && !offer.is_from_nccl()) {
        // SAFETY: the driver has just read the properties.
        let location =
            unsafe { (offer.arguments[2] as *const abi::AllocationProp).read_unaligned() }.location;
        if let Some(home) =
            adopter.homes.of(location.id as usize).filter(|_| location.kind == abi::LOCATION_DEVICE)
        {
            home.note_traffic(offer.arguments[1]);
        }
    }
    status
}

/// `cuMemGetInfo(&free, &total)`. What the program has freed is free.
pub(super) fn info(offer: &Offer) -> i32 {
    if let Some(adopter) = Adopter::started().filter(|_| !offer.is_from_nccl())
        && let Some(home) =
            adopter.runtime.cuda().context_device().ok().and_then(|it| adopter.homes.of(it as usize))
    {
        home.give_back();
    }
    offer.forward()
}

/// `cuDevicePrimaryCtxRetain`. A process that uses a GPU leaves a report, even if it makes no other call of ours.
pub(super) fn begin_context(offer: &Offer) -> i32 {
    let status = offer.forward();
    Adopter::start(offer);
    status
}

/// A reset of a primary context, or a release that may be its last.
pub(super) fn end_context(offer: &Offer) -> i32 {
    let status = offer.forward();
    if let Some(adopter) = Adopter::started() {
        if adopter.homes.forget_lost() {
            adopter.served.forget_lost();
        }
        adopter.importer.forget_lost();
    }
    status
}

/// The served buffer at `address`, unless NCCL asks: that has to see the chunk as the VMM memory that it is.
fn disguised(offer: &Offer, address: usize) -> Option<Found> {
    Adopter::started()?.served.find(address).filter(|_| !offer.is_from_nccl())
}

/// `cuMemGetAddressRange(&base, &bytes, address)`.
pub(super) unsafe fn address_range(offer: &Offer) -> i32 {
    let ([base, bytes, address, ..], status) = (offer.arguments, offer.forward());
    if let Some(Found { range, .. }) = disguised(offer, address).filter(|_| status == 0) {
        // SAFETY: they are where the results go.
        unsafe {
            put(base, range.start);
            put(bytes, range.len());
        }
    }
    status
}

/// Corrects one attribute that the driver has written to `out`.
///
/// # Safety
/// `out` has room for the attribute.
unsafe fn correct(found: &Found, attribute: i32, out: usize, ask_twin: impl FnOnce() -> i32) -> i32 {
    match attribute {
        // SAFETY: these two are words.
        abi::POINTER_RANGE_START => unsafe { put(out, found.range.start) },
        // SAFETY: as above.
        abi::POINTER_RANGE_SIZE => unsafe { put(out, found.range.len()) },
        _ if OF_THE_TWIN.contains(&attribute) => return ask_twin(),
        _ => {}
    }
    0
}

/// `cuPointerGetAttribute(out, attribute, address)`.
pub(super) unsafe fn attribute(offer: &Offer) -> i32 {
    let [out, attribute, address, ..] = offer.arguments;
    let Some(found) = disguised(offer, address) else { return offer.forward() };
    match if OF_THE_TWIN.contains(&(attribute as i32)) { 0 } else { offer.forward() } {
        // SAFETY: the program has room for the attribute, and the twin has it too.
        0 => unsafe {
            correct(&found, attribute as i32, out, || offer.forward_with(&[out, attribute, found.twin]))
        },
        status => status,
    }
}

/// `cuPointerGetAttributes(count, attributes, outs, address)`.
pub(super) unsafe fn attributes(offer: &Offer) -> i32 {
    let ([count, attributes, outs, address, ..], status) = (offer.arguments, offer.forward());
    let Some(found) = disguised(offer, address).filter(|_| status == 0) else { return status };
    // SAFETY: the driver has just read `count` attributes, and written to as many outputs.
    let mut statuses = (0..count as u32 as usize).map(|index| unsafe {
        let (attribute, out) = ((attributes as *const i32).add(index), (outs as *const usize).add(index));
        correct(&found, *attribute, *out, || {
            offer.forward_with(&[1, attribute as usize, out as usize, found.twin])
        })
    });
    statuses.find(|&status| status != 0).unwrap_or(0)
}

/// `cuPointerSetAttribute(&value, attribute, address)`.
pub(super) unsafe fn set_attribute(offer: &Offer) -> i32 {
    let [value, attribute, address, ..] = offer.arguments;
    let Some(found) = disguised(offer, address) else { return offer.forward() };
    // SAFETY: the twin takes what the buffer would have, and on success the driver has read the value.
    unsafe {
        let status = offer.forward_with(&[value, attribute, found.twin]);
        if status == 0 && attribute as i32 == POINTER_SYNC_MEMOPS && (value as *const u8).read() != 0 {
            let _missing_before_cuda_12_1 = Adopter::started().map(synchronise_memory_operations);
        }
        status
    }
}

/// VMM memory has no `SYNC_MEMOPS` of its own, so the current context gets the flag.
pub(super) fn synchronise_memory_operations(adopter: &Adopter) -> CudaResult {
    let cuda = adopter.runtime.cuda();
    let flags = cuda.context_flags()?;
    if flags & CONTEXT_SYNC_MEMOPS == 0 {
        cuda.context_set_flags(flags | CONTEXT_SYNC_MEMOPS)
    } else {
        Ok(())
    }
}
