//! The part of the page that says what `dunnage run --zero-copy` did.
#![forbid(unsafe_code)]

use dunnage::adopt::{Count, Summary};
use maud::{Markup, html};

use super::page::{figures, plain, table};
use super::text::{self, count};

fn rows(counts: &[Count]) -> impl Iterator<Item = Vec<Markup>> {
    counts.iter().map(|row| {
        let (why, bytes) = (text::reason(&row.why), text::size(row.bytes.into()));
        [text::name(&row.call), text::name(&row.outcome), count(row.calls), bytes, why].map(plain).into()
    })
}

pub fn section(summary: &Summary) -> Markup {
    let bytes = |counts: &[Count], outcome: &str| {
        text::size(counts.iter().filter(|row| row.outcome == outcome).map(|row| u128::from(row.bytes)).sum())
    };
    let tiles = [
        ("Served", bytes(&summary.allocations, "served")),
        ("Registered", bytes(&summary.operations, "registered")),
        ("Staged", bytes(&summary.operations, "staged")),
    ];
    html! {
        (figures("tiles", &tiles))
        h2 { "Allocations" }
        @if summary.allocations.is_empty() {
            p.note { "The program never called cudaMalloc." }
        } @else {
            (table(&["Call", "<Outcome", "Calls", "Bytes", "<Why"], rows(&summary.allocations)))
        }
        h2 { "NCCL operations" }
        @if summary.operations.is_empty() {
            p.notice {
                "NCCL was never seen, so nothing was registered. Either the program made no NCCL operation, or its NCCL "
                "is linked statically. Link it to libnccl.so.2."
            }
        } @else {
            (table(&["Call", "<Outcome", "Operations", "Bytes", "<Why"], rows(&summary.operations)))
            p.note {
                "Bytes are those of the operands. An operation counts in two rows if its operands fared differently, and "
                "once if it was captured, however often its graph ran."
            }
        }
        h2 { "At exit" }
    }
}
