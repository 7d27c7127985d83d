//! `dunnage run`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

const LIBRARY: &str = "libdunnage_hooks.so";

/// Become PROGRAM, with the free hooks preloaded. Under MPI: mpirun -np 4 dunnage run -- PROGRAM
#[derive(clap::Args)]
pub struct Arguments {
    /// The hooks library, if it is not installed with this command
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// In an installed tree, or beside this program as cargo leaves it.
fn installed() -> Result<PathBuf, String> {
    let program =
        std::env::current_exe().map_err(|error| format!("cannot find this program's file: {error}"))?;
    let places = ["../lib", "../lib64", "."].map(|folder| program.with_file_name(folder).join(LIBRARY));
    places.into_iter().find(|place| place.is_file()).ok_or_else(|| {
        format!(
            "{LIBRARY} is neither beside {} nor in ../lib. Install with ffi/install.sh, or pass --library.",
            program.display()
        )
    })
}

/// It replaces this process, so the launcher's signals, descriptors and exit status are the program's.
pub fn run(arguments: Arguments) -> Result<(), String> {
    let library = arguments.library.map_or_else(installed, Ok)?;
    let library = library.canonicalize().map_err(|error| format!("{}: {error}", library.display()))?;
    let is_separator = |byte: &u8| b" :".contains(byte);
    let ours = library.as_os_str().as_bytes();
    if !library.is_file() || ours.iter().any(is_separator) {
        return Err(format!(
            "{} cannot be preloaded: it must be a file whose path has no space or colon. Copy {LIBRARY} to such a \
             path, and pass that with --library.",
            library.display()
        ));
    }
    // Last, because a sanitizer's runtime insists on being first.
    let mut preload = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if !preload.as_bytes().split(is_separator).any(|other| other == ours) {
        preload.push(if preload.is_empty() { "" } else { ":" });
        preload.push(&library);
    }
    let (program, rest) = arguments.command.split_first().expect("the parser requires a program");
    let error = Command::new(program).args(rest).env("LD_PRELOAD", preload).exec();
    Err(format!("cannot run {}: {error}", program.display()))
}
