//! Whether this machine's MPI can share pool memory between the ranks of a node.

use std::process::Command;

use super::sample;
use crate::{Device, Error, PoolOptions, Result};

/// What a program on the `PATH` prints, or nothing if it is not there.
fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}

pub(super) fn try_sharing(device: &Device) -> Result<String> {
    let (buffer, _current) = (sample(device, PoolOptions::new())?, device.context().enter()?);
    if device.runtime().cuda().ipc_handle(buffer.address()).is_ok() {
        return Ok("pool memory has legacy IPC handles here, which is what a CUDA-aware MPI uses".into());
    }
    let ucx = output_of("ucx_info", &["-b"]);
    let ucx_has = |name| ucx.lines().any(|line| line.split_whitespace().eq(["#define", name, "1"]));
    let cause = if !ucx_has("HAVE_CUDA") {
        match output_of("ompi_info", &["--parsable", "--all"]).contains("built_with_cuda_support:value:true")
        {
            true => "Open MPI's own transport shares GPU memory only by legacy IPC",
            false => {
                "no CUDA-aware UCX or Open MPI is on the PATH to ask, and most MPIs have only legacy IPC"
            }
        }
    } else if ucx_has("HAVE_CUDA_FABRIC") && buffer.pool().info().handles.fabric {
        return Ok(
            "UCX shares pool memory by fabric handles; Open MPI's smcuda needs `dunnage run --ipc`".into()
        );
    } else if ucx_has("HAVE_DECL_SYS_PIDFD_GETFD") {
        return Ok(
            "UCX shares pool memory by fds, if ranks may trace each other; otherwise, and for Open MPI's \
                   smcuda, use `dunnage run --ipc`"
                .into(),
        );
    } else {
        "this UCX was built without its path for fd handles"
    };
    Err(Error::Unsupported {
        what: "messages in pool memory can take many times as long within a node",
        cause: cause.into(),
        remedy: "Start every rank with `dunnage run --ipc -- PROGRAM`, or choose the cuMemAlloc backing.",
    })
}
