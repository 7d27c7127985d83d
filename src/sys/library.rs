//! Opening shared libraries and filling tables of their functions.

use std::error::Error as _;
use std::ffi::{CStr, c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// A library that is never unloaded: NVIDIA's have threads and exit handlers.
pub(super) struct Shared(ManuallyDrop<Library>);

impl Shared {
    pub(super) fn open(name: &str) -> Result<Self, String> {
        Self::open_with(name, 0)
    }

    /// Succeeds only if the process has already loaded `name`, with any flags.
    pub(super) fn loaded(name: &str) -> Option<Self> {
        Self::open_with(name, libc::RTLD_NOLOAD).ok()
    }

    /// The program's global scope.
    pub(super) fn global() -> Self {
        Self(ManuallyDrop::new(Library::this()))
    }

    fn open_with(name: &str, flags: c_int) -> Result<Self, String> {
        // SAFETY: callers name only NVIDIA's libraries, whose initialisers may run on any thread.
        unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) }
            .map(|library| Self(ManuallyDrop::new(library)))
            .map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
    }

    /// The address of a symbol, or null.
    pub(super) fn symbol(&self, name: &str) -> *mut c_void {
        // SAFETY: the symbol is only read as an address.
        unsafe { self.0.get::<*mut c_void>(name) }.map_or(std::ptr::null_mut(), |symbol| symbol.into_raw())
    }
}

/// The file that holds the code at `address`.
pub(crate) fn file_of(address: usize) -> Option<String> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: dladdr takes any address and fills `info`, whose file name is then null or a C string.
    unsafe {
        libc::dladdr(address as *const c_void, info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

/// Keeps the library that holds the code at `address` from ever being unloaded, so that others may call it.
pub(super) fn keep_loaded(address: usize) {
    // The program itself cannot be opened by its name, and needs no keeping.
    if let Some(file) = file_of(address) {
        let _ = Shared::open_with(&file, libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
    }
}

/// Has `function` called when the process exits, before the exit handlers of what was started earlier.
pub(crate) fn at_exit(function: extern "C" fn()) {
    // SAFETY: it takes any function. The C library calls it before the library that holds it is unloaded.
    unsafe { libc::atexit(function) };
}

/// Shows the path and the record of each loaded library, of those loaded with `RTLD_LOCAL` too.
fn visit_loaded(mut visitor: &mut dyn FnMut(&CStr, &libc::dl_phdr_info)) {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `visitor` is the one given below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                (*visitor.cast::<&mut dyn FnMut(&CStr, &libc::dl_phdr_info)>())(
                    CStr::from_ptr((*info).dlpi_name),
                    &*info,
                );
            }
        }
        0
    }
    // SAFETY: `visit` matches the callback type, and `visitor` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut visitor).cast()) };
}

/// The paths of all loaded libraries.
pub(super) fn loaded_files() -> Vec<String> {
    let mut files = Vec::new();
    visit_loaded(&mut |path, _| files.push(path.to_string_lossy().into_owned()));
    files
}

/// The addresses of the loaded libraries whose files' names begin with `prefix`.
pub(super) fn code_of(prefix: &str) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    visit_loaded(&mut |path, info| {
        if path
            .to_bytes()
            .rsplit(|&byte| byte == b'/')
            .next()
            .is_some_and(|name| name.starts_with(prefix.as_bytes()))
        {
            // SAFETY: the loader's record has this many headers.
            let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            ranges.extend(headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
                let start = (info.dlpi_addr + header.p_vaddr) as usize;
                start..start + header.p_memsz as usize
            }));
        }
    });
    ranges
}

/// Whether this thread is inside a function of a library whose file's name begins with `prefix`.
pub(crate) fn is_called_from(prefix: &str) -> bool {
    let (code, mut frames) = (code_of(prefix), [std::ptr::null_mut(); 64]);
    if code.is_empty() {
        return false;
    }
    // SAFETY: the array has room for as many addresses as are asked for.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    frames[..count as usize].iter().any(|&frame| code.iter().any(|code| code.contains(&(frame as usize))))
}

/// Declares a table of C functions that return `int`. Each is optional, so that a library which lacks one
/// fails only the call that needs it.
macro_rules! function_table {
    ($table:ident { $($name:ident($($argument:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub(super) $name: Option<unsafe extern "C" fn($($argument),*) -> std::ffi::c_int>,)*
        }

        impl $table {
            /// # Safety
            /// `resolve` returns null or the function of that name, which stays loaded.
            pub(super) unsafe fn resolve(resolve: &dyn Fn(&str) -> *mut std::ffi::c_void) -> Self {
                Self {
                    // SAFETY: null is `None`, and the caller vouches for any other address.
                    $($name: unsafe {
                        std::mem::transmute::<
                            *mut std::ffi::c_void,
                            Option<unsafe extern "C" fn($($argument),*) -> std::ffi::c_int>,
                        >(resolve(stringify!($name)))
                    },)*
                }
            }
        }
    };
}
pub(super) use function_table;

/// Calls `$self.table.$name` and turns its status into a `Result<(), $error>`.
///
/// Each use is in a method that passes the arguments of the C function through: pointers to its own locals,
/// and handles or addresses that its `unsafe` contract makes the caller vouch for.
macro_rules! checked_call {
    ($error:ident, $self:ident.$name:ident($($argument:expr),*)) => {{
        let code = match $self.table.$name {
            // SAFETY: the table holds this function under its C signature; for the arguments, see above.
            Some(function) => unsafe { function($($argument),*) },
            None => $error::MISSING,
        };
        if code == 0 { Ok(()) } else { Err($error::new(stringify!($name), code)) }
    }};
}
pub(super) use checked_call;

/// Runs a call that has one output parameter, and returns what it wrote.
#[inline]
pub(super) fn output<T: Default, E>(call: impl FnOnce(*mut T) -> Result<(), E>) -> Result<T, E> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}
