use proptest::prelude::*;

use super::*;

const CHUNK_UNITS: u32 = 300;

#[test]
fn a_larger_class_holds_only_larger_blocks() {
    let sizes = (1..5000).chain((12..32).flat_map(|bit| [(1 << bit) - 1, 1 << bit])).chain([u32::MAX - 1]);
    for units in sizes {
        assert!(classes::class_of(units + 1) - classes::class_of(units) <= 1);
    }
    assert!(classes::class_of(u32::MAX) + 1 < 1024);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// Two heaps share two chunks. The model is one cell per unit: its heap, and its stamp if it is free.
    #[test]
    fn heaps_agree_with_a_cell_per_unit(steps in prop::collection::vec((0..5u8, 0..2usize, 1..150u32, 0..5u32), 1..120)) {
        let mut heaps = [Heap::default(), Heap::default()];
        let mut cells = [[(0, Some(0u64)); CHUNK_UNITS as usize]; 2];
        let cells_of = |span: Span| span.offset as usize..(span.offset + span.units) as usize;
        for number in 0..2 {
            heaps[0].add(Span::whole(Chunk { number, units: CHUNK_UNITS, base: 0 }));
        }
        let mut taken = Vec::new();
        for (clock, (step, heap, units, shift)) in (1..).zip(steps) {
            let need = Need { units, alignment: 1 << shift, dedicated: false, exact: false };
            let fits = cells.iter().any(|chunk| {
                chunk.windows(units as usize).step_by(1 << shift).any(|run| run.iter().all(|cell| cell.0 == heap && cell.1.is_some()))
            });
            let found = heaps[heap].find(need).or_else(|| heaps[heap].search(need, u64::MAX));
            prop_assert_eq!(found.is_some(), fits);
            match (step, found) {
                (0 | 1, Some(id)) => {
                    let (id, offset) = heaps[heap].cut(id, need);
                    let span = heaps[heap].span(id);
                    prop_assert_eq!((span.units, offset % (UNIT << shift)), (units, 0));
                    prop_assert_eq!(heaps[heap].taken_at(span.chunk.number, span.offset + units - 1), Some(id));
                    cells[span.chunk.number as usize][cells_of(span)].fill((heap, None));
                    taken.push((heap, id));
                }
                (2, Some(id)) => {
                    let span = heaps[heap].remove_front(id, need, 40);
                    let joined = heaps[1 - heap].joined_units(span);
                    heaps[1 - heap].add(span);
                    prop_assert!(heaps[1 - heap].free_blocks().any(|id| heaps[1 - heap].span(id).units == joined));
                    cells[span.chunk.number as usize][cells_of(span)].iter_mut().for_each(|cell| cell.0 = 1 - heap);
                }
                _ if !taken.is_empty() => {
                    let (home, id) = taken.swap_remove(units as usize % taken.len());
                    let span = heaps[home].span(id);
                    if home == heap {
                        heaps[heap].free(id, clock);
                    } else {
                        let span = heaps[home].remove(id);
                        heaps[heap].add(span.stamped(clock));
                    }
                    cells[span.chunk.number as usize][cells_of(span)].fill((heap, Some(clock)));
                }
                _ => {}
            }
            let mut covered = 0;
            for (index, heap) in heaps.iter().enumerate() {
                for (span, free) in heap.check_invariants() {
                    covered += span.units;
                    for &(owner, stamp) in &cells[span.chunk.number as usize][cells_of(span)] {
                        prop_assert_eq!((owner, stamp.is_some()), (index, free));
                        prop_assert!(stamp.is_none_or(|stamp| stamp <= span.stamp), "a block looks older than a part of it");
                    }
                }
            }
            prop_assert_eq!(covered, 2 * CHUNK_UNITS);
        }
    }
}
