//! The simulator's own features.

mod common;

use common::Rig;
use dunnage::sys::Stream;

fn work_is_late(rig: &Rig) {
    let _current = rig.context.enter().unwrap();
    let (memory, stream) = (rig.cuda.alloc(64).unwrap(), Stream::new(&rig.context).unwrap());
    rig.write(memory, &[1; 64]);
    let graph = rig.capture(&stream, || {
        rig.stall(&stream);
        rig.fill(&stream, memory, 2, 64);
    });
    graph.launch(&stream);
    assert_eq!(rig.read(memory, 64), [1; 64]);
    stream.synchronize().unwrap();
    assert_eq!(rig.read(memory, 64), [2; 64]);
    // SAFETY: nothing uses it any more.
    unsafe { rig.cuda.free(memory) }.unwrap();
}

on_both!(work_is_late);
