//! An image's `STOPSIGNAL`, which only the container runtime can tell.

use std::collections::BTreeMap;

use anyhow::Context;
use nix::sys::signal::Signal;
use serde_json::Value;

use super::grpc::{Client, messages};

/// Runtimes number the real-time signals as glibc does, whatever the image is built on.
const SIGRTMIN: i32 = 34;
const SIGRTMAX: i32 = 64;

/// containerd and CRI-O both put the image's configuration in a verbose status.
pub async fn stop_signal(runtime: &Client, image: &str) -> anyhow::Result<i32> {
    let request =
        ImageStatusRequest { image: Some(ImageSpec { image: image.to_owned() }), verbose: true };
    let status: ImageStatusResponse =
        runtime.ask("/runtime.v1.ImageService/ImageStatus", request).await?;
    let info: Value = serde_json::from_str(status.info.get("info").context("no such image")?)?;
    let config = info["imageSpec"]["config"].as_object().context("it has no configuration")?;
    match config.get("StopSignal").and_then(Value::as_str).unwrap_or_default() {
        "" => Ok(Signal::SIGTERM as i32),
        name => signal_number(name).with_context(|| format!("{name:?} is no signal")),
    }
}

fn signal_number(name: &str) -> Option<i32> {
    let name = name.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let from = |base: i32, offset: &str| match offset {
        "" => Some(base),
        _ => base.checked_add(offset.parse().ok()?),
    };
    let number = match (name.strip_prefix("RTMIN"), name.strip_prefix("RTMAX")) {
        (Some(offset), _) => from(SIGRTMIN, offset),
        (_, Some(offset)) => from(SIGRTMAX, offset),
        _ => name.parse().ok().or(format!("SIG{name}").parse::<Signal>().ok().map(|it| it as i32)),
    };
    number.filter(|number| (1..=SIGRTMAX).contains(number))
}

messages! {
    ImageStatusRequest { image: Option<ImageSpec> = 1 (message, optional), verbose: bool = 2 (bool) }
    ImageSpec { image: String = 1 (string) }
    ImageStatusResponse { info: BTreeMap<String, String> = 2 (btree_map = "string, string") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_signal_is_read_in_every_spelling_that_a_runtime_takes() {
        let known = ["SIGINT", "int", "2", "SIGRTMIN+3", "RTMAX-1", "SIGRTMIN"];
        assert_eq!(known.map(signal_number), [2, 2, 2, 37, 63, 34].map(Some));
        let unknown = ["0", "-9", "65", "SIGRTMAX+1", "RTMIN+2147483647", "SIG", "PLEASE"];
        assert_eq!(unknown.map(signal_number), [None; 7]);
    }
}
