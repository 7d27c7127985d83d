//! Shared memory as sealed memory files, so that any simulator in any process can import it.
//!
//! A file holds the bytes and then a label. Every exported descriptor and every import is a separate opening of
//! it with a shared `flock`, so the system tells the exporter whether anyone still holds the memory, also when
//! an importer has died.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{FlockOperation, MemfdFlags, SealFlags, fcntl_add_seals, flock, memfd_create};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::sim::Profile;
use crate::sys::cuda::{AllocationProp, FabricHandle, Location};

const NAME: &str = "dunnage-sim-";
const FABRIC_MAGIC: u64 = u64::from_le_bytes(*b"simfabr1");

/// What an importer needs to know: the nonce, host, fabric domain, size and properties.
#[derive(Clone, Copy)]
pub(super) struct Label([u64; 8]);

impl Label {
    fn nonce(&self) -> u64 {
        self.0[0]
    }

    pub(super) fn host(&self) -> u32 {
        self.0[1] as u32
    }

    pub(super) fn fabric_domain(&self) -> u32 {
        self.0[2] as u32
    }

    pub(super) fn bytes(&self) -> usize {
        self.0[3] as usize
    }

    pub(super) fn prop(&self) -> AllocationProp {
        let [.., kind, id, handle_types, rdma] = self.0;
        AllocationProp::new(Location { kind: kind as u32, id: id as i32 }, handle_types as u32, rdma != 0)
    }
}

pub(super) fn create(bytes: usize, prop: &AllocationProp, profile: &Profile) -> io::Result<(File, Label)> {
    let mut nonce = [0; 8];
    getrandom(&mut nonce, GetRandomFlags::empty())?;
    let label = Label([
        u64::from_ne_bytes(nonce),
        profile.host.into(),
        profile.fabric_domain.into(),
        bytes as u64,
        prop.location.kind.into(),
        prop.location.id as u64,
        prop.handle_types.into(),
        prop.rdma.into(),
    ]);
    let name = format!("{NAME}{:016x}", label.nonce());
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all_at(bytemuck::bytes_of(&label.0), bytes as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok((file, label))
}

/// Whether an export or an import of this file, which must be the creator's own, is still open.
pub(super) fn is_held(file: &File) -> bool {
    let held = flock(file, FlockOperation::NonBlockingLockExclusive).is_err();
    let _ = flock(file, FlockOperation::Unlock);
    held
}

/// Opens and holds the memory behind a link in `/proc`, unless its name lacks `nonce` or it is not ours.
fn hold(link: &str, nonce: &str) -> io::Result<(File, Label)> {
    if !fs::read_link(link)?.to_string_lossy().contains(&format!("memfd:{NAME}{nonce}")) {
        return Err(ErrorKind::InvalidInput.into());
    }
    let file = File::options().read(true).write(true).open(link)?;
    flock(&file, FlockOperation::LockShared)?;
    let mut label = Label([0; 8]);
    let bytes = file.metadata()?.len().saturating_sub(size_of::<Label>() as u64);
    file.read_exact_at(bytemuck::bytes_of_mut(&mut label.0), bytes)?;
    if label.bytes() as u64 == bytes { Ok((file, label)) } else { Err(ErrorKind::InvalidInput.into()) }
}

pub(super) fn hold_fd(fd: BorrowedFd<'_>) -> io::Result<(File, Label)> {
    hold(&format!("/proc/self/fd/{}", fd.as_raw_fd()), "")
}

/// A fabric handle names the exporter's descriptor, so it holds nothing by itself.
pub(super) fn fabric_handle(file: &File, label: &Label) -> FabricHandle {
    let (process, fd) = (std::process::id().into(), file.as_raw_fd() as u64);
    FabricHandle(bytemuck::cast([FABRIC_MAGIC, process, fd, label.nonce(), 0, 0, 0, 0]))
}

pub(super) fn hold_fabric(handle: &FabricHandle) -> io::Result<(File, Label)> {
    match bytemuck::cast::<_, [u64; 8]>(handle.0) {
        [FABRIC_MAGIC, process, fd, nonce, 0, 0, 0, 0] => {
            hold(&format!("/proc/{process}/fd/{fd}"), &format!("{nonce:016x}"))
        }
        _ => Err(ErrorKind::InvalidInput.into()),
    }
}
