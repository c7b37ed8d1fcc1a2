//! Counts the superblocks of the filesystems that the kernel does not list by device number.

use std::collections::BTreeMap;
use std::io;

use crate::host::files;
use crate::host::mountinfo::Dev;
use crate::host::source::Tree;

/// These have an entry in `/sys/class/bdi` per superblock, named by serial and not device number.
pub const COUNTED: [&str; 3] = ["ceph", "cifs", "smb3"];

/// The highest number of superblocks of each [`COUNTED`] type that was seen during a scan.
#[derive(Default)]
pub struct Superblocks(BTreeMap<&'static str, usize>);

impl Superblocks {
    pub fn count(&mut self) -> io::Result<()> {
        self.add(&files::names("/sys/class/bdi")?);
        Ok(())
    }

    fn add(&mut self, entries: &[String]) {
        for kind in COUNTED {
            let is_of_kind = |it: &&String| it.rsplit_once('-').is_some_and(|it| it.0 == kind);
            let most = self.0.entry(kind).or_default();
            *most = entries.iter().filter(is_of_kind).count().max(*most);
        }
    }

    /// Whether every superblock of the tree's type is mounted, and none under the tree's number.
    pub fn rules_out<'a>(
        &self,
        tree: &Tree,
        mounted: impl Iterator<Item = (&'a Dev, &'a String)>,
    ) -> bool {
        let Some(most) = self.0.get(tree.kind.as_str()) else { return false };
        let alike: Vec<Dev> = mounted.filter(|it| *it.1 == tree.kind).map(|it| *it.0).collect();
        !alike.contains(&tree.dev) && *most <= alike.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ceph_superblock_is_gone_only_when_all_that_exist_are_mounted_under_other_numbers() {
        let tree = r#"{"dev": [0, 50], "kind": "ceph", "mount_id": 1, "place": "mon:/a"}"#;
        let tree: Tree = serde_json::from_str(tree).unwrap();
        let rules_out = |entries: &[&str], mounted: &[(u32, &str)]| {
            let mut census = Superblocks::default();
            census.add(&entries.iter().map(|it| it.to_string()).collect::<Vec<_>>());
            census.add(&[]);
            let mounted: BTreeMap<_, _> =
                mounted.iter().map(|it| (Dev(0, it.0), it.1.into())).collect();
            census.rules_out(&tree, mounted.iter())
        };
        assert!(rules_out(&["8:0", "cifs-1"], &[]));
        assert!(rules_out(&["ceph-2"], &[(51, "ceph")]));
        assert!(!rules_out(&["ceph-1", "ceph-2"], &[(51, "ceph"), (52, "cifs")]));
        assert!(!rules_out(&["ceph-1"], &[(50, "ceph")]));
    }
}
