//! Where the lab keeps things. Nothing but `target/` is written inside the checkout.

use std::path::{Path, PathBuf};

use unmoor_lab_control::tools::cache_dir;

/// A file or directory of this repository.
pub fn source(path: &str) -> PathBuf {
    let lab = Path::new(env!("CARGO_MANIFEST_DIR"));
    lab.ancestors().nth(2).unwrap_or(lab).join(path)
}

/// A file of the running cluster. They all go when the next cluster starts.
pub fn cluster(name: &str) -> PathBuf {
    cache_dir().join("cluster").join(name)
}

pub fn volume(handle: &str) -> PathBuf {
    cluster(&format!("volumes/{handle}"))
}

/// An empty directory at `path`, whatever was there.
pub fn fresh(path: PathBuf) -> std::io::Result<PathBuf> {
    if path.exists() {
        std::fs::remove_dir_all(&path)?;
    }
    std::fs::create_dir_all(&path)?;
    Ok(path)
}
