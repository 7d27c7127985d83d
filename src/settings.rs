//! The `DUNNAGE_*` environment variables, all declared here. docs/settings.md has the same table.

use std::ffi::OsString;
use std::path::PathBuf;

use tracing::Level;

use crate::memory::{Backing, HandlePolicy};
use crate::parse::{Parsed, choice, number, plain, size, switch};
use crate::{Error, Result};

macro_rules! settings {
    ($($(#[$doc:meta])* $variable:ident => $field:ident: $type:ty = $parse:expr,)*) => {
        /// What the environment asks for. The [default runtime](crate::Runtime::system) reads it once, when it
        /// starts, and options that a program sets win over it. `None` stands for the built-in default.
        #[derive(Debug, Clone, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Settings {
            $(#[doc = concat!("`", stringify!($variable), "`:")] $(#[$doc])* pub $field: Option<$type>,)*
            /// `DUNNAGE_REPORT`: where a program under `DUNNAGE_ZERO_COPY` leaves its report. It is taken as it is.
            pub report: Option<PathBuf>,
        }

        impl Settings {
            const VARIABLES: &[&str] = &[$(stringify!($variable)),*];

            fn read(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
                let report = lookup("DUNNAGE_REPORT").filter(|path| !path.is_empty()).map(PathBuf::from);
                Ok(Self { $($field: value(stringify!($variable), &lookup, $parse)?,)* report })
            }
        }
    };
}

settings! {
    /// where pools get their memory.
    DUNNAGE_BACKING => backing: Backing = |text| backing(text).map(Some),
    /// which handle types VMM memory gets.
    DUNNAGE_HANDLES => handles: HandlePolicy = |text| handles(text).map(Some),
    /// whether other devices can use a pool's memory.
    DUNNAGE_PEER_ACCESS => peer_access: bool = |text| switch(text).map(Some),
    /// the most bytes that each pool takes.
    DUNNAGE_POOL_LIMIT => pool_limit: usize = |text| limit(text).map(Some),
    /// the most bytes of idle chunks that each pool keeps.
    DUNNAGE_POOL_MAX_IDLE => pool_max_idle: usize = |text| limit(text).map(Some),
    /// the least that a pool grows by.
    DUNNAGE_POOL_CHUNK_BYTES => pool_chunk_bytes: usize = |text| size(text).map(Some),
    /// whether the libfabric override fails where it has no progress-safe route, instead of taking another.
    DUNNAGE_REQUIRE_PROGRESS_SAFE => require_progress_safe: bool = |text| switch(text).map(Some),
    /// whether the preloaded library serves `cudaMalloc` from pools, and registers or stages NCCL's operands.
    DUNNAGE_ZERO_COPY => zero_copy: bool = |text| switch(text).map(Some),
    /// whether the preloaded library answers the legacy IPC calls for VMM memory. `DUNNAGE_ZERO_COPY` implies it.
    DUNNAGE_IPC => ipc: bool = |text| switch(text).map(Some),
    /// what libdunnage writes to standard error. Rust programs install a `tracing` subscriber instead.
    DUNNAGE_LOG => log: Level = level,
}

impl Settings {
    pub(crate) fn answers_ipc(&self) -> bool {
        [self.ipc, self.zero_copy].contains(&Some(true))
    }

    /// The `DUNNAGE_*` variables that neither we nor the stand-ins read. They are no error, as a site may have its own.
    pub(crate) fn unknown_variables() -> Vec<String> {
        let is_known = |name: &str| {
            Self::VARIABLES.contains(&name)
                || ["DUNNAGE_REPORT", "DUNNAGE_SIM_PROFILE", "DUNNAGE_SIM_FAULTS"].contains(&name)
        };
        let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        names.filter(|name| name.to_uppercase().starts_with("DUNNAGE_") && !is_known(name)).collect()
    }

    /// Reads the environment. An empty variable counts as unset, and a bad value is an error that names it.
    pub fn from_env() -> Result<Self> {
        Self::read(|variable| std::env::var_os(variable))
    }
}

fn value<T>(
    variable: &str,
    lookup: impl Fn(&str) -> Option<OsString>,
    parse: impl Fn(&str) -> Parsed<Option<T>>,
) -> Result<Option<T>> {
    let given = lookup(variable).unwrap_or_default();
    match plain(&given.to_string_lossy()).as_str() {
        "" => Ok(None),
        text => parse(text).map_err(|expected| {
            Error::invalid(format!("{variable} is {given:?}. Set it to {expected}, or unset it."))
        }),
    }
}

fn backing(text: &str) -> Parsed<Backing> {
    match text.strip_prefix("host_numa:") {
        Some(node) => number(node.trim()).map(|node| Backing::HostNuma(Some(node))),
        None => choice(
            text,
            &[
                ("vmm", Backing::Vmm),
                ("mem_alloc", Backing::MemAlloc),
                ("host_numa", Backing::HostNuma(None)),
            ],
        ),
    }
    .map_err(|_| "vmm, mem_alloc, host_numa or host_numa:NODE".into())
}

fn handles(text: &str) -> Parsed<HandlePolicy> {
    choice(text, &[("auto", HandlePolicy::Auto), ("fabric", HandlePolicy::Fabric), ("fd", HandlePolicy::Fd)])
}

fn limit(text: &str) -> Parsed<usize> {
    if text == "unlimited" {
        Ok(usize::MAX)
    } else {
        size(text).map_err(|expected| expected + " or unlimited")
    }
}

fn level(text: &str) -> Parsed<Option<Level>> {
    match (switch(text), text) {
        (Ok(on), _) => Ok(on.then_some(Level::INFO)),
        (_, "warning") => Ok(Some(Level::WARN)),
        _ => text.parse().map(Some).map_err(|_| "off, error, warn, info, debug or trace".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variable: &str, text: &str) -> Result<Settings> {
        Settings::read(|asked| (asked == variable).then(|| text.into()))
    }

    #[test]
    fn values_are_taken_as_people_type_them() {
        let sizes = [
            ("512M", 512 << 20),
            ("2GiB", 2 << 30),
            (" 2 gb ", 2 << 30),
            ("1.5g", 3 << 29),
            ("4096", 4096),
            ("8Mi", 8 << 20),
            ("0", 0),
            ("Unlimited", usize::MAX),
        ];
        for (text, bytes) in sizes {
            assert_eq!(with("DUNNAGE_POOL_LIMIT", text).unwrap().pool_limit, Some(bytes), "{text}");
        }
        for (text, on) in
            [("on", true), ("TRUE", true), ("1", true), ("Yes", true), ("OFF", false), ("0", false)]
        {
            assert_eq!(with("DUNNAGE_PEER_ACCESS", text).unwrap().peer_access, Some(on), "{text}");
        }
        assert_eq!(with("DUNNAGE_BACKING", "Host-NUMA:1").unwrap().backing, Some(Backing::HostNuma(Some(1))));
        assert_eq!(with("DUNNAGE_LOG", "WARN").unwrap().log, Some(Level::WARN));
        assert_eq!(with("DUNNAGE_LOG", "off").unwrap(), Settings::default());
        assert_eq!(with("DUNNAGE_HANDLES", " ").unwrap(), Settings::default());
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for variable in Settings::VARIABLES {
            for text in ["plenty", "-1", "1.5", "2 gbb", "1.2.3M", "M", "99999999999T", "5ib", "é"] {
                let message = with(variable, text).unwrap_err().to_string();
                assert!(message.starts_with(variable) && message.contains(text), "{message}");
            }
        }
    }

    #[test]
    fn the_manual_lists_every_variable() {
        let rows = include_str!("../docs/settings.md")
            .lines()
            .filter_map(|line| line.strip_prefix("| `")?.split('`').next());
        assert_eq!(rows.collect::<Vec<_>>(), [Settings::VARIABLES, &["DUNNAGE_REPORT"]].concat());
    }
}
