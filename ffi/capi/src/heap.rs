//! A group's symmetric heap.

use std::ffi::{CStr, c_char, c_int, c_void};

use dunnage::{HandlePolicy, Heap, HeapOptions, Nccl, Result};

use crate::args::{self, Out, OutStructs, copied, fixed_text, is_on, null, unknown, versioned};
use crate::call::{call, dunnage_status, invalid};
use crate::group::{checked, dunnage_group, rank_of};
use crate::handle;
use crate::owner::keep_for_buffers;
use crate::pointer::{DUNNAGE_HANDLE_TYPE_FABRIC, DUNNAGE_HANDLE_TYPE_FD};
use crate::registrar::{Callbacks, dunnage_registrar, dunnage_registrar_ops};
use crate::workspace::listed_peers;

/// Memory in which each buffer has the same chunk and offset on all ranks of a group, as NCCL's windows, puts and copy
/// engines need. Allocating is collective. dunnage_free and dunnage_free_async take its pointers, and are local.
pub struct dunnage_heap(Heap);

/// Options for a heap. Zero is the default of each.
#[repr(C)]
pub struct dunnage_heap_options {
    struct_size: usize,
    /// What the pool's reports call its chunks. Ranks compare labels.
    label: *const c_char,
    /// For DUNNAGE_PEERS_LISTED. Each rank has its own list, which may be empty.
    peer_ranks: *const c_int,
    /// The length of that array.
    peer_count: usize,
    /// One of DUNNAGE_PEERS_*; by default all peers that are near are mapped.
    peers: i32,
    /// DUNNAGE_ON says that the communicators were configured with NCCL_CTA_POLICY_ZERO, which NCCL cannot be asked. It
    /// changes only what dunnage_heap_get_routes reports.
    zero_cta_policy: i32,
}

/// Why each way of moving a heap's data is closed, with the remedy; empty where it is open. It is the same on all ranks,
/// so they can branch on it.
#[repr(C)]
pub struct dunnage_routes {
    struct_size: usize,
    /// Zero copy in ncclSend, ncclRecv and NCCL's ordinary collectives.
    why_not_registered: [c_char; 320],
    /// NCCL's symmetric kernels and its device API.
    why_not_window: [c_char; 320],
    /// ncclAlltoAll and ncclAllGather by the copy engines.
    why_not_copy_engine: [c_char; 320],
    /// ncclPutSignal.
    why_not_put: [c_char; 320],
    /// Copies, loads and stores at the addresses of all peers that were asked for.
    why_not_direct: [c_char; 320],
}

/// What a heap holds on this rank. The rest of `reserved_bytes` is free.
#[repr(C)]
pub struct dunnage_heap_stats {
    struct_size: usize,
    /// Its chunks. All ranks have the same.
    chunks: usize,
    /// Their bytes.
    reserved_bytes: usize,
    /// The buffers that this rank has not freed.
    live_buffers: usize,
    /// Their bytes, each rounded up to 256.
    live_bytes: usize,
    /// What this rank has freed, and the last collective call did not find all ranks to have finished with.
    waiting_bytes: usize,
}
versioned!(dunnage_heap_options, dunnage_routes, dunnage_heap_stats);

impl dunnage_heap_options {
    unsafe fn options(&self) -> Result<HeapOptions> {
        let options = HeapOptions::new().zero_cta_policy(is_on("zero_cta_policy", self.zero_cta_policy)?);
        let options = args::text(self.label).into_iter().fold(options, HeapOptions::label);
        Ok(listed_peers(self.peers, self.peer_ranks, self.peer_count)?
            .into_iter()
            .fold(options, HeapOptions::peers))
    }
}

/// A collective call. If its `arguments` are bad, all ranks are told that in its place.
fn collectively<A>(
    heap: *mut dunnage_heap,
    arguments: impl FnOnce() -> Result<A>,
    body: impl FnOnce(&Heap, A) -> Result<()>,
) -> dunnage_status {
    call(|| {
        let heap = &handle::get(heap)?.0;
        body(heap, checked(heap.group(), arguments)?)
    })
}

