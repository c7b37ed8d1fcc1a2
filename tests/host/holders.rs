//! Each way to hold a file, on each kind of volume. None of them leaves the volume free.

use std::any::Any;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::mpsc;

use nix::sched::{CloneFlags, unshare};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{ForkResult, Pid, fork};
use nix::{NixPath, libc};
use unmoor_core::engine::Host;
use unmoor_core::engine::ports::Teardown;
use unmoor_core::safety::Blocked;

use crate::fuse::Server;
use crate::node::*;

const DIRECTORIES: &[&str] = &["ext4", "btrfs", "tmpfs", "fuse"];
const ALL: &[&str] = &["ext4", "btrfs", "tmpfs", "fuse", "raw"];

struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// A volume with a file `disk` in it, and that file's path. For a raw volume, its device's.
fn volume(node: &Node, kind: &str) -> (Disk, String) {
    let disk = match kind {
        "raw" => {
            let (disk, _) = node.raw_volume(kind);
            let device = disk.device.clone();
            return (disk, device);
        }
        "fuse" => Server::volume(node, kind).0,
        "tmpfs" => node.tmpfs_share(kind),
        _ => node.volume(kind, kind),
    };
    let file = format!("{}/disk", disk.publish);
    sh(&format!("truncate -s 2M {file}"));
    (disk, file)
}

fn open(file: &str) -> File {
    File::options().read(true).write(true).open(file).unwrap()
}

/// Takes a hold on each kind of volume. `named` is a part of what the search before a deletion
/// says of it, or `None` for a holder that only the kernel's own test finds.
async fn holds<T: Any>(
    node: &Node,
    kinds: &[&str],
    named: Option<&str>,
    hold: impl Fn(&Disk, &str) -> T,
) {
    for kind in kinds {
        let ((disk, file), machine) = (volume(node, kind), node.machine().await);
        let (of, held) = (&disk.subject, hold(&disk, &file));
        let found = outsiders(&machine, of).await;
        match named {
            // The test's own process serves FUSE, and that makes it no outsider there.
            Some(_) if *kind == "fuse" && found.is_empty() => {}
            Some(how) => assert!(found.iter().any(|it| it.how.contains(how)), "{kind}: {found:?}"),
            None => assert_eq!(found, [], "{kind}"),
        }
        if *kind == "raw" {
            while machine.tear_down(of, Teardown::Unmount).await.is_err() {}
        } else {
            disk.unmount("--lazy");
        }
        let blocked = obstacle(&machine, of).await;
        assert!(
            matches!(blocked, Some(Blocked::Held(_) | Blocked::Busy(_) | Blocked::Mounted(_))),
            "{kind}"
        );
        drop(held);
        becomes_free(&machine, of).await;
    }
}

/// A thread that gets its own copy of something, does `work`, and keeps the result until dropped.
fn in_thread<T>(own: CloneFlags, work: impl FnOnce() -> T + Send + 'static) -> impl Any {
    let ((ready, is_ready), (stay, stays)) = (mpsc::channel(), mpsc::channel::<()>());
    std::thread::spawn(move || {
        unshare(own).unwrap();
        let _kept = work();
        ready.send(()).unwrap();
        let _ = stays.recv();
    });
    is_ready.recv().unwrap();
    stay
}

/// An io_uring that has the only reference to a file.
pub fn ring_with(file: File) -> OwnedFd {
    const REGISTER_FILES: u32 = 2;
    let (mut parameters, files) = ([0_u64; 15], [file.as_raw_fd()]);
    // SAFETY: the first buffer has the size of `io_uring_params`, and the second has one entry.
    unsafe {
        let ring = libc::syscall(libc::SYS_io_uring_setup, 1, &raw mut parameters);
        assert_eq!(libc::syscall(libc::SYS_io_uring_register, ring, REGISTER_FILES, &files, 1), 0);
        OwnedFd::from_raw_fd(ring as i32)
    }
}

#[test]
fn a_threads_own_descriptors() {
    isolated(async |node| {
        holds(node, ALL, Some("open file"), |_, file| {
            let file = file.to_owned();
            in_thread(CloneFlags::CLONE_FILES, move || open(&file))
        })
        .await;
    });
}

#[test]
fn a_threads_own_descriptors_where_threads_cannot_be_compared() {
    isolated(async |node| {
        without(&[libc::SYS_kcmp]);
        holds(node, &["tmpfs"], Some("open file"), |_, file| {
            let file = file.to_owned();
            in_thread(CloneFlags::CLONE_FILES, move || open(&file))
        })
        .await;
    });
}

