//! The library's events as lines of text, for a callback or for standard error.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::{Debug, Write as _};
use std::io::Write as _;
use std::sync::{Mutex, OnceLock, PoisonError};

use dunnage::{Result, Settings};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

use crate::args::unknown;
use crate::call::{call, dunnage_status};

/// Log nothing.
pub const DUNNAGE_LOG_OFF: i32 = 0;
/// Failures that no status could report.
pub const DUNNAGE_LOG_ERROR: i32 = 1;
/// Also leaks, and clean-up that failed.
pub const DUNNAGE_LOG_WARN: i32 = 2;
/// Also fallbacks.
pub const DUNNAGE_LOG_INFO: i32 = 3;
/// Also each chunk and registration.
pub const DUNNAGE_LOG_DEBUG: i32 = 4;
/// Everything.
pub const DUNNAGE_LOG_TRACE: i32 = 5;

const LEVELS: [Level; 5] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];

/// Gets one line, without a newline, on any thread. It may not call dunnage.
pub type dunnage_log_fn =
    Option<unsafe extern "C" fn(user: *mut c_void, level: c_int, message: *const c_char)>;

#[derive(Clone, Copy)]
struct Sink {
    level: i32,
    callback: dunnage_log_fn,
    user: usize,
}

static SINK: Mutex<Sink> = Mutex::new(Sink { level: DUNNAGE_LOG_OFF, callback: None, user: 0 });

fn sink() -> std::sync::MutexGuard<'static, Sink> {
    SINK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn number(level: Level) -> i32 {
    LEVELS.iter().position(|known| *known == level).map_or(DUNNAGE_LOG_OFF, |position| position as i32 + 1)
}

/// Reads the settings and takes over events and panic messages, once. Both belong to this library's own copy of
/// the Rust runtime, so a Rust program that loads it keeps its own.
pub(crate) fn start() -> Result<()> {
    static STARTED: OnceLock<()> = OnceLock::new();
    if STARTED.get().is_none() {
        let level = Settings::from_env()?.log.map_or(DUNNAGE_LOG_OFF, number);
        STARTED.get_or_init(|| {
            sink().level = level;
            let _ = tracing::subscriber::set_global_default(Lines);
            std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        });
    }
    Ok(())
}

struct Lines;

impl Subscriber for Lines {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && dunnage::sys::not_forked().is_ok() && number(*metadata.level()) <= sink().level
    }

    fn event(&self, event: &Event<'_>) {
        let (mut line, level) = (String::new(), *event.metadata().level());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let Sink { callback, user, .. } = *sink();
        match callback {
            Some(callback) => {
                let line = CString::new(line.replace('\0', "")).unwrap_or_default();
                // SAFETY: the program gave this callback and its argument.
                unsafe { callback(user as *mut c_void, number(level), line.as_ptr()) }
            }
            None => drop(std::io::stderr().write_all(format!("dunnage {level}: {line}\n").as_bytes())),
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// Sends events up to `level` to `callback`, or to standard error if that is NULL. This overrides DUNNAGE_LOG.
/// Another thread may still be in the previous callback when this returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dunnage_set_log(
    level: c_int,
    callback: dunnage_log_fn,
    user: *mut c_void,
) -> dunnage_status {
    call(|| {
        if !(DUNNAGE_LOG_OFF..=DUNNAGE_LOG_TRACE).contains(&level) {
            return Err(unknown("level", level, "DUNNAGE_LOG_*"));
        }
        start().map(|()| *sink() = Sink { level, callback, user: user as usize })
    })
}