fn optional_nccl(registrar: *mut dunnage_registrar) -> Result<Option<Nccl>> {
    (!registrar.is_null()).then(|| handle::get(registrar)?.nccl().cloned()).transpose()
}

/// Collective. Makes a heap, which takes no memory until it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_create(
    group: *mut dunnage_group,
    options: *const dunnage_heap_options,
    out: *mut *mut dunnage_heap,
) -> dunnage_status {
    call(|| {
        let group = &handle::get(group)?.0;
        let (out, options) = checked(group, || Ok((Out::new(out, "out")?, args::read(options)?.options()?)))?;
        out.put(handle::insert(dunnage_heap(Heap::with_options(group, options)?))?)
    })
}

/// Blocking. Ends the handle, on this rank alone. Live buffers go on working, and freeing the last of them then ends the
/// heap, which is blocking too. With a collective registrar it is refused with DUNNAGE_ERROR_BUSY.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_heap_destroy(heap: *mut dunnage_heap) -> dunnage_status {
    call(|| {
        handle::get(heap)?.0.check_droppable()?;
        handle::remove(heap).map(drop).inspect(|()| keep_for_buffers(None))
    })
}

/// Collective. A buffer with as many bytes as the rank that asks for most, of unspecified contents. Zero bytes on all
/// ranks give NULL. Each rank frees it when it likes, after its own work on it, which includes its puts to other ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_alloc(
    heap: *mut dunnage_heap,
    bytes: usize,
    out: *mut *mut c_void,
) -> dunnage_status {
    collectively(heap, || Out::new(out, "out"), |heap, out| out.put(heap.alloc::<u8>(bytes)?.into_raw() as _))
}

/// Collective. Makes sure that as many bytes as any rank asks for are free in one piece, which takes buffers of all sizes.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_heap_reserve(heap: *mut dunnage_heap, bytes: usize) -> dunnage_status {
    call(|| handle::get(heap)?.0.reserve(bytes))
}

/// Collective. Gives back the chunks that all ranks have freed, but for as many bytes as any rank wants kept.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_heap_trim(heap: *mut dunnage_heap, keep_bytes: usize) -> dunnage_status {
    call(|| handle::get(heap)?.0.trim(keep_bytes).map(drop))
}

/// Collective. Registers all chunks, present and future, with an NCCL registrar, and makes each a window of it. Each rank
/// passes its own part of a split, such as its row, or NULL if it has none. Remove the windows before closing it.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_heap_add_window(
    heap: *mut dunnage_heap,
    registrar: *mut dunnage_registrar,
) -> dunnage_status {
    collectively(heap, || optional_nccl(registrar), |heap, nccl| heap.add_window(&nccl))
}

/// Collective. Undoes dunnage_heap_add_window, after the work of all ranks. Buffers stay as they are.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_heap_remove_window(
    heap: *mut dunnage_heap,
    registrar: *mut dunnage_registrar,
) -> dunnage_status {
    collectively(heap, || optional_nccl(registrar), |heap, nccl| heap.remove_window(&nccl))
}

/// Collective. Which routes are open on the communicators of one dunnage_heap_add_window. They are found by trying, so an
/// empty heap takes its first chunk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_get_routes(
    heap: *mut dunnage_heap,
    registrar: *mut dunnage_registrar,
    out: *mut dunnage_routes,
) -> dunnage_status {
    let arguments = || Ok((OutStructs::one(out, "out")?, optional_nccl(registrar)?));
    collectively(heap, arguments, |heap, (out, nccl)| {
        let (routes, text) =
            (heap.routes(&nccl)?, |cause: Option<String>| fixed_text(&cause.unwrap_or_default()));
        out.put(dunnage_routes {
            struct_size: 0,
            why_not_registered: text(routes.why_not_registered),
            why_not_window: text(routes.why_not_window),
            why_not_copy_engine: text(routes.why_not_copy_engine),
            why_not_put: text(routes.why_not_put),
            why_not_direct: text(routes.why_not_direct),
        })
    })
}

