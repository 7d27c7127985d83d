//! A callback registrar that only counts.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dunnage::{PointerInfo, Register, Registrar, RegistrarOptions, Runtime};

/// The number of registrations so far.
#[derive(Clone, Default)]
pub struct Registrations(Arc<AtomicUsize>);

impl Registrations {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Register for Registrations {
    fn register(&self, _: &PointerInfo) -> Result<usize, Box<dyn Error + Send + Sync>> {
        Ok(self.0.fetch_add(1, Ordering::Relaxed) + 1)
    }

    fn deregister(&self, _: usize, _: usize, _: usize) {}
}

pub fn counting_registrar(runtime: &Runtime) -> dunnage::Result<(Registrar, Registrations)> {
    let count = Registrations::default();
    Ok((Registrar::custom(runtime, "counter", count.clone(), RegistrarOptions::new())?, count))
}
