//! `unmoor volumes`, as an operator runs it.

use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::node::*;

fn volumes(directory: &str, format: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_unmoor"));
    command.args(["volumes", "--kubelet-dir", directory, "-o", format]).output().unwrap()
}

fn listed() -> Vec<Value> {
    let output = volumes(KUBELET, "json");
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["volumes"].as_array().unwrap().clone()
}

#[test]
fn it_names_mounts_and_holders_and_changes_nothing() {
    isolated(async |node| {
        assert!(listed().is_empty());
        let disk = node.volume("a", "ext4");
        let writer = Sleeper::after(&format!("exec 3>'{}/a\x1b[2J'", disk.publish));
        let [volume] = &listed()[..] else { panic!() };
        assert_eq!((&volume["driver"], &volume["handle"]), (&json!(DRIVER), &json!("handle-a")));
        assert_eq!((&volume["device"], &volume["free"]), (&json!(disk.device), &json!(false)));
        assert_eq!(volume["mounts"], json!([disk.stage, disk.publish]));
        assert_eq!(volume["holders"][0]["pid"], json!(writer.pid()));
        let text = String::from_utf8(volumes(KUBELET, "text").stdout).unwrap();
        assert!(text.contains("held by ") && !text.contains('\x1b'), "{text}");
        assert!(!fs::exists(STATE).unwrap());

        node.machine().await.remember().await.unwrap();
        drop(writer);
        disk.unmount("");
        assert_eq!(listed()[0]["free"], true);
    });
}

#[test]
fn a_mount_with_a_broken_record_is_still_listed() {
    isolated(async |node| {
        let disk = node.volume("a", "ext4");
        fs::write(format!("{}/../vol_data.json", disk.publish), b"\xff{").unwrap();
        let [volume] = &listed()[..] else { panic!() };
        assert_eq!(volume["handle"], "handle-a");

        fs::write(format!("{}/../vol_data.json", disk.stage), b"").unwrap();
        let [volume] = &listed()[..] else { panic!("{:?}", listed()) };
        assert_eq!((&volume["driver"], &volume["free"]), (&json!("unknown"), &json!(false)));
    });
}

#[test]
fn a_wrong_directory_exits_2() {
    isolated(async |_| {
        let output = volumes("/run/node", "json");
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
        assert!(String::from_utf8_lossy(&output.stderr).contains("--kubelet-dir"));
    });
}

#[test]
fn a_process_that_cannot_be_read_leaves_no_volume_free() {
    isolated(async |node| {
        let disk = node.volume("a", "ext4");
        node.machine().await.remember().await.unwrap();
        disk.unmount("");
        let confined =
            format!("setpriv --bounding-set -sys_ptrace {}", env!("CARGO_BIN_EXE_unmoor"));
        let report = sh(&format!("{confined} volumes --kubelet-dir {KUBELET} -o json"));
        let report: Value = serde_json::from_str(&report).unwrap();
        assert!(report["warnings"][0].as_str().unwrap().starts_with("cannot see what process 1"));
        assert_eq!(report["volumes"][0]["reason"], report["warnings"][0]);
        assert_eq!(listed()[0]["free"], true);
    });
}
