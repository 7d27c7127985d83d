//! A group's workspaces.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use dunnage::{Nccl, Result, Workspace, WorkspaceOptions};

use crate::args::{self, Out, OutStructs, fixed_text, is_on, put_optional, unknown, versioned};
use crate::call::{call, dunnage_status, invalid};
use crate::group::{checked, dunnage_group, rank_of};
use crate::handle;
use crate::owner::keep_for_buffers;
use crate::pointer::handle_types;
use crate::registrar::dunnage_registrar;

/// One rank's part of memory that a group allocated. It has the same size and offset on all ranks.
pub struct dunnage_workspace(Mutex<Workspace<u8>>);

impl dunnage_workspace {
    fn lock(&self) -> MutexGuard<'_, Workspace<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The handle of the workspace at each address. No other lock is taken under it.
fn handles() -> MutexGuard<'static, BTreeMap<usize, usize>> {
    static HANDLES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
    HANDLES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Zero stands for no address.
fn note_move(workspace: *mut dunnage_workspace, from: usize, to: usize) {
    let mut handles = handles();
    // Another thread's workspace may have the old address by now.
    if handles.get(&from) == Some(&workspace.addr()) {
        handles.remove(&from);
    }
    handles.extend((to != 0).then_some((to, workspace.addr())));
}

unsafe fn change_size(
    workspace: *mut dunnage_workspace,
    ptr: *mut *mut c_void,
    change: impl FnOnce(&mut Workspace<u8>) -> Result<()>,
) -> Result<()> {
    let object = handle::get(workspace)?;
    let mut locked = object.lock();
    let (before, outcome) = (locked.address(), change(&mut locked));
    note_move(workspace, before, locked.address());
    outcome.and_then(|()| put_optional(ptr, locked.as_ptr().cast()))
}

/// Maps the workspaces of the ranks in `peer_ranks` that this rank can reach. The list may be empty.
pub const DUNNAGE_PEERS_LISTED: i32 = 1;
/// Maps the workspaces of all ranks that this rank can reach.
pub const DUNNAGE_PEERS_ALL: i32 = 2;

/// Options for a workspace. Zero is the default of each. All ranks pass the same ones, but for the capacity, the lists
/// of peers and which registrars they name.
#[repr(C)]
pub struct dunnage_workspace_options {
    struct_size: usize,
    /// What reports call it. Ranks compare labels, which catches allocations in a different order.
    label: *const c_char,
    /// Takes room for this many bytes at once, so that resizing up to that never moves it.
    capacity: usize,
    /// NCCL registrars to register it with, each until that is closed or the workspace freed.
    registrars: *const *mut dunnage_registrar,
    /// The length of that array.
    registrar_count: usize,
    /// An NCCL registrar, all of whose ranks are in the group, to make it a symmetric window of. The workspace then
    /// holds a lease on it.
    window: *mut dunnage_registrar,
    /// For DUNNAGE_PEERS_LISTED.
    peer_ranks: *const c_int,
    /// The length of that array.
    peer_count: usize,
    /// One of DUNNAGE_PEERS_*; by default no peer is mapped.
    peers: i32,
    /// DUNNAGE_ON makes it an error, not a fallback, where NCCL has no windows.
    require_window: i32,
    /// The same, where any rank cannot reach a peer that it asked for.
    require_peers: i32,
    /// The same, unless the ranks agree on fabric handles.
    require_fabric: i32,
}

/// What a workspace is. All but its two pointers is the same on all ranks, so they can branch on it.
#[repr(C)]
pub struct dunnage_workspace_info {
    struct_size: usize,
    /// Its GPU address; NULL while it has no capacity.
    ptr: *mut c_void,
    /// Its size: the most that any rank asked for.
    bytes: usize,
    /// The bytes up to which it can be resized in place.
    capacity: usize,
    /// Its ncclWindow_t, which covers its capacity. All ranks have one, or none has.
    window: *mut c_void,
    /// The one DUNNAGE_HANDLE_TYPE_* that the ranks agreed on for it; zero for cuMemAlloc memory.
    handle_types: u64,
    /// Why that is not fabric; otherwise empty.
    fabric_fallback: [c_char; 384],
    /// The first pair of ranks of which one asked for the other and cannot reach it, and why; otherwise empty.
    peer_fallback: [c_char; 192],
    /// Why it has no window although one was asked for; otherwise empty.
    window_fallback: [c_char; 128],
}
versioned!(dunnage_workspace_options, dunnage_workspace_info);

fn nccl(registrar: *mut dunnage_registrar) -> Result<Nccl> {
    handle::get(registrar)?.nccl().cloned()
}

unsafe fn nccls(registrars: *const *mut dunnage_registrar, count: usize) -> Result<Vec<Nccl>> {
    args::slice(registrars, count, "registrars")?.iter().copied().map(nccl).collect()
}

/// The list of peers, if `peers` says that there is one.
pub(crate) unsafe fn listed_peers(
    peers: i32,
    ranks: *const c_int,
    count: usize,
) -> Result<Option<Vec<usize>>> {
    let ranks = args::slice(ranks, count, "peer_ranks")?;
    match peers {
        DUNNAGE_PEERS_LISTED => ranks.iter().copied().map(rank_of).collect::<Result<_>>().map(Some),
        _ if !ranks.is_empty() => {
            Err(invalid("`peer_ranks` would be ignored. Set `peers` to DUNNAGE_PEERS_LISTED."))
        }
        DUNNAGE_PEERS_ALL | 0 => Ok(None),
        other => Err(unknown("peers", other, "DUNNAGE_PEERS_*")),
    }
}

impl dunnage_workspace_options {
    unsafe fn options(&self) -> Result<WorkspaceOptions> {
        let mut options = WorkspaceOptions::new()
            .capacity(self.capacity)
            .require_window(is_on("require_window", self.require_window)?)
            .require_peers(is_on("require_peers", self.require_peers)?)
            .require_fabric(is_on("require_fabric", self.require_fabric)?);
        options = args::text(self.label).into_iter().fold(options, WorkspaceOptions::label);
        options =
            nccls(self.registrars, self.registrar_count)?.iter().fold(options, WorkspaceOptions::register);
        if !self.window.is_null() {
            options = options.window(&nccl(self.window)?);
        }
        Ok(match listed_peers(self.peers, self.peer_ranks, self.peer_count)? {
            Some(ranks) => options.peers(ranks),
            None if self.peers == DUNNAGE_PEERS_ALL => options.all_peers(),
            None => options,
        })
    }
}

/// Collective. A workspace with as many bytes as the rank that asks for most, of unspecified contents. `ptr` gets its
/// address, and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_workspace_alloc(
    group: *mut dunnage_group,
    bytes: usize,
    options: *const dunnage_workspace_options,
    ptr: *mut *mut c_void,
    out: *mut *mut dunnage_workspace,
) -> dunnage_status {
    call(|| {
        let group = &handle::get(group)?.0;
        let (out, options) = checked(group, || Ok((Out::new(out, "out")?, args::read(options)?.options()?)))?;
        let workspace = group.alloc_with::<u8>(bytes, &options)?;
        let (address, handle) = (workspace.address(), handle::insert(dunnage_workspace(workspace.into()))?);
        note_move(handle, 0, address);
        out.put(handle).and(put_optional(ptr, address as _))
    })
}

