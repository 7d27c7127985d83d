//! Assertions that print every value and fail at the end, so that one run on a new driver shows all differences.

use std::cell::RefCell;
use std::fmt::Debug;

use dunnage::sys::cuda::CudaResult;

#[derive(Default)]
pub struct Facts(RefCell<Vec<String>>);

impl Facts {
    pub fn equal<T: Debug + PartialEq>(&self, what: &str, found: T, expected: T) {
        if found == expected {
            println!("{what}: {found:?}");
        } else {
            let line = format!("{what}: {found:?}, but expected {expected:?}");
            println!("DIFFERS {line}");
            self.0.borrow_mut().push(line);
        }
    }

    pub fn holds(&self, what: &str, found: bool) {
        self.equal(what, found, true);
    }

    pub fn code<T>(&self, what: &str, result: CudaResult<T>, expected: i32) {
        self.equal(what, code(result), expected);
    }

    pub fn gives<T: Debug + PartialEq>(&self, what: &str, result: CudaResult<T>, expected: Result<T, i32>) {
        self.equal(what, result.map_err(|error| error.code), expected);
    }
}

impl Drop for Facts {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.0.borrow().is_empty(), "{:#?}", self.0.borrow());
    }
}

pub fn code<T>(result: CudaResult<T>) -> i32 {
    result.err().map_or(0, |error| error.code)
}
