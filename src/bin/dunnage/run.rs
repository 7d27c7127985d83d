//! `dunnage run`.
//!
//! It looks for the library in `../lib` and beside itself, and puts it first in `LD_PRELOAD`, after only a sanitizer's
//! runtime.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage::Settings;

use crate::paths::{self, HOW_TO_INSTALL};

const LIBRARY: &str = "libdunnage_hooks.so";

/// Become PROGRAM, with the free hooks preloaded. Under MPI: mpirun -np 4 dunnage run -- PROGRAM
#[derive(clap::Args)]
pub struct Arguments {
    /// The hooks library, if it is not installed with this command
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// Serve cudaMalloc from pools, and register or stage NCCL's operands. Give it to all ranks or to none
    #[arg(long)]
    zero_copy: bool,
    /// Answer legacy IPC for VMM memory, which a CUDA-aware MPI needs for its fast path. --zero-copy implies it
    #[arg(long)]
    ipc: bool,
    /// At exit, write a page of what was served, registered and staged. A rank's number goes before the extension
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// In an installed tree, or beside this program as cargo leaves it.
fn installed() -> Result<PathBuf, String> {
    let program = paths::program()?;
    let places = ["../lib", "../lib64", "."].map(|folder| program.with_file_name(folder).join(LIBRARY));
    places.into_iter().find(|place| place.is_file()).ok_or_else(|| {
        format!(
            "{LIBRARY} is neither beside {} nor in ../lib. {HOW_TO_INSTALL} Or pass --library.",
            program.display()
        )
    })
}

fn is_separator(byte: &u8) -> bool {
    b" :".contains(byte)
}

/// Such as `libasan.so.8` or `libclang_rt.tsan-x86_64.so`.
fn is_sanitizer(library: &[u8]) -> bool {
    let name = library.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    ["libasan.", "libhwasan.", "liblsan.", "libtsan.", "libclang_rt."]
        .iter()
        .any(|start| name.starts_with(start.as_bytes()))
}

/// The list of libraries to preload. Ours comes before any NCCL or driver that is on it, or their functions would be
/// called without it. Only a sanitizer's runtime, which insists on being first, stays ahead.
fn preload(ours: &[u8], given: &[u8]) -> Vec<u8> {
    let others = given.split(is_separator).filter(|other| !other.is_empty() && *other != ours);
    let (sanitizers, rest): (Vec<_>, Vec<_>) = others.partition(|other| is_sanitizer(other));
    [sanitizers, vec![ours], rest].concat().join(&b':')
}

/// A report is written as the program ends, which is too late to hear that it cannot be. The path is made absolute, as
/// the program may change its folder.
fn writable(report: &Path) -> Result<PathBuf, String> {
    let checked = std::path::absolute(report).and_then(|path| match path.parent() {
        Some(folder) if !path.is_dir() && !path.as_os_str().as_bytes().ends_with(b"/") => {
            tempfile::tempfile_in(folder).map_err(|error| error.kind().into()).map(|_| path.clone())
        }
        _ => Err(std::io::ErrorKind::IsADirectory.into()),
    });
    checked.map_err(|error| {
        format!(
            "cannot write the report {}: {error}. Name a file in a folder that you can write to.",
            report.display()
        )
    })
}

/// The settings that the flags stand for.
fn settings(arguments: &Arguments) -> Result<Vec<(&'static str, OsString)>, String> {
    let switches = [("DUNNAGE_ZERO_COPY", arguments.zero_copy), ("DUNNAGE_IPC", arguments.ipc)];
    let mut settings: Vec<_> = switches.iter().filter(|it| it.1).map(|it| (it.0, "on".into())).collect();
    // In a capture NCCL would register served memory by itself, also an NCCL whose operations we never see.
    if arguments.zero_copy && std::env::var_os("NCCL_GRAPH_REGISTER").is_none_or(|value| value.is_empty()) {
        settings.push(("NCCL_GRAPH_REGISTER", "0".into()));
    }
    if let Some(report) = &arguments.report {
        if !arguments.zero_copy
            && Settings::from_env().map_err(|error| error.to_string())?.zero_copy != Some(true)
        {
            return Err("--report tells what --zero-copy did. Add that flag.".into());
        }
        settings.push(("DUNNAGE_REPORT", writable(report)?.into()));
    }
    Ok(settings)
}

/// One of our flags after the program is the program's, which is probably a mistake unless `--` says so. It cannot be
/// refused, as the program may have a flag of that name.
fn warn_of_misplaced_flag(command: &[OsString]) {
    let misplaced = command.iter().find(|word| *word == "--zero-copy" || *word == "--ipc");
    if let Some(flag) = misplaced.filter(|_| std::env::args_os().all(|word| word != "--")) {
        eprintln!(
            "dunnage: {} comes after the program, which gets it. Put it before the program, or put -- before the program \
             if that is meant.",
            flag.display()
        );
    }
}

/// It replaces this process, so the launcher's signals, descriptors and exit status are the program's.
pub fn run(arguments: Arguments) -> Result<(), String> {
    warn_of_misplaced_flag(&arguments.command);
    let settings = settings(&arguments)?;
    let library = arguments.library.map_or_else(installed, Ok)?;
    let library = library.canonicalize().map_err(|error| format!("{}: {error}", library.display()))?;
    let ours = library.as_os_str().as_bytes();
    if !library.is_file() || ours.iter().any(is_separator) {
        return Err(format!(
            "{} cannot be preloaded: it must be a file whose path has no space or colon. Copy {LIBRARY} to such a \
             path, and pass that with --library.",
            library.display()
        ));
    }
    let preload = preload(ours, std::env::var_os("LD_PRELOAD").unwrap_or_default().as_bytes());
    let (program, rest) = arguments.command.split_first().expect("the parser requires a program");
    let error =
        Command::new(program).args(rest).envs(settings).env("LD_PRELOAD", OsStr::from_bytes(&preload)).exec();
    let remedy =
        if error.kind() == std::io::ErrorKind::NotFound { ". Give its path, as in ./solver." } else { "" };
    Err(format!("cannot run {}: {error}{remedy}", program.display()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_sanitizer_stays_ahead_of_the_hooks() {
        for (given, expected) in [
            ("", "/hooks.so"),
            ("libnccl.so.2 /hooks.so:", "/hooks.so:libnccl.so.2"),
            ("/lib/libasan.so.8:libnccl.so.2", "/lib/libasan.so.8:/hooks.so:libnccl.so.2"),
        ] {
            assert_eq!(super::preload(b"/hooks.so", given.as_bytes()), expected.as_bytes());
        }
    }
}
