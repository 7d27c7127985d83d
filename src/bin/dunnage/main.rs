//! The `dunnage` command.

mod doctor;

use std::process::ExitCode;

use clap::Parser;

/// Pooled CUDA workspace with NCCL and GDRCopy registrations that are never stale.
#[derive(Parser)]
#[command(version)]
enum Command {
    Doctor(doctor::Arguments),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Doctor(arguments) => doctor::run(arguments),
    };
    result.map_or_else(
        |message| {
            eprintln!("dunnage: {message}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
