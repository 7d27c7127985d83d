//! Link flags for a library that others hold pointers into.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libdunnage_hooks.so,-z,nodelete");
}