#[test]
fn a_threads_own_root_directory() {
    isolated(async |node| {
        holds(node, DIRECTORIES, Some("root directory"), |disk, _| {
            let directory = disk.publish.clone();
            in_thread(CloneFlags::CLONE_FS, move || nix::unistd::chroot(&*directory).unwrap())
        })
        .await;
    });
}

#[test]
fn a_threads_own_mount_namespace() {
    isolated(async |node| {
        holds(node, DIRECTORIES, Some("mounted at /run/data in another"), |disk, _| {
            let directory = disk.publish.clone();
            in_thread(CloneFlags::CLONE_NEWNS, move || {
                sh(&format!(
                    "mount --make-rslave /; mkdir -p /run/data; mount -B {directory} /run/data"
                ));
                sh("mount --make-private /run/data")
            })
        })
        .await;
    });
}

#[test]
fn a_private_mapping_that_outlives_the_main_thread() {
    isolated(async |node| {
        holds(node, ALL, Some("mapped file"), |_, file| {
            // SAFETY: the child needs only the allocator, which the C library leaves usable.
            let child: Pid = match unsafe { fork() }.unwrap() {
                ForkResult::Parent { child } => child,
                // SAFETY: the mapping is new and never touched, and `exit` ends this thread alone.
                ForkResult::Child => unsafe {
                    let (length, access) = (4096.try_into().unwrap(), ProtFlags::PROT_READ);
                    mmap(None, length, access, MapFlags::MAP_PRIVATE, open(file), 0).unwrap();
                    std::thread::spawn(|| {
                        loop {
                            libc::pause();
                        }
                    });
                    libc::syscall(libc::SYS_exit, 0);
                    unreachable!()
                },
            };
            while !fs::read_to_string(format!("/proc/{child}/stat")).unwrap().contains(") Z ") {}
            Finally(move || kill(child, Signal::SIGKILL).unwrap())
        })
        .await;
    });
}

#[test]
fn a_running_program() {
    isolated(async |node| {
        holds(node, &["ext4", "tmpfs"], Some("program"), |disk, _| {
            sh(&format!("cp /bin/sleep {}", disk.publish));
            let program = format!("{}/sleep", disk.publish);
            Sleeper(std::process::Command::new(program).arg("1000").spawn().unwrap())
        })
        .await;
    });
}

#[test]
fn a_descriptor_of_a_path_or_of_a_detached_copy_of_the_mount() {
    isolated(async |node| {
        holds(node, &["ext4", "fuse"], Some("open file"), |disk, _| {
            File::options().read(true).custom_flags(libc::O_PATH).open(&disk.publish).unwrap()
        })
        .await;
        holds(node, &["btrfs", "tmpfs"], Some("open file"), |disk, _| {
            let flags = libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC;
            // SAFETY: the path ends in NUL, and the descriptor is new.
            let clone = |path: &std::ffi::CStr| unsafe {
                let tree = libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, path.as_ptr(), flags);
                OwnedFd::from_raw_fd(tree as i32)
            };
            disk.publish.as_str().with_nix_path(clone).unwrap()
        })
        .await;
    });
}

#[test]
fn a_descriptor_in_flight() {
    isolated(async |node| holds(node, ALL, None, |_, file| in_flight(open(file))).await);
}

#[test]
fn a_descriptor_in_flight_of_the_device_under_a_filesystem() {
    isolated(async |node| {
        holds(node, &["ext4"], None, |disk, _| in_flight(open(&disk.device))).await
    });
}

#[test]
fn a_file_that_is_registered_with_an_io_uring() {
    isolated(async |node| {
        holds(node, ALL, Some("io_uring file"), |_, file| ring_with(open(file))).await
    });
}

#[test]
fn a_bound_socket() {
    isolated(async |node| {
        holds(node, &["ext4", "tmpfs"], None, |disk, _| {
            // A socket's path is too short for the kubelet's.
            let directory = File::open(&disk.publish).unwrap();
            let path = format!("/proc/self/fd/{}/socket", directory.as_raw_fd());
            std::os::unix::net::UnixListener::bind(path).unwrap()
        })
        .await;
    });
}

fn detaches(device: String) -> impl Any {
    Finally(move || drop(sh(&format!("losetup --detach {device}"))))
}

#[test]
fn a_loop_device_that_an_ended_pod_set_up() {
    isolated(async |node| {
        let hold = |disk: &Disk, _: &str| detaches(node.attach_from_ended_pod(&disk.publish));
        holds(node, DIRECTORIES, Some("loop device over /disk"), hold).await;
    });
}

