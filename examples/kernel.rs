//! Launches a kernel on a pool buffer through cudarc: `cargo run --example kernel --features cudarc`.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use dunnage::{Device, Pool, Runtime};

/// `values[i] *= values[i]` for `i < count`.
const SQUARE: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry square(.param .u64 values, .param .u32 count) {
    .reg .pred %past;
    .reg .u32 %index, %block, %width, %count;
    .reg .u64 %at;
    .reg .f64 %value;
    mov.u32 %index, %tid.x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mad.lo.u32 %index, %block, %width, %index;
    ld.param.u32 %count, [count];
    setp.ge.u32 %past, %index, %count;
    @%past ret;
    ld.param.u64 %at, [values];
    mad.wide.u32 %at, %index, 8, %at;
    ld.f64 %value, [%at];
    mul.f64 %value, %value, %value;
    st.f64 [%at], %value;
    ret;
}";

fn run() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc panics where there is no driver; this says what is missing instead.
    Runtime::system()?;

    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let square = context.load_module(Ptx::from_src(SQUARE))?.load_function("square")?;

    let pool = Pool::new(&Device::from_cudarc(&context)?)?;
    let ordered = pool.bind(stream.clone())?;

    let count = 1u32 << 20;
    let input: Vec<f64> = (0..count).map(f64::from).collect();
    let mut values = ordered.alloc::<f64>(input.len())?;
    stream.memcpy_htod(&input, &mut values)?;
    // SAFETY: the arguments are the kernel's, and it stays inside the buffer.
    unsafe {
        stream.launch_builder(&square).arg(&mut values).arg(&count).launch(LaunchConfig::for_num_elems(count))
    }?;
    let output = stream.clone_dtoh(&values)?;
    stream.synchronize()?;

    match input.iter().zip(&output).filter(|&(x, y)| x * x != *y).count() {
        0 => println!("squared {} values in a pool buffer on {}", output.len(), pool.device().name()?),
        wrong => return Err(format!("{wrong} values are wrong").into()),
    }
    Ok(())
}

fn main() {
    if let Err(error) = run() {
        eprintln!("kernel: {error}");
        std::process::exit(1);
    }
}
