//! Runs the built transpose example, as a user would.

use std::path::PathBuf;
use std::process::{Command, Output};

const ROUTES: [&str; 3] = ["send", "put", "alltoall"];

/// `examples/transpose`, beside the folder that holds this test: cargo's layout, and a bundle's.
fn example() -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.parent().unwrap().with_file_name("examples").join("transpose");
    assert!(path.exists(), "there is no {}. Run `cargo build --example transpose` first.", path.display());
    path
}

/// A mistake between ranks hangs, so the example runs under `timeout`.
fn run(arguments: &str, environment: &[(&str, &str)]) -> Output {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", "60"]).arg(example()).args(arguments.split_whitespace());
    command.envs(environment.iter().copied()).output().unwrap()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// What a run that succeeded printed.
fn printed(output: &Output) -> String {
    assert!(output.status.success(), "{}\n{}{}", output.status, text(&output.stdout), text(&output.stderr));
    text(&output.stdout)
}

fn assert_every_stage_checked(printed: &str, elements: usize) {
    for stage in ["X to Y", "Y to Z", "Z to Y", "Y to X"] {
        assert!(printed.contains(&format!("{stage}: {elements} elements right")), "{printed}");
    }
}

#[test]
fn even_and_uneven_splits_are_right_on_the_simulator() {
    for ([x, y, z], ranks) in [
        ([1, 1, 1], "1x1"),
        ([16, 16, 16], "2x2"),
        ([7, 5, 3], "1x2"),
        ([7, 5, 3], "2x1"),
        ([3, 3, 2], "3x2"),
        ([17, 13, 11], "2x3"),
        ([5, 23, 9], "4x4"),
        ([67, 45, 38], "3x1"),
    ] {
        for route in ROUTES {
            let printed = printed(&run(
                &format!("--simulator --grid {x}x{y}x{z} --ranks {ranks} --route {route}"),
                &[],
            ));
            assert!(printed.contains(&format!("on {ranks} ranks")), "{printed}");
            assert_every_stage_checked(&printed, x * y * z);
            assert!(printed.contains("no breach of the rules and no leak"), "{printed}");
        }
    }
}

#[test]
fn without_a_gpu_it_says_that_it_simulates_and_prints_no_timing() {
    let printed = printed(&run("", &[("CUDA_VISIBLE_DEVICES", "")]));
    assert!(printed.contains("on the simulator"), "{printed}");
    assert!(printed.contains("Every element was right"), "{printed}");
    assert!(!printed.contains(" ms"), "{printed}");
}

#[test]
fn a_closed_route_is_shown_with_its_cause_and_cannot_be_taken() {
    let no_copy_engines = [("NCCL_CTA_POLICY", "efficiency")];
    let table = printed(&run("--simulator", &no_copy_engines));
    assert!(table.contains("put       open") && table.contains("alltoall  closed: on rank 0"), "{table}");
    let refused = run("--simulator --route alltoall", &no_copy_engines);
    assert!(!refused.status.success() && text(&refused.stderr).contains("Set NCCL_CTA_POLICY=2"));
    let table = printed(&run("--simulator", &[("NCCL_CTA_POLICY", "Efficiency|zero")]));
    assert!(table.contains("alltoall  open"), "{table}");
}

#[test]
fn bad_arguments_get_their_reason() {
    for (arguments, reason) in [
        ("--grid 8x8", "3 numbers"),
        ("--grid 8x0x8", "above zero"),
        ("--grid 8xeightx8", "above zero"),
        ("--ranks 2x2x2", "2 numbers"),
        ("--route teleport", "send, put, alltoall"),
        ("--ranks 0x1", "above zero"),
        ("--grid 2x8x8 --ranks 3x1", "along x"),
        ("--grid 8x2x8 --ranks 1x3", "along y"),
        ("--grid 8x8x2 --ranks 1x3", "along z"),
        ("--grid 4294967296x4294967296x2", "too large"),
        ("--grid 4000x4000x4000", "out of memory"),
        ("--grid 100x100x100 --ranks 100x100", "at most"),
    ] {
        let output = run(&format!("--simulator {arguments}"), &[]);
        let error = text(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)), "{arguments}: {}", output.status);
        assert!(error.contains(reason), "{arguments}: {error}");
    }
}

mod gpu_ranks {
    use super::*;

    fn on_the_gpu(arguments: &str) -> String {
        let log = [("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "REG")];

        let printed = printed(&run(arguments, &log));
        assert!(!printed.contains("simulator"), "{printed}");
        printed
    }

    #[test]
    #[ignore = "needs two NCCL ranks: two GPUs, or NCCL 2.30.3 or later"]
    fn a_512_cubed_grid_is_right_and_moves_with_zero_copy() {
        let log = on_the_gpu("--grid 512x512x512 --ranks 1x2 --route send");
        assert_every_stage_checked(&log, 512 * 512 * 512);
        // NCCL logs the first when it maps a buffer into a peer, and the second when it uses that mapping again.
        for proof in ["IPC register buffer", "IPC reuse buffer"] {
            for rank in 0..2 {
                assert!(log.contains(&format!("rank {rank} - {proof}")), "no {proof} on rank {rank}:\n{log}");
            }
        }
        assert!(!log.contains("failed to IPC register"), "{log}");
    }

    #[test]
    #[ignore = "needs two NCCL ranks: two GPUs, or NCCL 2.30.3 or later"]
    fn a_512_cubed_grid_is_right_by_the_other_routes_and_by_the_fastest() {
        for (route, proof) in [("--route put", ""), ("--route alltoall", ""), ("", "the fastest.")] {
            let log = on_the_gpu(&format!("--grid 512x512x512 --ranks 1x2 {route}"));
            assert_every_stage_checked(&log, 512 * 512 * 512);
            assert!(log.contains(proof) && !log.contains("closed"), "{log}");
        }
    }

    #[test]
    #[ignore = "needs two NCCL ranks: two GPUs, or NCCL 2.30.3 or later"]
    fn an_uneven_split_over_a_column_is_right() {
        for route in ROUTES {
            assert_every_stage_checked(
                &on_the_gpu(&format!("--grid 67x45x38 --ranks 2x1 --route {route}")),
                67 * 45 * 38,
            );
        }
    }
}
