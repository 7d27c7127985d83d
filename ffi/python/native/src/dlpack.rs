//! DLPack's capsules, in the form of version 1 and in the one before it.

use std::ffi::{CStr, c_char, c_int};

use crate::libdunnage::Pointer;

unsafe extern "C" {
    fn PyCapsule_New(pointer: Pointer, name: *const c_char, end: unsafe extern "C" fn(Pointer)) -> Pointer;
    fn PyCapsule_IsValid(capsule: Pointer, name: *const c_char) -> c_int;
    fn PyCapsule_GetPointer(capsule: Pointer, name: *const c_char) -> Pointer;
    fn PyGILState_Ensure() -> c_int;
    fn PyGILState_Release(state: c_int);
    fn Py_IsInitialized() -> c_int;
    fn Py_IncRef(object: Pointer);
    fn Py_DecRef(object: Pointer);
}

/// `DLTensor`, which the package fills in.
type Tensor = [u64; 6];

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    owner: Pointer,
    deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    owner: Pointer,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Managed: Sized {
    /// The capsule's name until a consumer takes the tensor.
    const NAME: &CStr;

    fn owner(&self) -> Pointer;

    unsafe fn into_capsule(self) -> Pointer {
        Py_IncRef(self.owner());
        PyCapsule_New(Box::into_raw(Box::new(self)).cast(), Self::NAME.as_ptr(), Self::end_capsule)
    }

    unsafe extern "C" fn end_capsule(capsule: Pointer) {
        if PyCapsule_IsValid(capsule, Self::NAME.as_ptr()) != 0 {
            Self::delete(PyCapsule_GetPointer(capsule, Self::NAME.as_ptr()).cast());
        }
    }

    /// A consumer calls it on any thread, and maybe after the interpreter has ended.
    unsafe extern "C" fn delete(this: *mut Self) {
        let owner = Box::from_raw(this).owner();
        if Py_IsInitialized() != 0 {
            let state = PyGILState_Ensure();
            Py_DecRef(owner);
            PyGILState_Release(state);
        }
    }
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";

    fn owner(&self) -> Pointer {
        self.owner
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";

    fn owner(&self) -> Pointer {
        self.owner
    }
}

/// A capsule whose tensor holds a reference to `owner`, the Python object that keeps the memory and the shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlpack_capsule(tensor: &Tensor, owner: Pointer, is_versioned: bool) -> Pointer {
    let tensor = *tensor;
    match is_versioned {
        true => {
            Versioned { version: [1, 0], owner, deleter: Versioned::delete, flags: 0, tensor }.into_capsule()
        }
        false => Unversioned { tensor, owner, deleter: Unversioned::delete }.into_capsule(),
    }
}
