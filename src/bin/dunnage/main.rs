//! The `dunnage` command.

mod doctor;
mod paths;
mod report;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// Pooled CUDA workspace with NCCL and GDRCopy registrations that are never stale.
#[derive(Parser)]
#[command(version)]
enum Command {
    Doctor(doctor::Arguments),
    Paths(paths::Arguments),
    Report(report::Arguments),
    Run(run::Arguments),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Paths(arguments) => paths::run(arguments),
        Command::Report(arguments) => report::run(arguments),
        Command::Run(arguments) => run::run(arguments),
    };
    result.map_or_else(
        |message| {
            eprintln!("dunnage: {message}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
