//! Gives each stand-in the real library's soname.

fn main() {
    let soname = match env!("CARGO_PKG_NAME") {
        "dunnage-sim-cuda" => "libcuda.so.1",
        "dunnage-sim-nccl" => "libnccl.so.2",
        _ => "libgdrapi.so.2",
    };
    // As in the real driver, cuGetProcAddress gives the library's own functions whatever is preloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname},-Bsymbolic,-z,nodelete,-rpath,$ORIGIN");
    println!("cargo::rerun-if-changed=../build.rs");
}
