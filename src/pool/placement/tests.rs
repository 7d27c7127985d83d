use proptest::prelude::*;

use super::*;
use crate::pool::lane::{LaneId, Lanes};
use crate::pool::ledger::Holdings;

const CHUNK_UNITS: u32 = 300;

#[test]
fn a_larger_class_holds_only_larger_blocks() {
    let sizes = (1..5000).chain((12..32).flat_map(|bit| [(1 << bit) - 1, 1 << bit])).chain([u32::MAX - 1]);
    let class_of = |units| classes::class_of(Tier::Small, units);
    for units in sizes {
        assert!(class_of(units + 1) - class_of(units) <= 1);
    }
    assert!(class_of(u32::MAX) + 1 < classes::class_of(Tier::Shared, 0));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// Two heaps share two chunks that lie side by side. The model is one cell per unit: its heap, and its stamp if
    /// it is free.
    #[test]
    fn heaps_agree_with_a_cell_per_unit(steps in prop::collection::vec((0..5u8, 0..2u32, 1..150u32, 0..5u32), 1..120)) {
        let (lanes, mut holdings) = (Lanes::new(0), Holdings::default());
        lanes.add();
        let mut cells = [(0 as LaneId, Some(0u64)); 2 * CHUNK_UNITS as usize];
        let cells_of = |span: Span| span.address() / UNIT..span.end() / UNIT;
        for base in [0, bytes_of(CHUNK_UNITS)] {
            holdings.add(0, &mut lanes.lock(0), Span::whole(Chunk { base, units: CHUNK_UNITS, tier: Tier::Shared }));
        }
        let mut taken = Vec::new();
        for (clock, (step, id, units, shift)) in (1..).zip(steps) {
            let need = Need { units, alignment: 1 << shift, dedicated: false, exact: false };
            let fits = cells.chunks(CHUNK_UNITS as usize).any(|chunk| {
                chunk.windows(units as usize).step_by(1 << shift).any(|run| run.iter().all(|cell| cell.0 == id && cell.1.is_some()))
            });
            let found = {
                let lane = lanes.lock(id);
                let heap = lane.heap();
                heap.find(Tier::Shared, need).or_else(|| heap.free_from(Tier::Shared, units).find(|&block| need.fits(&heap.span(block))))
            };
            prop_assert_eq!(found.is_some(), fits);
            match (step, found) {
                (0 | 1, Some(block)) => {
                    let mut lane = lanes.lock(id);
                    let block = lane.heap_mut().cut(block, need);
                    let span = lane.heap().span(block);
                    prop_assert_eq!((span.units, span.offset % (1 << shift)), (units, 0));
                    cells[cells_of(span)].fill((id, None));
                    taken.push((id, block));
                }
                (2, Some(block)) => {
                    let span = holdings.remove(&mut lanes.lock(id), block);
                    holdings.add(1 - id, &mut lanes.lock(1 - id), span);
                    cells[cells_of(span)].iter_mut().for_each(|cell| cell.0 = 1 - id);
                }
                _ if !taken.is_empty() => {
                    let (home, block) = taken.swap_remove(units as usize % taken.len());
                    let span = holdings.remove(&mut lanes.lock(home), block);
                    holdings.add(id, &mut lanes.lock(id), span.stamped(clock));
                    cells[cells_of(span)].fill((id, Some(clock)));
                }
                _ => {}
            }
            let mut covered = 0;
            for id in lanes.ids() {
                let lane = lanes.lock(id);
                let runs = || holdings.within(0..usize::MAX).filter(|(_, holding)| holding.lane == id).map(|(_, holding)| holding.run);
                lane.heap().check_invariants(runs());
                for block in runs().flat_map(|run| lane.heap().blocks_of(run)) {
                    let span = lane.heap().span(block);
                    covered += span.units;
                    for &(owner, stamp) in &cells[cells_of(span)] {
                        prop_assert_eq!((owner, stamp.is_some()), (id, lane.heap().is_free(block)));
                        prop_assert!(stamp.is_none_or(|stamp| stamp <= span.stamp), "a block looks older than a part of it");
                    }
                }
            }
            prop_assert_eq!(covered, 2 * CHUNK_UNITS);
        }
    }
}
