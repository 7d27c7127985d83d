//! The functions of the Python package that PyTorch, CuPy and DLPack's consumers call directly. They cannot be written
//! in Python, because they run at every allocation, throw C++ exceptions, or run while a Python exception is pending.
//!
//! Only the package loads this library, so its names are no interface. It has no runtime of its own: the loader binds
//! it to the interpreter and to the libdunnage that the package has loaded.
//!
//! # Safety
//! Each exported function is called as the package declares it, or as the framework that it is written for does.
#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "one contract, stated above")]

mod c10;
mod cupy;
mod dlpack;
mod libdunnage;
mod torch;
