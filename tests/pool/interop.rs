//! Buffers in cudarc's safe API.

use cudarc::driver::{CudaContext, DeviceSlice};
use dunnage::*;

use crate::common::*;
use crate::on_gpu;

on_gpu!(buffers_work_wherever_cudarc_takes_a_device_pointer);

fn buffers_work_wherever_cudarc_takes_a_device_pointer(_: &Rig) {
    for context in [CudaContext::new(0), CudaContext::new_non_primary(0, 0)] {
        let context = context.unwrap();
        let stream = context.new_stream().unwrap();
        let pool = Pool::new(&Device::from_cudarc(&context).unwrap()).unwrap();
        let (mut first, mut second) =
            (pool.alloc::<u32>(3).unwrap(), pool.alloc_on::<u32>(3, &stream).unwrap());
        stream.memcpy_htod(&[1, 2, 3], &mut first).unwrap();
        stream.memcpy_dtod(&first, &mut second).unwrap();
        stream.memset_zeros(&mut first).unwrap();
        let both = (stream.clone_dtoh(&first).unwrap(), stream.clone_dtoh(&second).unwrap());
        stream.synchronize().unwrap();
        assert_eq!(both, (vec![0; 3], vec![1, 2, 3]));
        assert_eq!(first.stream().context().cu_ctx(), context.cu_ctx());
    }
    let buffer = Pool::new(&Device::new(0).unwrap()).unwrap().alloc::<u8>(1).unwrap();
    assert!(buffer.stream().context().is_primary());
}