#[test]
fn a_loop_device_over_a_deleted_file() {
    isolated(async |node| {
        holds(node, &["ext4", "btrfs", "tmpfs"], Some("loop device over"), |_, file| {
            let device = node.attach(file);
            fs::remove_file(file).unwrap();
            detaches(device)
        })
        .await;
    });
}

/// Mounts an overlay at /run/o, with one side on the volume at `at`.
fn overlay(at: &str, side: &str) -> String {
    let (upper, lower) = if side == "upper" { (at, "/run/side") } else { ("/run/side", at) };
    format!(
        "mkdir -p /run/o {upper}/u {upper}/w {lower}/l
         mount -t overlay -o lowerdir={lower}/l,upperdir={upper}/u,workdir={upper}/w o /run/o"
    )
}

#[test]
fn an_overlay_by_its_upper_or_its_lower_layer() {
    isolated(async |node| {
        for (side, kinds) in [("upper", ["ext4", "tmpfs"]), ("lower", ["xfs", "btrfs"])] {
            holds(node, &kinds, Some("overlay on top of it, mounted at /run/o"), |disk, _| {
                sh(&overlay(&disk.publish, side));
                Finally(|| drop(sh("umount /run/o")))
            })
            .await;
        }
    });
}

#[test]
fn an_overlay_in_a_container_under_the_containers_own_names() {
    isolated(async |node| {
        holds(node, &["ext4", "tmpfs"], Some("overlay on top of it"), |disk, _| {
            let enter = format!("mkdir -p /run/data; mount --bind {} /run/data", disk.publish);
            Sleeper::apart(&format!("{enter}; {}", overlay("/run/data", "upper")))
        })
        .await;
    });
}

#[test]
fn an_overlay_that_was_unmounted_lazily() {
    isolated(async |node| {
        holds(node, &["ext4", "tmpfs"], None, |disk, _| {
            let mount = overlay(&disk.publish, "upper");
            Sleeper::after(&format!("{mount}; exec 3>/run/o/log; umount --lazy /run/o"))
        })
        .await;
    });
}

/// So the agent has its own program, once it has left its container's mounts.
#[test]
fn a_detached_copy_of_an_overlay_holds_only_what_its_layers_are_on() {
    let through_copy = |at: &str| {
        let copy = "mount --bind /run/o /run/copy; exec 3>/run/copy/log; umount --lazy /run/copy";
        sh(&format!("mkdir -p /run/copy; {}", overlay(at, "upper")));
        (Sleeper::after(copy), Finally(|| drop(sh("umount /run/o"))))
    };
    isolated(async |node| {
        holds(node, &["tmpfs"], Some("overlay"), |disk, _| through_copy(&disk.publish)).await;
        // With no test of the kernel's, the scan alone decides.
        without(&[libc::SYS_ustat]);
        let ((disk, _), machine) = (volume(node, "tmpfs"), node.machine().await);
        machine.remember().await.unwrap();
        let _user = through_copy("/run/other");
        disk.unmount("");
        becomes_free(&machine, &disk.subject).await;
    });
}

#[test]
fn an_overlay_whose_layers_have_relative_names() {
    isolated(async |node| {
        holds(node, &["ext4", "tmpfs"], None, |disk, _| {
            sh(&format!("cd {}; {}", disk.publish, overlay(".", "upper")));
            Finally(|| drop(sh("umount /run/o")))
        })
        .await;
    });
}

#[test]
fn an_older_kernel_names_less_and_frees_no_more() {
    isolated(async |node| {
        without(&[libc::SYS_openat2]);
        holds(node, &["ext4"], Some("overlay on top of it"), |disk, _| {
            sh(&overlay(&disk.publish, "upper"));
            Finally(|| drop(sh("umount /run/o")))
        })
        .await;
        let hold = |_: &Disk, file: &str| Sleeper::after(&format!("exec 3<>{file}"));
        holds(node, &["btrfs", "fuse", "raw"], Some("open file"), hold).await;
    });
}

/// Swap is the whole machine's, so the test has only the list of it, and a stand-in for its hold.
#[test]
fn a_swap_file_or_device() {
    isolated(async |node| {
        holds(node, &["ext4", "raw"], Some("swaps to"), |_, file| {
            fs::write("/run/swaps", format!("Filename Type\n{file} file\n")).unwrap();
            bind("/run/swaps", "/proc/swaps");
            (in_flight(open(file)), Finally(|| drop(sh("umount /proc/swaps"))))
        })
        .await;
    });
}
