//! Ends the process at a hang, a panic or a warning from the library, and says what each thread was doing.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracing::{Event, Level, Metadata, Subscriber, span};

/// How long one step may take. The slowest is the first communicator's start.
const PATIENCE: Duration = Duration::from_secs(45);

struct Activity {
    task: &'static str,
    step: [&'static str; 2],
    since: Instant,
}

static ACTIVITIES: Mutex<BTreeMap<usize, Activity>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Zero for a rank's main thread.
    static THREAD: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

fn activities() -> MutexGuard<'static, BTreeMap<usize, Activity>> {
    ACTIVITIES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn name_thread(number: usize) {
    THREAD.set(number);
}

/// Watches this thread, which begins a task.
pub fn task(task: &'static str) {
    activities().insert(THREAD.get(), Activity { task, step: ["at", "its start"], since: Instant::now() });
}

/// Notes how far this thread is in its task.
pub fn step(how: &'static str, what: &'static str) {
    if let Some(activity) = activities().get_mut(&THREAD.get()) {
        (activity.step, activity.since) = ([how, what], Instant::now());
    }
}

/// Stops watching this thread, which ends or waits for watched ones.
pub fn rest() {
    activities().remove(&THREAD.get());
}

fn fail(why: &str) -> ! {
    eprintln!("FAILED: {why}");
    for (thread, Activity { task, step: [how, what], since }) in activities().iter() {
        eprintln!("  thread {thread}: {task}: {how} {what}, for {:.3?}", since.elapsed());
    }
    // SAFETY: it only ends the process. Exit handlers are skipped, as the driver's would wait for a stuck kernel.
    unsafe { libc::_exit(1) }
}

pub fn start() {
    task("starting");
    std::panic::set_hook(Box::new(|panic| fail(&format!("thread {} {panic}", THREAD.get()))));
    tracing::subscriber::set_global_default(Warnings).unwrap();
    std::thread::spawn(|| {
        while activities().values().all(|activity| activity.since.elapsed() < PATIENCE) {
            std::thread::sleep(Duration::from_secs(1));
        }
        fail(&format!("a thread has made no progress for {PATIENCE:?}"))
    });
}

/// What goes wrong in a destructor or a hook shows only as a warning.
struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        fail(&format!("thread {} got a warning: {event:?}", THREAD.get()))
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
