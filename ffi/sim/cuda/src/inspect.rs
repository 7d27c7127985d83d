//! What `dunnage_sim.h` declares and documents: a C test's view of the simulator.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::Relaxed;

use dunnage::sim::Sim;
use dunnage::sys::cuda::RawStream;

use crate::export::status;
use crate::process::{CALLS_AFTER_FORK, process};

fn with<T: Default>(action: impl FnOnce(&Sim) -> T) -> T {
    process().map(|process| action(&process.sim)).unwrap_or_default()
}

unsafe fn text<'a>(name: *const c_char) -> &'a str {
    name.as_ref().and_then(|_| CStr::from_ptr(name).to_str().ok()).unwrap_or_default()
}

unsafe fn put_lines(lines: Vec<String>, buffer: *mut c_char, capacity: usize) -> usize {
    if !buffer.is_null() && capacity > 0 {
        let all = lines.join("\n");
        let length = all.len().min(capacity - 1);
        buffer.copy_from(all.as_ptr().cast(), length);
        buffer.add(length).write(0);
    }
    lines.len()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dunnage_sim_take_breaches(buffer: *mut c_char, capacity: usize) -> usize {
    put_lines(with(Sim::take_breaches), buffer, capacity)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dunnage_sim_leaks(buffer: *mut c_char, capacity: usize) -> usize {
    put_lines(with(Sim::leaks), buffer, capacity)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dunnage_sim_count(name: *const c_char) -> i64 {
    let count = match text(name) {
        "calls_after_fork" => Some(CALLS_AFTER_FORK.load(Relaxed)),
        name => with(|sim| match name {
            "calls" => Some(sim.total_calls()),
            "host_waits" => Some(sim.host_waits()),
            "zero_copy_transfers" => Some(sim.zero_copy_transfers()),
            "staged_transfers" => Some(sim.staged_transfers()),
            "unmapped_while_registered" => Some(sim.unmapped_while_registered()),
            _ => sim.usage().get(name).map(|count| count as u64),
        }),
    };
    count.map_or(-1, |count| count as i64)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dunnage_sim_calls(function: *const c_char) -> u64 {
    with(|sim| sim.calls(text(function)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dunnage_sim_fail(function: *const c_char, skip: usize, code: c_int) {
    with(|sim| if function.is_null() { sim.fail_any(skip) } else { sim.fail(text(function), skip, code) });
}

#[unsafe(no_mangle)]
extern "C" fn dunnage_sim_clear_faults() -> c_int {
    with(Sim::clear_faults).into()
}

#[unsafe(no_mangle)]
extern "C" fn dunnage_sim_stall(stream: RawStream) -> c_int {
    status(|| Ok(process()?.sim.stall(stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn dunnage_sim_run_all() {
    with(Sim::run_all);
}
