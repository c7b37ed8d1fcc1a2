//! Tests that the parsers survive any bytes, and that valid input round-trips.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use unmoor_core::model::{PodUid, VolumeId};

use super::cgroup::{self, PodCgroups};
use super::kubelet::directory::Identity;
use super::kubelet::install::endpoint_in;
use super::kubelet::layout::{self, Slot};
use super::kubelet::running::Flags;
use super::mountinfo::{self, Dev, Mount};
use super::{cgroup_path, files};

const UID: &str = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}";
const NAME: &str = "pvc-[a-z0-9.-]{1,20}";

/// A valid text with some bytes overwritten, and cut short. A parser gets further than with noise.
fn damaged(valid: &'static str) -> impl Strategy<Value = Vec<u8>> {
    let edits = vec((0..valid.len(), any::<u8>()), 0..4);
    let edited = (edits, 0..2 * valid.len()).prop_map(move |(edits, length)| {
        let mut bytes = valid.as_bytes().to_vec();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        bytes.truncate(length);
        bytes
    });
    prop_oneof![edited, vec(any::<u8>(), 0..200)]
}

fn any_path() -> impl Strategy<Value = PathBuf> {
    let byte = prop_oneof![1..=u8::MAX, proptest::sample::select(b" \t\n\\-0147".as_slice())];
    vec(byte, 0..24).prop_map(|name| OsString::from_vec([b"/", &name[..]].concat()).into())
}

prop_compose! {
    fn any_mount()(
        (id, parent, major, minor, read_only) in any::<(u32, u32, u32, u32, bool)>(),
        (root, point) in (any_path(), any_path()),
        (kind, source) in ("[a-z.]{1,9}", "[ -~\n]{0,12}"),
    ) -> Mount {
        Mount { id, parent, dev: Dev(major, minor), root, point, read_only, kind, source, ..Mount::default() }
    }
}

/// A mount's line in `mountinfo`, as the kernel prints it.
fn line(mount: &Mount, optional_fields: usize) -> Vec<u8> {
    let escape = |bytes: &[u8]| -> Vec<u8> {
        let each = |byte: &u8| match byte {
            b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
            _ => vec![*byte],
        };
        bytes.iter().flat_map(each).collect()
    };
    let access = if mount.read_only { "ro" } else { "rw" };
    let fields = [
        format!("{} {} {}", mount.id, mount.parent, mount.dev).into_bytes(),
        escape(mount.root.as_os_str().as_bytes()),
        escape(mount.point.as_os_str().as_bytes()),
        format!("{access},noatime{} - {}", " shared:1".repeat(optional_fields), mount.kind).into(),
        escape(mount.source.as_bytes()),
        b"rw\n".to_vec(),
    ];
    fields.join(&b' ')
}

fn any_mounted_slot() -> impl Strategy<Value = Slot> {
    (0..6, UID, NAME, "csi|nfs|iscsi").prop_map(|(kind, pod, name, plugin)| {
        let pod = PodUid(pod);
        match kind {
            0 => Slot::Stage { driver: "csi.example.com".into(), name },
            1 => Slot::Publish { pod, plugin, name },
            2 => Slot::SubPath { pod, name },
            3 => Slot::BlockStage { name },
            4 => Slot::BlockPublish { pod, name },
            _ => Slot::BlockBind { pod, name },
        }
    })
}