/// Collective. Gives a workspace as many bytes as the rank that asks for most. If they fit its capacity, this is one
/// all-gather and nothing else changes. Otherwise it moves, with room to spare, and loses its contents; its address,
/// window and peers' addresses are then new. `ptr` gets its address, and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_workspace_resize(
    workspace: *mut dunnage_workspace,
    bytes: usize,
    ptr: *mut *mut c_void,
) -> dunnage_status {
    call(|| change_size(workspace, ptr, |workspace| workspace.resize(bytes)))
}

/// Collective. As dunnage_workspace_resize, with no room to spare, so that it also shrinks. The old memory goes back to
/// the driver first, so only the larger of the two sizes is ever needed. If the new memory cannot be had, all ranks get
/// the error and are left with an empty workspace, whose old address is gone, and which can be resized again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_workspace_reallocate(
    workspace: *mut dunnage_workspace,
    bytes: usize,
    ptr: *mut *mut c_void,
) -> dunnage_status {
    call(|| change_size(workspace, ptr, |workspace| workspace.reallocate(bytes)))
}

/// Collective. Registers a workspace with further NCCL registrars. Closing one undoes that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_workspace_register(
    workspace: *mut dunnage_workspace,
    registrars: *const *mut dunnage_registrar,
    count: usize,
) -> dunnage_status {
    call(|| {
        let object = handle::get(workspace)?;
        let mut workspace = object.lock();
        let all = checked(workspace.group(), || nccls(registrars, count))?;
        workspace.register(&Vec::from_iter(&all))
    })
}

/// The workspace that starts at `ptr`, so that a library which hands out pointers needs no table of handles. It is the
/// handle that allocating gave, and not a further one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_workspace_find(
    ptr: *const c_void,
    out: *mut *mut dunnage_workspace,
) -> dunnage_status {
    call(|| {
        let (out, found) = (Out::new(out, "out")?, handles().get(&ptr.addr()).copied());
        let unknown = || {
            invalid(format!(
                "no workspace starts at {ptr:p}. Pass the address that allocating or its last resize gave."
            ))
        };
        out.put(found.ok_or_else(unknown)? as _)
    })
}

/// What a workspace is, and which fallbacks it took.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_workspace_get_info(
    workspace: *mut dunnage_workspace,
    out: *mut dunnage_workspace_info,
) -> dunnage_status {
    call(|| {
        let (out, object) = (OutStructs::one(out, "out")?, handle::get(workspace)?);
        let workspace = object.lock();
        out.put(dunnage_workspace_info {
            struct_size: 0,
            ptr: workspace.as_ptr().cast(),
            bytes: workspace.bytes(),
            capacity: workspace.capacity(),
            window: workspace.window().unwrap_or(0) as _,
            handle_types: handle_types(workspace.handles()).into(),
            fabric_fallback: fixed_text(workspace.fabric_fallback().unwrap_or_default()),
            peer_fallback: fixed_text(workspace.peer_fallback().unwrap_or_default()),
            window_fallback: fixed_text(workspace.window_fallback().unwrap_or_default()),
        })
    })
}

/// The address at which this rank reaches the workspace of `rank`, which may be itself, or DUNNAGE_ERROR_UNREACHABLE.
/// Ordering accesses between ranks is up to you.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_workspace_peer(
    workspace: *mut dunnage_workspace,
    rank: c_int,
    out: *mut *mut c_void,
) -> dunnage_status {
    call(|| Out::new(out, "out")?.put(handle::get(workspace)?.lock().peer(rank_of(rank)?)? as _))
}

/// Blocking. Frees this rank's part, without the other ranks. It is safe while a slower peer still has it mapped.
#[unsafe(no_mangle)]
pub extern "C" fn dunnage_workspace_free(workspace: *mut dunnage_workspace) -> dunnage_status {
    call(|| {
        handle::remove(workspace).map(|object| note_move(workspace, object.lock().address(), 0))?;
        keep_for_buffers(None);
        Ok(())
    })
}
