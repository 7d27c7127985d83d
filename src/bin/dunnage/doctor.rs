//! `dunnage doctor`.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};

use dunnage::Diagnosis;
use dunnage::sim::{Profile, Sim};
use dunnage::sys::System;

/// Show what this machine gives, and for each "no" the cause and the remedy
#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Fail unless these work on every device, such as vmm,fabric,nccl
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    require: Vec<String>,
    /// Examine the simulator, with this profile
    #[arg(long, value_name = "PROFILE", num_args = 0..=1, default_missing_value = "")]
    sim: Option<Profile>,
}

pub fn run(arguments: Arguments) -> Result<(), String> {
    let diagnosis = match arguments.sim {
        Some(profile) => Diagnosis::of(Sim::new(profile)),
        None => Diagnosis::of(System),
    };
    let text = if arguments.json { diagnosis.to_json() + "\n" } else { diagnosis.to_string() };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.to_string()),
        _ => {}
    }
    let tried: BTreeSet<_> = diagnosis.findings.iter().map(|finding| finding.name).collect();
    match arguments.require.iter().find(|name| !diagnosis.works(name)) {
        Some(name) if tried.contains(name.as_str()) => {
            Err(format!("`{name}` was required, and its finding says no"))
        }
        Some(name) => Err(format!(
            "`{name}` was required, and was not tried. Check its spelling, and the driver. These were: {}",
            Vec::from_iter(tried).join(", ")
        )),
        None => Ok(()),
    }
}