/// A pod's cgroup under each naming, below an optional `--cgroup-root`.
fn pod_cgroup(uid: &str, systemd: bool, class: &str, root: &str) -> String {
    if !systemd {
        return format!("/{root}/kubepods/{class}/pod{uid}").replace("//", "/");
    }
    let pod = format!("pod{}", uid.replace('-', "_"));
    let parts: Vec<&str> =
        [root, "kubepods", class, &pod].into_iter().filter(|it| !it.is_empty()).collect();
    (1..=parts.len()).map(|depth| format!("/{}.slice", parts[..depth].join("-"))).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_mount_table_round_trips(mounts in vec(any_mount(), 0..4), optional_fields in 0..3_usize) {
        let table: Vec<u8> = mounts.iter().flat_map(|mount| line(mount, optional_fields)).collect();
        prop_assert_eq!(mountinfo::parse(&table).unwrap(), mounts);
    }

    #[test]
    fn a_damaged_mount_table_is_refused_or_read_whole(
        bytes in damaged("36 35 8:0 /a//deleted /b\\040c rw master:1 - ext4 /dev/sda rw,upperdir=/u\n"),
    ) {
        if let Ok(mounts) = mountinfo::parse(&bytes) {
            let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
            prop_assert_eq!(mounts.len(), lines.count());
        }
    }

    #[test]
    fn a_volume_record_round_trips(driver in ".+", handle in ".+", mode in "Persistent|Ephemeral") {
        let record = serde_json::json!({
            "driverName": driver, "volumeHandle": handle, "volumeLifecycleMode": mode, "new": [1],
        });
        let expected = Identity { id: VolumeId::new(driver, handle), inline: mode == "Ephemeral" };
        prop_assert_eq!(Identity::parse(record.to_string().as_bytes()), Some(expected));
    }

    #[test]
    fn a_damaged_volume_record_never_names_half_a_volume(
        bytes in damaged(r#"{"driverName":"d","volumeHandle":"h","specVolID":"pv"}"#),
    ) {
        let id = Identity::parse(&bytes).map(|identity| identity.id);
        prop_assert!(id.is_none_or(|id| !id.driver.is_empty() && !id.handle.is_empty()));
    }

    #[test]
    fn a_slot_round_trips_under_any_view(slot in any_mounted_slot()) {
        let root = Path::new("/data/pods/kubelet");
        prop_assert_eq!(Slot::at(root, &root.join(slot.path())), Some(slot.clone()));
        prop_assert_eq!(Slot::seen_at(&Path::new("/host/k").join(slot.path())), Some(slot));
    }

    #[test]
    fn a_pod_is_found_under_every_cgroup_naming(
        uid in UID,
        systemd: bool,
        class in "|burstable|besteffort",
        root in "|kubelet",
        hierarchy in "0:|7:cpu,cpuacct",
    ) {
        let (group, pod) = (pod_cgroup(&uid, systemd, &class, &root), PodUid(uid));
        prop_assert_eq!(cgroup_path::pod_of(&format!("{hierarchy}:{group}/app\n")), Some(pod.clone()));

        let tree = tempfile::tempdir().unwrap();
        let container = tree.path().join(format!("./{group}/app"));
        fs::create_dir_all(&container).unwrap();
        prop_assert!(!PodCgroups::under(tree.path()).unwrap().is_running(&pod).unwrap());
        fs::write(container.join("cgroup.procs"), "42\n").unwrap();
        prop_assert!(PodCgroups::under(tree.path()).unwrap().is_running(&pod).unwrap());
    }

    #[test]
    fn a_damaged_cgroup_file_names_only_what_is_in_it(
        bytes in damaged("1:name=systemd:/a.service\n0::/kubepods-pod0123456789abcdef0123456789abcdef.slice\n"),
    ) {
        let text = String::from_utf8_lossy(&bytes);
        prop_assert!(cgroup_path::pod_of(&text).is_none_or(|pod| text.replace('_', "-").contains(&pod.0)));
        prop_assert!(cgroup_path::service_of(&text).is_none_or(|unit| text.contains(&unit)));
    }

    #[test]
    fn a_damaged_process_list_is_refused_or_read_whole(bytes in damaged("1\n4194304\n0\n")) {
        let text = String::from_utf8_lossy(&bytes);
        prop_assert!(cgroup::parse_pids(&text).ok().is_none_or(|it| it.len() == text.lines().count()));
    }
}

#[test]
fn what_only_looks_like_a_pod_or_a_unit_is_neither() {
    for path in ["/podruntime/kubelet", "/machine.slice/libpod-0123.scope", "/podman"] {
        assert_eq!(cgroup_path::pod_of(&format!("0::{path}")), None);
    }
    let service = cgroup_path::service_of;
    assert_eq!(service("0::/../../system.slice/k3s.service/init").as_deref(), Some("k3s.service"));
    assert_eq!(
        service("3:cpu:/a.service\n1:name=systemd:/b.service").as_deref(),
        Some("b.service")
    );
    assert_eq!(service("0::/system.slice/docker-1.scope/system.slice/kubelet.service"), None);
}

#[test]
fn a_pods_first_process_is_asked_to_end_and_its_placeholder_is_killed() {
    let (tree, pod) = (tempfile::tempdir().unwrap(), PodUid("a".repeat(32)));
    let start = |name: &str, arguments: &[&str]| {
        let group = tree.path().join(format!("kubepods/pod{pod}/{name}"));
        fs::create_dir_all(&group).unwrap();
        std::os::unix::fs::symlink("/bin/sh", group.join("pause")).unwrap();
        let mut command = Command::new(group.join("pause"));
        let piped = std::process::Stdio::piped;
        let mut child = command.args(arguments).stdin(piped()).stdout(piped()).spawn().unwrap();
        std::io::Write::write_all(child.stdin.as_mut().unwrap(), b"echo\n").unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        fs::write(group.join("cgroup.procs"), child.id().to_string()).unwrap();
        child
    };
    let (mut sandbox, mut app) = (start("sandbox", &[]), start("app/inner", &["-s"]));
    let pods = PodCgroups::under(tree.path()).unwrap();
    let census = pods.count(&pod).unwrap();
    assert_eq!((census.processes.all, census.processes.writers), (2, 1));
    assert_eq!(Vec::from_iter(&census.containers), ["app"]);
    assert_eq!(
        census.started,
        super::process::Process::read(sandbox.id()).unwrap().map(|it| it.started)
    );

    for first in pods.firsts(&pod).unwrap() {
        first.signal_by_number(15).unwrap();
    }
    pods.kill(&pod).unwrap();
    assert_eq!(app.wait().unwrap().signal(), Some(15));
    assert_eq!(sandbox.wait().unwrap().signal(), Some(9));
}

#[test]
fn a_secret_is_no_volume_but_shows_where_the_kubelet_lives() {
    let point = Path::new("/data/k/pods/u/volumes/kubernetes.io~projected/token");
    assert_eq!(Slot::seen_at(point), None);
    assert_eq!(layout::root_above(point), Some("/data/k".into()));
}

#[test]
fn the_runtimes_socket_comes_from_a_flag_or_the_configuration() {
    let socket = |command, line: &str| {
        Flags::parse(command, &line.split('\0').map(str::to_owned).collect::<Vec<_>>())?
            .runtime_socket
    };
    let rke2 = "kubelet\0--container-runtime-endpoint=unix:///run/k3s/containerd/containerd.sock";
    assert_eq!(socket("kubelet", rke2), Some("/run/k3s/containerd/containerd.sock".into()));
    for config in [
        "# containerRuntimeEndpoint: old\ncontainerRuntimeEndpoint: unix:///run/c.sock # new",
        r#"{"a": 1, "containerRuntimeEndpoint": "unix:///run/c.sock", "b": 2}"#,
    ] {
        assert_eq!(endpoint_in(config, "containerRuntimeEndpoint"), Some("/run/c.sock".into()));
    }
    assert_eq!(endpoint_in("key: \"\"", "key"), None);
}

#[test]
fn an_overlays_layers_are_read_in_each_spelling() {
    let layers = |options: &str| {
        let line = format!("1 2 0:9 / /m rw - overlay overlay rw,{options}");
        mountinfo::parse(line.as_bytes()).unwrap()[0].layers()
    };
    let old = layers(r"lowerdir=/a\134:b:rel::/data,upperdir=/u\040v:w,workdir=/w");
    assert_eq!(old, ["/u v:w", "/a:b", "rel", "/data"].map(PathBuf::from));
    assert_eq!(layers(r"lowerdir+=/a:b,datadir+=/c\054d"), ["/a:b", "/c,d"].map(PathBuf::from));
}

#[test]
fn the_files_of_the_released_versions_open_whole() {
    use super::journal::JournalEntry;
    use super::kubelet::install::Install;
    use super::machine::containers::Known;

    fn rewritten<T: serde::Serialize + serde::de::DeserializeOwned>(path: &str) {
        let text = fs::read_to_string(format!("tests/released/{path}")).unwrap();
        let again = serde_json::to_string(&serde_json::from_str::<T>(&text).unwrap()).unwrap();
        assert_eq!(again, text.trim_end());
    }
    for commit in ["e3bf2f3", "0853813"] {
        rewritten::<Vec<(Slot, JournalEntry)>>(&format!("{commit}/run/volumes.json"));
        rewritten::<Install>(&format!("{commit}/run/kubelet.json"));
    }
    // Its `image` is of no use now: the stop signal that it was there for is stored beside it.
    let known: Known = files::load("tests/released/0853813/run/containers.json".as_ref()).unwrap();
    assert!(known.values().any(|it| it.name == "writer" && it.stop_signal == Some(15)));
}
