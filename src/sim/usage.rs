//! What is live in a simulator.

use super::state::State;

macro_rules! usage {
    ($($field:ident $text:literal,)*) => {
        /// What is live in a simulator. All zero means that nothing has leaked.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Usage {
            $(#[doc = concat!("The number of ", $text, ".")] pub $field: usize,)*
        }

        impl Usage {
            /// The field of this name.
            pub fn get(&self, name: &str) -> Option<usize> {
                [$((stringify!($field), self.$field),)*].into_iter().find(|row| row.0 == name).map(|row| row.1)
            }

            pub(super) fn lines(&self) -> Vec<String> {
                let live = [$((self.$field, $text),)*].into_iter().filter(|row| row.0 != 0);
                live.map(|(count, text)| format!("{count} {text}")).collect()
            }
        }
    };
}

usage! {
    device_bytes "bytes of device memory",
    host_bytes "bytes of pinned, managed and host NUMA memory",
    handles "references to physical handles",
    exports "released physical handles that a descriptor or an importer still holds",
    reservations "address reservations",
    reserved_bytes "bytes of reserved addresses",
    mappings "VMM mappings",
    allocations "allocations and host registrations",
    streams "streams",
    events "events",
    graphs "graphs and open captures",
    executables "graph executables",
    contexts "created contexts and retains of primary contexts",
    communicators "NCCL communicators",
    nccl_records "NCCL records",
    nccl_windows "NCCL windows",
    gdr_handles "GDRCopy handles",
    pins "GDRCopy pins",
    pinned_bytes "bytes pinned by GDRCopy",
    cpu_mappings "GDRCopy CPU mappings",
}

impl State {
    pub(super) fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        self.contexts.count(&mut usage);
        self.memory.count(&mut usage);
        self.streams.count(&mut usage);
        self.graphs.count(&mut usage);
        self.nccl.count(&mut usage);
        self.gdr.count(&mut usage);
        usage
    }
}
