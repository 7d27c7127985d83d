//! Objects that are reused but never freed.
//!
//! A lookup follows pointers without a lock while another thread may be removing what they point to. The memory
//! stays an object of the same type, made of atomics, so a late reader sees a wrong answer at worst, which it
//! detects. Their number is bounded by the most that were ever in use at once.

use std::ptr::{from_ref, null_mut};
use std::sync::{Mutex, PoisonError};

use crate::sync::{AtomicPtr, Ordering};

/// The unused objects of one type.
pub(super) struct Spares<T: 'static>(Mutex<Vec<&'static T>>);

impl<T: Default> Spares<T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub(super) fn take(&self) -> &'static T {
        let mut spares = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if spares.is_empty() {
            // In batches, so that neighbours share pages and carry no allocator header or padding.
            let batch = (4096 / size_of::<T>()).max(1);
            spares.extend((0..batch).map(|_| T::default()).collect::<Vec<_>>().leak().iter().rev());
        }
        spares.pop().expect("a batch was just added")
    }

    pub(super) fn give(&self, spare: &'static T) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(spare);
    }
}

/// An atomic `Option<&'static T>`.
pub(super) struct Link<T: 'static>(AtomicPtr<T>);

impl<T> Default for Link<T> {
    fn default() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }
}

#[inline]
fn pointer<T>(target: Option<&'static T>) -> *mut T {
    target.map_or(null_mut(), |target| from_ref(target).cast_mut())
}

impl<T: Sync> Link<T> {
    #[inline]
    pub(super) fn load(&self, order: Ordering) -> Option<&'static T> {
        // SAFETY: only null and `&'static T` are ever stored.
        unsafe { self.0.load(order).as_ref() }
    }

    #[inline]
    pub(super) fn store(&self, target: Option<&'static T>, order: Ordering) {
        self.0.store(pointer(target), order);
    }

    /// Sets an empty link, sequentially consistently.
    #[inline]
    pub(super) fn claim(&self, target: &'static T) -> bool {
        self.0
            .compare_exchange(null_mut(), pointer(Some(target)), Ordering::SeqCst, Ordering::Relaxed)
            .is_ok()
    }
}
