//! Collective registrars.

use dunnage::{ErrorKind, HandlePolicy, PointerInfo, Register};

use super::{Counter, heap_of};
use crate::common::{KIB, MIB};
use crate::job::{all, job};

#[test]
fn all_ranks_register_and_deregister_the_same_chunks_in_one_order() {
    job(
        3,
        |rank| ["", "addresses=falling"][rank % 2].into(),
        |process| {
            let (heap, counter) = (heap_of(process), Counter::default());
            let mut buffers: Vec<_> = [64, 128].map(|mib| heap.alloc::<u8>(mib * MIB).unwrap()).into();
            drop(heap.alloc::<u8>(KIB));
            heap.add_registrar(
                "counter",
                counter.clone(),
                (32 << (process.rank % 2)) * MIB,
                HandlePolicy::Auto,
            )
            .unwrap();
            buffers.extend([KIB, KIB, 65 * MIB].map(|bytes| heap.alloc::<u8>(bytes).unwrap()));
            let sizes: Vec<_> = counter.calls().live.iter().map(|(_, chunk)| chunk.bytes / MIB).collect();
            assert_eq!(sizes, [64, 128, 64, 128]);
            assert_eq!(heap.registration(buffers[3].address() + 1, "counter").unwrap(), (3, KIB + 1));
            fastrand::Rng::with_seed(process.rank as u64).shuffle(&mut buffers[1..]);
            buffers.truncate(1);
            heap.trim(0).unwrap();
            assert_eq!(counter.calls().undone, [2, 3, 4]);
            heap.remove_registrar("counter").unwrap();
            assert!(counter.calls().live.is_empty());
        },
    );
}

#[test]
fn a_callback_that_fails_on_some_ranks_is_undone_on_all() {
    job(3, all(""), |process| {
        let (heap, [first, second]) = (heap_of(process), <[Counter; 2]>::default());
        heap.add_registrar("first", first.clone(), 0, HandlePolicy::Auto).unwrap();
        heap.add_registrar("second", second.clone(), 0, HandlePolicy::Auto).unwrap();
        second.calls().fails = process.rank == 1;
        process.refused(heap.alloc::<u8>(1), ErrorKind::RankFailed, &["rank 1 failed", "second", "no luck"]);
        assert_eq!(second.calls().undone, [usize::from(process.rank != 1)]);
        second.calls().fails = true;
        process.refused(heap.alloc::<u8>(1), ErrorKind::RankFailed, &["as did 2 others"]);
        assert_eq!((first.calls().undone.clone(), second.calls().undone.len()), (vec![1, 2], 1));
        assert_eq!(process.sim().usage().mappings, 0);
        heap.remove_registrar("second").unwrap();
        heap.alloc::<u8>(1).unwrap();
        heap.remove_registrar("first").unwrap();
    });
}

struct Unwilling(bool);

impl Register for Unwilling {
    fn register(&self, _: &PointerInfo) -> Result<usize, Box<dyn std::error::Error + Send + Sync>> {
        Err("it was called although a rank refused".into())
    }

    fn deregister(&self, _: usize, _: usize, _: usize) {}

    fn refusal(&self, _: &PointerInfo) -> Option<String> {
        self.0.then(|| "not today".into())
    }
}

#[test]
fn what_cannot_be_registered_is_refused_with_nothing_changed() {
    job(2, all(""), |process| {
        let (heap, odd) = (heap_of(process), process.rank == 1);
        let add =
            |name, granularity, handles| heap.add_registrar(name, Counter::default(), granularity, handles);
        let (_buffer, auto) = (heap.alloc::<u8>(1).unwrap(), HandlePolicy::Auto);
        process.refused(add("a", 64 * MIB, auto), ErrorKind::Busy, &["before allocating"]);
        process.refused(add("a", 3 * MIB, auto), ErrorKind::RankFailed, &["power of two"]);
        process.refused(add("a", 0, HandlePolicy::Fabric), ErrorKind::RankFailed, &["IMEX"]);
        process.refused(add(if odd { "a" } else { "b" }, 0, auto), ErrorKind::RanksDisagree, &["name"]);
        process.refused(
            heap.add_registrar("a", Unwilling(odd), 0, auto),
            ErrorKind::RankFailed,
            &["not today"],
        );
        process.refused(heap.remove_registrar("a"), ErrorKind::RankFailed, &["no registrar named a"]);
        add("a", 0, HandlePolicy::Fd).and(add("b", 0, auto)).unwrap();
        process.refused(add("a", 0, auto), ErrorKind::RankFailed, &["already has"]);
        let outcome = heap.remove_registrar(if odd { "a" } else { "b" });
        process.refused(outcome, ErrorKind::RanksDisagree, &["different registrars"]);
        heap.remove_registrar("a").and(heap.remove_registrar("b")).unwrap();
    });
}

#[test]
fn chunks_get_just_the_handle_type_that_was_chosen() {
    for (policy, other) in
        [(HandlePolicy::Fabric, HandlePolicy::Fd), (HandlePolicy::Fd, HandlePolicy::Fabric)]
    {
        job(2, all("fabric"), |process| {
            let (heap, counter, nccl) = (heap_of(process), Counter::default(), process.nccl());
            heap.add_window(&nccl).unwrap();
            heap.reserve(MIB).unwrap();
            heap.add_registrar("one", counter.clone(), 0, policy).unwrap();
            let address = heap.alloc::<u8>(1).unwrap().into_raw();
            let handles = counter.calls().live[0].1.handles;
            assert_eq!(
                (handles.fabric, handles.fd),
                (policy == HandlePolicy::Fabric, policy == HandlePolicy::Fd)
            );
            heap.peer(address, 1 - process.rank).and(heap.window(address, &nccl)).unwrap();
            let outcome = heap.add_registrar("two", Counter::default(), 0, other);
            process.refused(outcome, ErrorKind::InvalidArgument, &["different handle types"]);
            // SAFETY: nothing uses it.
            unsafe { process.pool.free_raw(address) }.unwrap();
            heap.remove_registrar("one").unwrap();
        });
    }
}
