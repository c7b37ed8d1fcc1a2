//! The old paths of public items that have moved or been renamed. Each module here is glob-imported,
//! hidden, by the module that it is named after. Nothing in the crate uses them.

pub mod release {
    pub use crate::safety::{Backing, Blocked, Evidence, Holder, PodReleased, Released};
}

pub mod release_ports {
    pub use crate::safety::{
        Footprint, HostSnapshot as Glance, Kubelet, Processes, UsedVolume as Subject,
    };
}