/// Collective. Registers all chunks, present and future, with a library whose registration is collective. `ops` needs a
/// name and takes no budget. Its callbacks run inside the heap's collective calls, on all ranks together and in one
/// order. If registering fails on only some ranks, all deregister, those with a NULL handle.
///
/// Chunks become multiples of `granularity`, a power of two or zero. Unless `handle_type` is zero, they get that one
/// DUNNAGE_HANDLE_TYPE_* and no other. Idle chunks that differ in either are released, and one with buffers is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_add_registrar(
    heap: *mut dunnage_heap,
    ops: *const dunnage_registrar_ops,
    user: *mut c_void,
    granularity: usize,
    handle_type: u32,
) -> dunnage_status {
    let arguments = || {
        let ops = args::read(ops)?;
        if ops.has_budget() {
            return Err(invalid(
                "a heap's registrar takes whole chunks, and all of them. Leave its limits at zero.",
            ));
        }
        let handles = match handle_type {
            0 => HandlePolicy::Auto,
            DUNNAGE_HANDLE_TYPE_FD => HandlePolicy::Fd,
            DUNNAGE_HANDLE_TYPE_FABRIC => HandlePolicy::Fabric,
            other => return Err(unknown("handle_type", other, "0, DUNNAGE_HANDLE_TYPE_FD and _FABRIC")),
        };
        Ok((args::text(ops.name).ok_or_else(|| null("ops->name"))?, Callbacks::new(&ops, user)?, handles))
    };
    collectively(heap, arguments, |heap, (name, callbacks, handles)| {
        heap.add_registrar(&name, callbacks, granularity, handles)
    })
}

/// Collective. Undoes dunnage_heap_add_registrar, after the work of all ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_remove_registrar(
    heap: *mut dunnage_heap,
    name: *const c_char,
) -> dunnage_status {
    collectively(
        heap,
        || args::text(name).ok_or_else(|| null("name")),
        |heap, name| heap.remove_registrar(&name),
    )
}

/// The ncclWindow_t that holds `ptr`, and the offset in it, as ncclPutSignal and the device API take them. Like the next
/// two, it takes any address in a buffer, and no lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_window(
    heap: *mut dunnage_heap,
    ptr: *const c_void,
    registrar: *mut dunnage_registrar,
    window: *mut *mut c_void,
    offset: *mut usize,
) -> dunnage_status {
    call(|| {
        let (window, offset) = (Out::new(window, "window")?, Out::new(offset, "offset")?);
        let found = handle::peek(heap)?.0.window(ptr.addr(), handle::peek(registrar)?.nccl()?)?;
        window.put(found.0 as _).and(offset.put(found.1))
    })
}

/// The address at which this rank reaches what `ptr` is on the group's `rank`, which may be itself, or
/// DUNNAGE_ERROR_UNREACHABLE. Ordering accesses between ranks is up to you.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_peer(
    heap: *mut dunnage_heap,
    ptr: *const c_void,
    rank: c_int,
    out: *mut *mut c_void,
) -> dunnage_status {
    call(|| Out::new(out, "out")?.put(handle::peek(heap)?.0.peer(ptr.addr(), rank_of(rank)?)? as _))
}

/// The handle that the collective registrar of this name gave for the chunk of `ptr`, and the offset in that chunk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_registration(
    heap: *mut dunnage_heap,
    ptr: *const c_void,
    name: *const c_char,
    handle: *mut *mut c_void,
    offset: *mut usize,
) -> dunnage_status {
    call(|| {
        let (out, offset) = (Out::new(handle, "handle")?, Out::new(offset, "offset")?);
        let name = (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy());
        let found = handle::peek(heap)?.0.registration(ptr.addr(), &name.ok_or_else(|| null("name"))?)?;
        out.put(found.0 as _).and(offset.put(found.1))
    })
}

/// What a heap holds on this rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_heap_get_stats(
    heap: *mut dunnage_heap,
    out: *mut dunnage_heap_stats,
) -> dunnage_status {
    call(|| {
        let (out, stats) = (OutStructs::one(out, "out")?, handle::get(heap)?.0.stats());
        out.put(
            copied!(dunnage_heap_stats, stats, chunks reserved_bytes live_buffers live_bytes waiting_bytes),
        )
    })
}
