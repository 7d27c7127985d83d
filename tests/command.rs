//! `dunnage doctor`, and what it says of libraries that are missing, stubs or too old.
#![cfg(feature = "cli")]

use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;

/// Beside the folder of this executable, under cargo and in a bundle.
fn dunnage() -> Command {
    Command::new(std::env::current_exe().unwrap().parent().unwrap().with_file_name("dunnage"))
}

/// Whether `name` works and the detail, from `doctor --json`.
fn finding(output: &Output, name: &str) -> (bool, String) {
    assert!(output.status.success(), "{output:?}");
    let json: Value = serde_json::from_slice(&output.stdout).unwrap();
    let finding =
        json["findings"].as_array().unwrap().iter().find(|finding| finding["name"] == name).unwrap();
    (finding["ok"].as_bool().unwrap(), finding["detail"].as_str().unwrap().into())
}

#[test]
fn each_no_has_a_cause_and_a_remedy() {
    for (profile, name, words) in [
        ("fabric_refused", "fabric", "NOT_PERMITTED (800): this process has no IMEX channel"),
        ("no_vmm", "vmm", "Choose the cuMemAlloc backing"),
        ("rdma=off", "rdma", "pinned host memory"),
        ("dma_buf=off", "dma_buf", "open kernel modules"),
        ("old_nccl", "nccl", "found 2.18.5, and 2.19 or later is needed"),
        ("nccl=2.26.2", "window", "windows came with 2.27.0. Upgrade it"),
        ("driver_version=12040", "put", "CUDA 12.5 or later"),
        ("no_gdrcopy", "gdrcopy", "GDRCopy could not be loaded"),
        ("gdrcopy_dma_buf,driver_version=13000", "gdrcopy", "gdr_map"),
    ] {
        let (ok, detail) =
            finding(&dunnage().args(["doctor", "--json", "--sim", profile]).output().unwrap(), name);
        assert!(!ok && detail.contains(words), "{profile}: {detail}");
        assert!(finding(&dunnage().args(["doctor", "--json", "--sim", "fabric"]).output().unwrap(), name).0);
    }
}

#[test]
fn the_copy_engines_go_by_nccls_policy() {
    for (policy, is_open) in [("2", true), ("zero|EFFICIENCY", true), ("1", false), ("", false)] {
        let output = dunnage().args(["doctor", "--json", "--sim"]).env("NCCL_CTA_POLICY", policy).output();
        assert_eq!(finding(&output.unwrap(), "copy_engine").0, is_open, "{policy}");
    }
}

#[test]
fn a_requirement_decides_the_exit_code() {
    let run = |names| dunnage().args(["doctor", "--require", names, "--sim"]).output().unwrap();
    let met = run("vmm,nccl");
    assert!(met.status.success() && met.stdout.starts_with(b"This is the simulator"));
    for (names, words) in
        [("vmm,fabric", "`fabric` was required, and its finding says no"), ("vmmm", "settings, vmm")]
    {
        let unmet = run(names);
        assert!(
            !unmet.status.success() && String::from_utf8_lossy(&unmet.stderr).contains(words),
            "{unmet:?}"
        );
    }
}

#[test]
fn a_bad_setting_is_a_finding() {
    let with = |limit| {
        let output = dunnage().args(["doctor", "--json", "--sim"]).env("DUNNAGE_POOL_LIMIT", limit).output();
        finding(&output.unwrap(), "settings")
    };
    let (good, bad) = (with("2GiB"), with("lots"));
    assert!(good.0 && !bad.0 && bad.1.contains("DUNNAGE_POOL_LIMIT"), "{good:?} {bad:?}");
}

#[test]
fn a_misspelt_setting_is_named() {
    let output = dunnage().args(["doctor", "--json", "--sim"]).env("DUNNAGE_POOL_LIMT", "1M").output();
    let (ok, detail) = finding(&output.unwrap(), "settings");
    assert!(ok && detail.contains("DUNNAGE_POOL_LIMT"), "{detail}");
}

#[test]
fn a_broken_stub_or_old_library_is_named() {
    let folder: PathBuf = std::env::temp_dir().join(format!("dunnage-doctor-{}", std::process::id()));
    for (library, source, name, words) in [
        ("libcuda.so.1", "", "driver", "Install the NVIDIA driver"),
        ("libcuda.so.1", "int cuInit() { return 34; }", "driver", "`stubs` folder"),
        ("libcuda.so.1", "int cuInit() { return 100; }", "driver", "CUDA_VISIBLE_DEVICES"),
        (
            "libcuda.so.1",
            "int cuInit() { return 0; } int cuDriverGetVersion(int *v) { *v = 11080; return 0; }",
            "driver",
            "found CUDA 11.8",
        ),
        ("libnccl.so.2", "", "nccl", "Install NCCL"),
        ("libnccl.so.2", "int ncclGetVersion(int *v) { *v = 2708; return 0; }", "nccl", "found 2.7.8"),
    ] {
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("fake.c"), source).unwrap();
        if source.is_empty() {
            std::fs::write(folder.join(library), "not a library").unwrap();
        } else {
            assert!(
                Command::new("cc")
                    .current_dir(&folder)
                    .args(["-shared", "-fPIC", "fake.c", "-o", library])
                    .status()
                    .unwrap()
                    .success()
            );
        }
        let output = dunnage().args(["doctor", "--json"]).env("LD_LIBRARY_PATH", &folder).output().unwrap();
        std::fs::remove_dir_all(&folder).unwrap();
        let (ok, detail) = finding(&output, name);
        assert!(!ok && detail.contains(words), "{detail}");
    }
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn vmm_works_and_fabric_works_or_has_its_cause() {
        let output = dunnage().args(["doctor", "--json"]).output().unwrap();
        assert!(finding(&output, "vmm").0 && finding(&output, "fd").0);
        let (ok, detail) = finding(&output, "fabric");
        assert!(ok || detail.contains("IMEX"), "{detail}");
    }
}
