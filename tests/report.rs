//! `dunnage report`.
#![cfg(feature = "cli")]

mod common;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Output};

use common::*;
use dunnage::*;
use serde_json::{Value, json};

const SAMPLE: &str = include_str!("cache/snapshot-v1.json");

fn report(folder: &Path, arguments: &[&str]) -> Command {
    let mut command =
        Command::new(std::env::current_exe().unwrap().parent().unwrap().with_file_name("dunnage"));
    command.current_dir(folder).arg("report").args(arguments);
    command
}

/// Runs the command on a file with these bytes, and gives the page if there is one.
fn attempt(bytes: impl AsRef<[u8]>) -> (Output, Option<String>) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in.json"), bytes).unwrap();
    let output = report(folder.path(), &["in.json"]).output().unwrap();
    (output, fs::read_to_string(folder.path().join("in.html")).ok())
}

#[track_caller]
fn page(bytes: impl AsRef<[u8]>) -> String {
    let (output, page) = attempt(bytes);
    assert!(output.status.success(), "{output:?}");
    page.unwrap().replace('\u{a0}', " ")
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` is missing"));
}

#[track_caller]
fn assert_refused(output: &Output, words: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.len() < 500 && !message.contains('\x1b'), "{message}");
    words.iter().for_each(|word| assert!(message.contains(word), "`{word}` is not in: {message}"));
}

fn sample() -> Value {
    serde_json::from_str(SAMPLE).unwrap()
}

fn buffer(chunk: u64, offset: u64, bytes: u64, label: &str) -> Value {
    json!({"address": offset, "bytes": bytes, "chunk": chunk, "offset": offset, "label": label})
}

fn each_leaf(value: &mut Value, visit: &mut impl FnMut(&str, &mut Value)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| each_leaf(item, visit)),
        Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| match field {
            Value::Array(_) | Value::Object(_) => each_leaf(field, visit),
            _ => visit(key, field),
        }),
        _ => {}
    }
}

#[test]
fn the_page_has_buffers_in_their_places_registrations_and_fallbacks() {
    let rig = Rig::sim("nccl_local_register=off".parse().unwrap());
    let runtime = rig.new_runtime();
    let json = rig.ranks(1, |rank| {
        let (pool, _nccl) = rank.attached_pool(&runtime);
        let alloc =
            |bytes, label: &str| pool.alloc_with::<u8>(bytes, &AllocOptions::new().label(label)).unwrap();
        let _buffers = [alloc(2 * MIB, "x pencil"), alloc(MIB, "halo")];
        let (_recorder, registrar) = Recorder::new(&runtime, RegistrarOptions::new());
        let foreign = Vmm::new(&rig.context, 6 * MIB);
        let _lease = registrar.acquire(foreign.address, 1).unwrap();
        runtime.snapshot().unwrap().to_json()
    });
    let page = page(&json[0]);
    assert_has(&page, &["From the simulator", "IMEX channel", "NCCL_LOCAL_REGISTER", "No hooks"]);
    let (chunk, rest) = page.split_once("<details").unwrap().1.split_once("</details>").unwrap();
    assert_has(chunk, &["3 MiB of 8 MiB in 2 buffers", "NCCL communicator", "attached"]);
    assert_has(chunk, &[r#"title="x pencil: 2 MiB at offset 0" style="left:0.00%;width:25.00%"#]);
    assert_has(chunk, &[r#"title="halo: 1 MiB at offset 2,097,152" style="left:25.00%;width:12.50%"#]);
    assert!(!chunk.contains("recorder"));
    assert_has(rest, &["VMM memory, foreign", "6 MiB", "<bdi>recorder</bdi> · leased"]);
    for outside in ["<script", "<link", "src=", "href=", "url(", "@import"] {
        assert!(!page.contains(outside), "{outside}");
    }
}

#[test]
fn a_copier_s_and_a_group_s_fallbacks_show_once_they_are_taken() {
    let rig = Rig::sim("no_gdrcopy,nccl_windows=off".parse().unwrap());
    let runtime = rig.new_runtime();
    rig.ranks(1, |rank| {
        let ((pool, nccl), copier) = (rank.attached_pool(&runtime), Copier::new(&runtime).unwrap());
        assert!(runtime.snapshot().unwrap().fallbacks.keys().eq(["hooks"]));
        copier.copy(&mut pool.alloc::<u8>(8).unwrap(), &[0u8; 8][..]).unwrap();
        let group = Group::over_nccl(&pool, &nccl).unwrap();
        let work = group.alloc_with::<u8>(8, &WorkspaceOptions::new().window(&nccl)).unwrap();
        let snapshot = runtime.snapshot().unwrap();
        assert_eq!(snapshot.fallbacks["gdrcopy"], copier.gdrcopy_fallback().unwrap());
        assert_eq!(snapshot.fallbacks["group_fabric"], group.fabric_fallback().unwrap());
        assert_eq!(snapshot.fallbacks["window"], work.window_fallback().unwrap());
        assert_has(
            &page(snapshot.to_json()),
            &["without GDRCopy", "without fabric", "without its NCCL window"],
        );
    });
}

#[test]
fn every_name_stays_text() {
    let with = |text: &str| {
        let mut snapshot = sample();
        snapshot["fallbacks"] = json!({text: text});
        snapshot["pools"][0]["buffers"] = json!([buffer(0, 0, 1 << 22, ""), buffer(9, 0, 1, "")]);
        each_leaf(&mut snapshot, &mut |key, value| {
            if ["name", "label", "fallback", "fabric_fallback"].contains(&key) {
                *value = text.into();
            }
        });
        page(snapshot.to_string())
    };
    let escaped = r"zzz&lt;/i&gt;&quot; onclick=&quot;a&amp;amp;&lt;script&gt;\n\u{202e}é";
    assert_eq!(with("zzz</i>\" onclick=\"a&amp;<script>\n\u{202e}é"), with("zzz").replace("zzz", escaped));
    assert!(with(&"long ".repeat(20_000)).len() < 30_000);
}

#[test]
fn files_open_as_editors_and_shells_save_them() {
    let text = SAMPLE.replace("fft", "Δt 🌊");
    let (expected, windows) = (page(&text), text.replace('\n', "\r\n"));
    assert_has(&expected, &["Δt 🌊"]);
    for text in [format!("\u{feff}{windows}"), windows] {
        assert_eq!(page(&text), expected);
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_eq!(page(text.encode_utf16().flat_map(unit).collect::<Vec<_>>()), expected);
        }
    }
}

#[test]
fn a_bad_file_gets_its_cause_and_a_remedy() {
    let cases: [(Vec<u8>, &[&str]); 11] = [
        (Vec::new(), &["in.json: it is empty", "closed the file"]),
        (SAMPLE[..500].into(), &["not a whole", "EOF", "Save all"]),
        (SAMPLE.repeat(2).into(), &["trailing characters at line", "a file for each process"]),
        (SAMPLE.replace("\"version\": 1", "\"version\": 2").into(), &["version 2", "Upgrade"]),
        (SAMPLE.replace("\"version\": 1", "\"version\": 0").into(), &["not a whole"]),
        (SAMPLE.replace("8388608", "-1").into(), &["-1", "at line"]),
        (
            SAMPLE.replace("vmm", &"\\u001b[2J".repeat(1000)).into(),
            &["unknown variant", "at line", "Save all"],
        ),
        ("[".repeat(100_000).into(), &["not a whole"]),
        (b"{\n\"caf\xe9\"".into(), &["neither UTF-8 nor UTF-16", "save it as UTF-8"]),
        (b"\xff\xfe{\0\"".into(), &["neither UTF-8 nor UTF-16"]),
        (b"\x1f\x8b\x08".into(), &["compressed", "zcat"]),
    ];
    for (bytes, words) in cases {
        let (output, page) = attempt(bytes);
        assert_refused(&output, words);
        assert_eq!(page, None);
    }
    let folder = tempfile::tempdir().unwrap();
    fs::File::create(folder.path().join("huge")).unwrap().set_len((256 << 20) + 1).unwrap();
    for (name, words) in [("huge", "256 MiB"), ("absent", "No such file"), (".", "Is a directory")] {
        assert_refused(&report(folder.path(), &[name]).output().unwrap(), &[name, words]);
    }
}

#[test]
fn no_number_makes_it_panic() {
    for number in [0, 1, u64::MAX / 2 + 1, u64::MAX] {
        let mut snapshot = sample();
        each_leaf(&mut snapshot, &mut |key, value| {
            if value.is_u64() && !["version", "device"].contains(&key) {
                *value = number.into();
            }
        });
        let pool = &mut snapshot["pools"][0];
        pool["chunks"] = json!([pool["chunks"][0], pool["chunks"][0]]);
        let ends = [0, 1, u64::MAX / 2, u64::MAX];
        let buffers = ends.iter().flat_map(|&offset| ends.map(|bytes| buffer(number, offset, bytes, "b")));
        pool["buffers"] = buffers.collect();
        let page = page(snapshot.to_string());
        assert!(page.contains("Not on the map") && !page.contains("NaN") && !page.contains("inf%"));
    }
}

#[test]
fn buffers_that_fit_no_chunk_are_listed_and_not_drawn() {
    let mut snapshot = sample();
    snapshot["pools"][0]["buffers"] = json!([
        buffer(0, 0, 4096, "good"),
        buffer(0, 256, 256, "overlapping"),
        buffer(0, 8192, 0, "empty"),
        buffer(0, 8 << 20, 1, "outside"),
        buffer(7, 0, 1, "homeless"),
    ]);
    let page = page(snapshot.to_string());
    assert_has(&page, &["4 KiB of 8 MiB in 1 buffer<"]);
    let strays = page.split_once("Not on the map: 4 buffers").unwrap().1.split_once("</section>").unwrap().0;
    assert_has(strays, &[">overlapping<", ">empty<", ">outside<", ">homeless<"]);
}

#[test]
fn a_hundred_thousand_buffers_make_a_small_page_with_right_sums() {
    let mut snapshot = sample();
    let pool = &mut snapshot["pools"][0];
    pool["chunks"] =
        (0..50u64).map(|number| json!({"number": number, "base": number << 23, "bytes": 8 << 20})).collect();
    pool["buffers"] = json!(["BUFFERS"]);
    let buffers: Vec<_> = (0..100_000)
        .map(|index| {
            let (chunk, offset, bytes) =
                (index / 2000, index % 2000 * 4096, if index == 77_777 { 4096 } else { 1024 });
            format!(r#"{{"address":0,"bytes":{bytes},"chunk":{chunk},"offset":{offset},"label":"b{index}"}}"#)
        })
        .collect();
    let page = page(snapshot.to_string().replace("\"BUFFERS\"", &buffers.join(",")));
    assert!(page.len() < 3 * MIB, "{}", page.len());
    assert_has(&page, &["<dd>100,000</dd>", "<dd>97.7 MiB</dd>", "Chunk 49", ">b77777<"]);
    assert_has(&page, &["1,900 more buffers, of 1.86 MiB", "99,800 more labels"]);
}

#[test]
fn neither_the_snapshot_nor_an_earlier_page_is_lost() {
    let folder = tempfile::tempdir().unwrap();
    let (at, run) = (|name| folder.path().join(name), |arguments| report(folder.path(), arguments));
    fs::write(at("rank.0"), SAMPLE).unwrap();
    symlink("rank.0", at("soft")).unwrap();
    fs::hard_link(at("rank.0"), at("hard")).unwrap();
    for name in ["rank.0", "./rank.0", "soft", "hard"] {
        let output = report(folder.path(), &["rank.0", "-o", name]).output().unwrap();
        assert_refused(&output, &["the snapshot itself", "--output"]);
    }
    let open = || fs::File::options().read(true).append(true).open(at("rank.0")).unwrap();
    assert_refused(&run(&["-", "-o", "rank.0"]).stdin(open()).output().unwrap(), &["itself"]);
    assert_refused(&run(&["rank.0", "-o", "-"]).stdout(open()).output().unwrap(), &["itself"]);
    assert_refused(&run(&["rank.0", "-o", "absent/page.html"]).output().unwrap(), &["absent/page.html"]);
    assert_eq!(fs::read_to_string(at("rank.0")).unwrap(), SAMPLE);

    fs::write(at("earlier"), "earlier").unwrap();
    fs::set_permissions(at("earlier"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("earlier", at("rank.0.html")).unwrap();
    assert_refused(&run(&["earlier", "-o", "rank.0.html"]).output().unwrap(), &["not a whole"]);
    // A limit on the size of files stands for a full disk.
    let mut limited = Command::new("sh");
    limited.current_dir(folder.path()).args(["-c", r#"trap "" XFSZ; ulimit -f 1; exec "$0" report rank.0"#]);
    assert_refused(&limited.arg(run(&[]).get_program()).output().unwrap(), &["cannot write rank.0.html"]);
    assert_eq!(fs::read_to_string(at("earlier")).unwrap(), "earlier");

    assert!(run(&["rank.0"]).output().unwrap().status.success());
    assert_has(&fs::read_to_string(at("earlier")).unwrap(), &["Pool fft"]);
    assert_eq!(fs::metadata(at("earlier")).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 5);
    let piped = run(&["-"]).stdin(open()).output().unwrap();
    assert_has(&String::from_utf8(piped.stdout).unwrap(), &["standard input", "Pool fft"]);
}
