//! `dunnage report`.

mod adoption;
mod files;
mod layout;
mod page;
mod text;

use std::path::PathBuf;

use dunnage::Snapshot;
use dunnage::adopt::Summary;

/// Draw a snapshot as one HTML page: chunks, buffers, labels, registrations and fallbacks
#[derive(clap::Args)]
pub struct Arguments {
    /// What dunnage_snapshot or Snapshot::to_json gave, or - for standard input
    #[arg(value_name = "SNAPSHOT.json")]
    snapshot: PathBuf,
    /// Where the page goes, or - for standard output [default: SNAPSHOT.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(Arguments { snapshot: input, output }: Arguments) -> Result<(), String> {
    let name = if files::is_standard(&input) { "standard input".as_ref() } else { input.as_path() };
    let about_input = |message: String| format!("{}: {message}", name.display());
    let (json, source) = files::read(&input).map_err(about_input)?;
    let snapshot = Snapshot::from_json(&json).map_err(|error| about_input(error.to_string()))?;
    let summary = Summary::in_snapshot(&json).map_err(|error| about_input(error.to_string()))?;
    let file = name.file_name().unwrap_or_default().to_string_lossy();
    let page =
        page::render(&snapshot, summary.as_ref(), summary.as_ref().map_or(&file, |summary| &summary.title));
    let output = output.unwrap_or_else(|| files::default_output(&input));
    files::write(&output, &page, &source).map_err(|error| {
        format!("cannot write {}: {error}. Choose another place with --output.", output.display())
    })?;
    if !files::is_standard(&output) {
        eprintln!("wrote {}", output.display());
    }
    Ok(())
}
