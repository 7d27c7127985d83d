//! `dunnage paths`, and where this command finds the rest of its installed tree.

use std::path::PathBuf;

use clap::ValueEnum;

/// What to do where only the command is installed.
pub const HOW_TO_INSTALL: &str = "`cargo install` gives only this command. For the libraries and the hooks, run \
     `pip install .` or `ffi/install.sh PREFIX` in a checkout of dunnage's repository, or install its wheel or tarball, \
     and use the command that comes with them.";

/// Print the folders of the installed tree, for build systems
#[derive(clap::Args)]
pub struct Arguments {
    /// Print only this one, without its name
    folder: Option<Folder>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Folder {
    /// The whole tree, for CMAKE_PREFIX_PATH
    Prefix,
    /// The headers and the Fortran modules' source
    Include,
    /// The libraries and the hooks
    Lib,
    /// For dunnage_DIR
    Cmake,
    /// For PKG_CONFIG_PATH
    Pkgconfig,
    /// The stand-in libraries, for LD_LIBRARY_PATH
    Sim,
}

impl Folder {
    fn within(self, mut prefix: PathBuf) -> PathBuf {
        prefix.extend(match self {
            Self::Prefix => None,
            Self::Include => Some("include"),
            Self::Lib => Some("lib"),
            Self::Cmake => Some("lib/cmake/dunnage"),
            Self::Pkgconfig => Some("lib/pkgconfig"),
            Self::Sim => Some("lib/dunnage/sim"),
        });
        prefix
    }
}

/// This command's own file.
pub fn program() -> Result<PathBuf, String> {
    std::env::current_exe().map_err(|error| format!("cannot find this program's file: {error}"))
}

pub fn run(arguments: Arguments) -> Result<(), String> {
    let program = program()?;
    let prefix = program.ancestors().nth(2).filter(|prefix| prefix.join("include/dunnage.h").is_file());
    let prefix = prefix
        .ok_or_else(|| format!("{} is not in an installed tree. {HOW_TO_INSTALL}", program.display()))?;
    match arguments.folder {
        Some(folder) => println!("{}", folder.within(prefix.into()).display()),
        None => Folder::value_variants().iter().for_each(|folder| {
            let name = folder.to_possible_value().unwrap_or_default();
            println!("{:10}{}", name.get_name(), folder.within(prefix.into()).display());
        }),
    }
    Ok(())
}
