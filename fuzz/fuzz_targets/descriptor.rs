//! The descriptor's parser: it gives a clear refusal, or a descriptor that is written back as it was read.
#![no_main]

use dunnage::{Descriptor, ErrorKind};

const SAMPLE: &[u8] = include_bytes!("../../tests/group/descriptor-v1.bin");

fn parse(bytes: &[u8]) {
    match Descriptor::from_bytes(bytes) {
        Ok(descriptor) => {
            assert!(bytes.starts_with(&descriptor.to_bytes()));
            let field = |at: usize| u128::from(u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()));
            assert!(descriptor.bytes() > 0 && field(24) + field(32) <= field(16), "it leaves its chunk");
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::BadDescriptor),
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    parse(data);
    // No fuzzer guesses a checksum, so the input is also laid over a good descriptor, which is then sealed again.
    let mut bytes = SAMPLE.to_vec();
    bytes.resize(Descriptor::MAX_BYTES + 8, 0);
    bytes[12..].iter_mut().zip(data).for_each(|(byte, change)| *byte ^= change);
    let length = usize::from(u16::from_le_bytes([bytes[14], bytes[15]])).clamp(12, bytes.len());
    let checksum = crc32fast::hash(&bytes[12..length]);
    bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
    parse(&bytes);
});
