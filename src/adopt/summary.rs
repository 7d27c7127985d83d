//! What was served, registered and staged, and the report of it at exit.
//!
//! A page's number is the first of `RANK`, `OMPI_COMM_WORLD_RANK`, `PMIX_RANK`, `PMI_RANK` and `SLURM_PROCID` that is
//! set, or else the rank in the first communicator.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use super::operands::Fate;
use crate::sync::Mutex;
use crate::sys::file_of;
use crate::sys::nccl::Verb;
use crate::{Error, Result, Runtime, Snapshot};

/// Where launchers put a process's rank. Those of inner launchers come first.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"];

/// The calls of one function that had one outcome, for one reason.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs, reason = "they are the report's columns")]
pub struct Count {
    pub call: String,
    pub outcome: String,
    pub why: String,
    pub calls: u64,
    pub bytes: u64,
}

/// What one process's report adds to its snapshot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Summary {
    /// The program, and its rank if it has one.
    pub title: String,
    /// The calls of `cudaMalloc` and its pitched form.
    pub allocations: Vec<Count>,
    /// NCCL's operations.
    pub operations: Vec<Count>,
}

impl Summary {
    /// The summary in a snapshot's JSON, if it has one.
    pub fn in_snapshot(json: &str) -> serde_json::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Extended {
            zero_copy: Option<Summary>,
        }
        serde_json::from_str::<Extended>(json.trim_start_matches('\u{feff}')).map(|it| it.zero_copy)
    }
}

#[derive(Default)]
struct Counts {
    /// Calls and bytes, by function and by why they were not served.
    allocations: BTreeMap<(&'static str, Option<&'static str>), (u64, u64)>,
    operations: BTreeMap<(Verb, Fate), (u64, u64)>,
    /// The process's rank in the first communicator that it used.
    first_rank: Option<i32>,
}

/// It counts only if a report was asked for.
pub(super) struct Tally(Option<(PathBuf, Mutex<Counts>)>);

fn add((calls, total): &mut (u64, u64), is_new: bool, bytes: usize) {
    (*calls, *total) = (*calls + u64::from(is_new), total.saturating_add(bytes as u64));
}

fn row(call: &str, (outcome, why): (&str, &str), &(calls, bytes): &(u64, u64)) -> Count {
    Count { call: call.into(), outcome: outcome.into(), why: why.into(), calls, bytes }
}

fn describe(fate: Fate) -> (&'static str, &'static str) {
    match fate {
        Fate::Registered { is_served: true } => ("registered", "it was served from a pool"),
        Fate::Registered { is_served: false } => ("registered", "it is another allocator's VMM memory"),
        Fate::Claimed => ("passed through", "the program registered it, or put it in a window"),
        Fate::Staged(why) => ("staged", why),
        Fate::LeftAlone(why) => ("left alone", why),
    }
}

impl Tally {
    pub(super) fn new(report: Option<&Path>) -> Self {
        Self(report.map(|path| (std::path::absolute(path).unwrap_or_else(|_| path.into()), Mutex::default())))
    }

    fn count(&self, change: impl FnOnce(&mut Counts)) {
        if let Some((_, counts)) = &self.0 {
            change(&mut counts.lock());
        }
    }

    pub(super) fn note_allocation(
        &self,
        call: &'static str,
        bytes: usize,
        why_not_served: Option<&'static str>,
    ) {
        self.count(|counts| add(counts.allocations.entry((call, why_not_served)).or_default(), true, bytes));
    }

    pub(super) fn note_operation(&self, verb: Verb, operands: &[(Fate, usize)]) {
        self.count(|counts| {
            let mut seen = BTreeSet::new();
            for &(fate, bytes) in operands {
                add(counts.operations.entry((verb, fate)).or_default(), seen.insert(fate), bytes);
            }
        });
    }

    pub(super) fn note_rank(&self, rank: i32) {
        self.count(|counts| _ = counts.first_rank.get_or_insert(rank));
    }

    /// Writes the report, if one was asked for.
    pub(super) fn write(&self, runtime: &Runtime) -> Result<()> {
        #[derive(Serialize)]
        struct Extended {
            #[serde(flatten)]
            snapshot: Snapshot,
            zero_copy: Summary,
        }
        let Some((path, counts)) = &self.0 else { return Ok(()) };
        let counts = std::mem::take(&mut *counts.lock());
        let rank = RANK_VARIABLES
            .iter()
            .find_map(|name| std::env::var(name).ok()?.parse().ok())
            .or(counts.first_rank);
        let program = std::env::args_os().next().unwrap_or_default();
        let program = Path::new(&program).file_name().unwrap_or_default().display();
        let zero_copy = Summary {
            title: rank.map_or_else(|| program.to_string(), |rank| format!("{program}, rank {rank}")),
            allocations: (counts.allocations.iter())
                .map(|((call, why), count)| {
                    row(call, why.map_or(("served", ""), |why| ("left to the driver", why)), count)
                })
                .collect(),
            operations: (counts.operations.iter())
                .map(|((verb, fate), count)| row(verb.name(), describe(*fate), count))
                .collect(),
        };
        let path = rank.map_or_else(|| path.clone(), |rank| numbered(path, rank));
        let json = serde_json::to_vec(&Extended { snapshot: runtime.snapshot()?, zero_copy })
            .expect("plain data always serialises");
        draw(&json, &path)
            .map_err(|cause| Error::invalid(format!("no report was written to {}: {cause}", path.display())))
    }
}

/// `report.html` becomes `report.3.html`.
fn numbered(path: &Path, rank: i32) -> PathBuf {
    let mut extension = std::ffi::OsString::from(rank.to_string());
    extension.extend(path.extension().into_iter().flat_map(|old| [".".as_ref(), old]));
    path.with_extension(extension)
}

/// Has the `dunnage` command that was installed with this library draw the page.
fn draw(json: &[u8], page: &Path) -> Result<(), String> {
    let library = PathBuf::from(file_of(draw as *const () as usize).unwrap_or_default());
    let command = ["../bin/dunnage", "dunnage"]
        .map(|place| library.with_file_name(place))
        .into_iter()
        .find(|it| it.is_file());
    let mut command = Command::new(command.unwrap_or_else(|| "dunnage".into()));
    command.args(["report", "-", "--output"]).arg(page).env_remove("LD_PRELOAD");
    let mut child = (command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()).map_err(|error| {
        format!("cannot run dunnage: {error}. Install it with ffi/install.sh, or put it on PATH.")
    })?;
    let _shows_in_its_output = child.stdin.take().map(|mut input| input.write_all(json));
    // A program that ignores SIGCHLD cannot be told the status, so the message is what counts.
    let said =
        child.stderr.take().map(std::io::read_to_string).and_then(std::io::Result::ok).unwrap_or_default();
    let _ = child.wait();
    if said.starts_with("wrote ") {
        Ok(())
    } else {
        Err(said.trim_start_matches("dunnage: ").trim_end().into())
    }
}
