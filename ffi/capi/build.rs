//! Gives libdunnage its soname. It is never unloaded, as the driver may hold its callbacks.

fn main() {
    let major = env!("CARGO_PKG_VERSION_MAJOR");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libdunnage.so.{major},-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
