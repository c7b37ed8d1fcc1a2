//! A file server for the kernel's FUSE client. It has one file, `disk`, and can stop answering.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use nix::libc;
use nix::mount::{MsFlags, mount};

use crate::node::{Disk, Node};

const SIZE: usize = 8 << 20;
const ROOT: u64 = 1;
const FILE: u64 = 2;

#[derive(Clone)]
pub struct Server {
    gate: Arc<Mutex<()>>,
    disk: Arc<Mutex<Vec<u8>>>,
}

impl Server {
    pub fn volume(node: &Node, name: &str) -> (Disk, Self) {
        let mut server = None;
        let disk =
            node.share(name, |at| server = Some(Self::mount(&format!("server:/{name}"), at)));
        (disk, server.unwrap())
    }

    pub fn mount(source: &str, point: &str) -> Self {
        let server = Self { gate: Arc::default(), disk: Arc::new(Mutex::new(vec![0; SIZE])) };
        let (itself, source, point) = (server.clone(), source.to_owned(), point.to_owned());
        let (mounted, has_mounted) = mpsc::channel();
        std::thread::spawn(move || {
            // With descriptors of its own, it hangs up when the test ends, whatever else waits.
            // SAFETY: the table is this thread's alone from here on, and it uses none of these.
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
            let mut device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
            let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
            mount(Some(&*source), &*point, Some("fuse"), MsFlags::empty(), Some(&*options))
                .unwrap();
            mounted.send(()).unwrap();
            let mut request = vec![0; 1 << 20];
            while let Ok(length) = device.read(&mut request) {
                drop(itself.stall());
                if let Some(answer) = itself.answer(&request[..length]) {
                    let _ = device.write(&answer);
                }
            }
        });
        has_mounted.recv().unwrap();
        server
    }

    /// Until this is dropped, the server takes one more request and answers none.
    pub fn stall(&self) -> MutexGuard<'_, ()> {
        self.gate.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has(&self, text: &str) -> bool {
        self.disk.lock().unwrap().windows(text.len()).any(|bytes| bytes == text.as_bytes())
    }

    /// The layouts and numbers are those of `<linux/fuse.h>`. Nothing that it says is cached.
    fn answer(&self, request: &[u8]) -> Option<Vec<u8>> {
        let word = |at: usize| u32::from_ne_bytes(request[at..at + 4].try_into().unwrap());
        let words = |all: &[u32]| all.iter().flat_map(|it| it.to_ne_bytes()).collect::<Vec<_>>();
        let attributes = |node: u64| {
            let mode = if node == ROOT { libc::S_IFDIR } else { libc::S_IFREG } | 0o755;
            let head = [node, SIZE as u64, 0, 0, 0, 0].map(u64::to_ne_bytes).concat();
            [head, words(&[0, 0, 0, mode, 1, 0, 0, 0, 4096, 0])].concat()
        };
        let range = || word(48) as usize..SIZE.min((word(48) + word(56)) as usize);
        let body = match word(4) {
            // Forget, interrupt, and forget many.
            2 | 36 | 42 => return None,
            1 if &request[40..] == b"disk\0" => {
                Ok([&FILE.to_ne_bytes()[..], &[0; 32], &attributes(FILE)].concat())
            }
            1 => Err(libc::ENOENT),
            3 | 4 => Ok([vec![0; 16], attributes(word(16).into())].concat()),
            14 | 27 => Ok(vec![0; 16]),
            15 => Ok(self.disk.lock().unwrap()[range()].to_vec()),
            16 => {
                self.disk.lock().unwrap()[range()].copy_from_slice(&request[80..]);
                Ok(words(&[word(56), 0]))
            }
            17 => Ok(vec![0; 80]),
            // Release, fsync, flush, and release a directory.
            18 | 20 | 25 | 29 => Ok(Vec::new()),
            26 => Ok([words(&[7, 27, 0, 1 << 5, 0, 1 << 16]), vec![0; 40]].concat()),
            _ => Err(libc::ENOSYS),
        };
        let (error, body) = body.map_or_else(|error| (-error, Vec::new()), |body| (0, body));
        let head = words(&[16 + body.len() as u32, error.cast_unsigned()]);
        Some([&head, &request[8..16], &body].concat())
    }
}
