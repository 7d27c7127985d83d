//! Counting calls, and failing them on request.

use rustc_hash::FxHashMap;

use crate::sys::{CudaError, NcclError};

/// Parts of the names of calls that undo something or restore a thread's state. A program has no way to
/// recover from their failure, so they fail only when named.
const UNDOING: &[&str] = &[
    "Release",
    "Unmap",
    "Free",
    "Destroy",
    "Deregister",
    "Unregister",
    "Abort",
    "SetCurrent",
    "GetCurrent",
    "PopCurrent",
    "CaptureMode",
    "GroupEnd",
    "_unmap",
    "_unpin",
    "_close",
];

struct Fault {
    /// `None` stands for any call.
    call: Option<(String, i32)>,
    skip: usize,
}

#[derive(Default)]
pub(super) struct Faults {
    armed: Vec<Fault>,
    calls: FxHashMap<&'static str, u64>,
}

fn plausible_code(call: &str) -> i32 {
    if call.starts_with("nccl") {
        NcclError::SYSTEM
    } else if call.starts_with("gdr") {
        libc::ENOMEM
    } else if [
        "cuMemAlloc",
        "cuMemHostAlloc",
        "cuMemCreate",
        "cuMemMap",
        "cuMemAddressReserve",
        "cuMemSetAccess",
    ]
    .iter()
    .any(|start| call.starts_with(start))
    {
        CudaError::OUT_OF_MEMORY
    } else {
        CudaError::UNKNOWN
    }
}

impl Faults {
    pub(super) fn arm(&mut self, call: &str, skip: usize, code: i32) {
        self.armed.push(Fault { call: Some((call.into(), code)), skip });
    }

    pub(super) fn arm_any(&mut self, skip: usize) {
        self.armed.push(Fault { call: None, skip });
    }

    pub(super) fn clear(&mut self) -> bool {
        !std::mem::take(&mut self.armed).is_empty()
    }

    pub(super) fn calls(&self, name: &str) -> u64 {
        self.calls.get(name).copied().unwrap_or(0)
    }

    pub(super) fn total_calls(&self) -> u64 {
        self.calls.values().sum()
    }

    /// Counts a call, and fails it if a fault is due. Faults that are due together fail one call each.
    pub(super) fn admit(&mut self, name: &'static str) -> Result<(), i32> {
        *self.calls.entry(name).or_default() += 1;
        let mut result = Ok(());
        self.armed.retain_mut(|fault| {
            let code = match &fault.call {
                Some((call, code)) if call == name => *code,
                None if !UNDOING.iter().any(|part| name.contains(part)) => plausible_code(name),
                _ => return true,
            };
            let fires = fault.skip == 0 && result.is_ok();
            fault.skip = fault.skip.saturating_sub(1);
            if fires {
                result = Err(code);
            }
            !fires
        });
        result
    }
}
