//! The descriptor's format.

use dunnage::{Descriptor, ErrorKind};

/// Version 1: 1,000,000 bytes at offset 4,096 of an 8 MiB chunk, by fd. Never change this file.
const SAMPLE: &[u8] = include_bytes!("descriptor-v1.bin");

fn refusal(bytes: &[u8]) -> String {
    let error = Descriptor::from_bytes(bytes).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadDescriptor);
    error.to_string()
}

/// The sample with some bytes replaced, and a checksum that is right.
fn rewritten(offset: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = SAMPLE.to_vec();
    bytes[offset..offset + new.len()].copy_from_slice(new);
    let checksum = crc32fast::hash(&bytes[12..]);
    bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
    bytes
}

#[test]
fn version_1_always_opens() {
    let descriptor = Descriptor::from_bytes(SAMPLE).unwrap();
    assert_eq!(format!("{descriptor:?}"), "Descriptor(1000000 bytes at 4096 of 8388608, by fd)");
    assert_eq!(Descriptor::from_bytes(&descriptor.to_bytes()).unwrap(), descriptor);
    let padded = [SAMPLE, &[0xff; 200]].concat();
    assert_eq!(Descriptor::from_bytes(&padded).unwrap(), descriptor);
}

#[test]
fn every_truncation_is_named() {
    for length in 0..SAMPLE.len() {
        assert!(refusal(&SAMPLE[..length]).contains("truncated"), "at {length}");
    }
}

#[test]
fn every_flipped_bit_is_noticed_and_not_taken_for_a_newer_release() {
    for bit in 0..SAMPLE.len() * 8 {
        let mut bytes = [SAMPLE, &[0; 200]].concat();
        bytes[bit / 8] ^= 1 << (bit % 8);
        let expected = if bit < 64 { "does not start as" } else { "corrupt" };
        assert!(refusal(&bytes).contains(expected), "bit {bit}");
    }
}

#[test]
fn a_newer_version_asks_for_an_upgrade() {
    let text = refusal(&rewritten(12, &[2, 0]));
    assert!(text.contains("version 2") && text.contains("Upgrade"), "{text}");
}

#[test]
fn impossible_fields_are_refused_even_with_a_good_checksum() {
    let cases =
        [(16, (8 << 20) + 1), (24, 8 << 20), (24, u64::MAX), (32, 0), (32, 8 << 20), (40, 3), (64, 1)];
    for (offset, value) in cases {
        assert!(
            refusal(&rewritten(offset, &value.to_le_bytes())).contains("contradict"),
            "{offset}, {value}"
        );
    }
}
