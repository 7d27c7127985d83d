//! The policy for programs that know nothing of dunnage: which allocations are served from pools, which of NCCL's
//! operands are registered or staged, and how VMM memory passes through legacy IPC.
//!
//! The preloaded library offers each hooked call to the function that [`answer_to`] names. Those are in `calls`, and
//! only read arguments and write results. It is not part of the interface.

mod aliases;
mod batch;
mod calls;
mod communicator;
mod homes;
mod ipc;
mod operands;
mod served;
mod summary;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};

pub use calls::answer_to;
pub use summary::{Count, Summary};

pub use crate::sys::frees::Answer;
use crate::sys::frees::Offer;
use crate::sys::{at_exit, forked};
use crate::{Runtime, Settings};
use communicator::Communicators;
use homes::Homes;
use ipc::{Exporter, Importer};
use served::Served;
use summary::Tally;

/// A rank that went on without its settings would hang the others, so a bad one ends the process.
static SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| Settings::from_env().unwrap_or_else(|error| give_up(error)));

fn give_up(cause: impl std::fmt::Display) -> ! {
    complain(cause);
    // SAFETY: it has no precondition. Exit handlers are skipped, as they could make calls that wait for this one.
    unsafe { libc::_exit(1) }
}

/// The program has no other way to learn of a cause.
fn complain(cause: impl std::fmt::Display) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("dunnage: {cause}\n").as_bytes());
}

/// All that dunnage keeps for an unmodified program.
struct Adopter {
    runtime: Runtime,
    homes: Homes,
    served: Served,
    communicators: Communicators,
    exporter: Exporter,
    importer: Importer,
    tally: Tally,
}

static ADOPTER: OnceLock<Adopter> = OnceLock::new();

impl Adopter {
    /// The process's one, if a call has needed it. A forked child has none.
    fn started() -> Option<&'static Self> {
        ADOPTER.get().filter(|_| !forked())
    }

    /// Starts it if need be. `None` until the program has initialised the driver.
    fn start(offer: &Offer) -> Option<&'static Self> {
        if ADOPTER.get().is_none() {
            // This takes the loader's lock, so no other thread may be waiting for it.
            let runtime = Runtime::new(offer.driver()?).unwrap_or_else(|error| give_up(error));
            runtime.0.quarantine.switch_off();
            runtime.0.unmaps_are_idle.store(true, Relaxed);
            let adopter = Self {
                homes: Homes::new(&runtime, &SETTINGS),
                served: Served::default(),
                communicators: Communicators::default(),
                exporter: Exporter::default(),
                importer: Importer::default(),
                tally: Tally::new(SETTINGS.report.as_deref()),
                runtime,
            };
            if ADOPTER.set(adopter).is_ok() {
                at_exit(report);
            }
        }
        Self::started()
    }
}

extern "C" fn report() {
    if let Some(Err(error)) = Adopter::started().map(|adopter| adopter.tally.write(&adopter.runtime)) {
        complain(error);
    }
}
