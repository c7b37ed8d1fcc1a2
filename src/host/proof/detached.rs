//! Describes a mount that is in no table, as after a lazy unmount. It takes Linux 7.0.

use std::ffi::{CStr, OsStr};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use linux_raw_sys::general::{
    __NR_statmount, STATMOUNT_FS_SUBTYPE, STATMOUNT_FS_TYPE, STATMOUNT_MNT_BASIC,
    STATMOUNT_MNT_OPTS, STATMOUNT_MNT_POINT, STATMOUNT_MNT_ROOT, STATMOUNT_SB_BASIC,
    STATMOUNT_SB_SOURCE, statmount,
};
use nix::fcntl::{OFlag, open};
use nix::libc;
use nix::sys::stat::Mode;

use crate::host::mountinfo::{Dev, Mount};

const STATMOUNT_BY_FD: u32 = 1;
const NEEDED: u32 =
    STATMOUNT_SB_BASIC | STATMOUNT_MNT_BASIC | STATMOUNT_MNT_ROOT | STATMOUNT_FS_TYPE;
const WANTED: u32 =
    STATMOUNT_MNT_POINT | STATMOUNT_FS_SUBTYPE | STATMOUNT_SB_SOURCE | STATMOUNT_MNT_OPTS;

/// `struct mnt_id_req`, with the descriptor that the bindings do not have yet.
#[repr(C)]
struct Request {
    size: u32,
    fd: i32,
    mount_id: u64,
    mask: u64,
    namespace_id: u64,
}

/// The mount that a link in `/proc` leads into.
pub fn mount_behind(link: &Path) -> Option<Mount> {
    let file = open(link, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
    let (size, fd, mask) = (size_of::<Request>() as u32, file.as_raw_fd(), NEEDED | WANTED);
    let request = Request { size, fd, mount_id: 0, mask: mask.into(), namespace_id: 0 };
    let mut buffer = vec![0_u8; 32 * 1024];
    // SAFETY: the kernel reads the request, and writes no more than the buffer's length. The
    // buffer is longer than the header, which is made of integers.
    let header = unsafe {
        let (out, length) = (buffer.as_mut_ptr(), buffer.len());
        if libc::syscall(__NR_statmount.into(), &request, out, length, STATMOUNT_BY_FD) != 0 {
            return None;
        }
        out.cast::<statmount>().read_unaligned()
    };
    let has = |flags: u32| header.mask & u64::from(flags) == u64::from(flags);
    let bytes = |flag, at: u32| {
        let rest = buffer.get(offset_of!(statmount, str_) + at as usize..).filter(|_| has(flag))?;
        Some(CStr::from_bytes_until_nul(rest).ok()?.to_bytes())
    };
    let text = |flag, at| bytes(flag, at).map(|it| String::from_utf8_lossy(it).into_owned());
    let kind = text(NEEDED, header.fs_type)?;
    let options = bytes(STATMOUNT_MNT_OPTS, header.mnt_opts).filter(|_| kind == "overlay");
    let root = bytes(NEEDED, header.mnt_root)?;
    let point = bytes(STATMOUNT_MNT_POINT, header.mnt_point).unwrap_or(b"/");
    Some(Mount {
        id: header.mnt_id_old,
        parent: header.mnt_parent_id_old,
        dev: Dev(header.sb_dev_major, header.sb_dev_minor),
        root: OsStr::from_bytes(root.strip_suffix(b"//deleted").unwrap_or(root)).into(),
        point: OsStr::from_bytes(point).into(),
        kind: match text(STATMOUNT_FS_SUBTYPE, header.fs_subtype) {
            Some(subtype) => format!("{kind}.{subtype}"),
            None => kind,
        },
        source: text(STATMOUNT_SB_SOURCE, header.sb_source).unwrap_or_default(),
        overlay_options: options.unwrap_or_default().into(),
        ..Mount::default()
    })
}
