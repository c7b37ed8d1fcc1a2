//! Writes that are the same for every kind of object.

use futures::{StreamExt, TryStreamExt, stream};
use kube::Api;
use kube::api::DeleteParams;

use super::list::Object;
use crate::cluster::{ApiError, call, optional};

/// How many times a conditional write is tried against an object that keeps changing.
pub const ATTEMPTS: usize = 8;
const AT_ONCE: usize = 16;

/// Repeats `read_and_write` while someone else writes between its read and its write.
pub async fn again_on_conflict<T>(
    mut read_and_write: impl AsyncFnMut() -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    for _ in 1..ATTEMPTS {
        match read_and_write().await {
            Err(error) if error.is_conflict() => {}
            done => return done,
        }
    }
    read_and_write().await
}

/// An object that is gone already is a success. `what` is its kind for an error, as in "lease".
pub async fn delete<K: Object>(
    api: &Api<K>,
    what: &str,
    name: &str,
    params: DeleteParams,
) -> Result<(), ApiError> {
    optional(call(format!("delete {what} {name}"), api.delete(name, &params)).await).map(drop)
}

/// Runs `act` on the names concurrently, ignoring objects that no longer exist.
pub async fn for_each_name<T>(
    names: impl IntoIterator<Item = String>,
    act: impl AsyncFn(String) -> Result<T, ApiError>,
) -> Result<(), ApiError> {
    let acts = stream::iter(names).map(|name| async { optional(act(name).await).map(drop) });
    acts.buffer_unordered(AT_ONCE).try_collect().await
}
