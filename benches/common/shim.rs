//! Loading the shared libraries that benches/peers/build.sh makes.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use libloading::Library;

/// A peer's shim. It is never unloaded, as peers have exit handlers.
pub struct Shim(&'static Library);

impl Shim {
    /// Opens `libpeer_NAME.so` in `$DUNNAGE_PEERS`, or else where the build script puts it by default.
    pub fn open(name: &str) -> Result<Self> {
        let folder = std::env::var_os("DUNNAGE_PEERS")
            .map_or_else(|| PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("target/peers"), PathBuf::from);
        let path = std::path::absolute(folder.join(format!("libpeer_{name}.so")))?;
        ensure!(
            path.exists(),
            "there is no {}. Run benches/peers/build.sh, or set DUNNAGE_PEERS to its output.",
            path.display()
        );
        // SAFETY: the file is one of our shims, whose initialisers need nothing of us.
        let library =
            unsafe { Library::new(&path) }.with_context(|| format!("loading {}", path.display()))?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// # Safety
    /// `F` is the type of the C function `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        Ok(*unsafe { self.0.get::<F>(name) }?)
    }

    /// The version of the peer that the shim was built against.
    pub fn version(&self) -> Result<String> {
        // SAFETY: every shim has this function, which returns a string literal.
        Ok(unsafe { text(self.function::<extern "C" fn() -> *const c_char>("peer_version")?()) })
    }
}

/// # Safety
/// `string` is a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
