//! VolumeAttachments. A write applies only to the very object that was judged.

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::{ApiError, ErrorKind, call, collect, read};

#[doc(hidden)]
pub use crate::compat::cluster_operator::Attachment;

pub(super) const MACHINE: &str = "csi.alpha.kubernetes.io/node-id";

/// The machine that an attachment was made for, if the node's name has since passed to another.
pub(super) fn earlier_machine(then: Option<String>, now: Option<&String>) -> Option<String> {
    then.filter(|then| now.is_some_and(|now| now != then))
}

/// The API server cannot select attachments by node, so this reads them all.
pub async fn list(
    client: &Client,
    mut keep: impl FnMut(&Attachment) -> bool,
) -> Result<Vec<Attachment>, ApiError> {
    list_with_machines(client, |attachment, _| keep(attachment)).await
}

/// `keep` also gets the driver's name for the machine, as the attacher noted it at the attach.
pub(crate) async fn list_with_machines(
    client: &Client,
    mut keep: impl FnMut(&Attachment, Option<String>) -> bool,
) -> Result<Vec<Attachment>, ApiError> {
    let compact = |object: VolumeAttachment| {
        let machine = object.annotations().get(MACHINE).cloned();
        Some(Attachment::from(object)).filter(|attachment| keep(attachment, machine))
    };
    collect(&api(client), &super::large_pages(), "volume attachments", compact).await
}

/// The name of each attachment and of its PersistentVolume, from the API server's cache. It asks
/// for the table that kubectl prints, which costs a fraction of the objects.
pub(super) async fn volumes_by_name(client: &Client) -> Result<Vec<(String, String)>, ApiError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Table {
        column_definitions: Vec<Column>,
        rows: Option<Vec<TableRow>>,
    }
    #[derive(Deserialize)]
    struct Column {
        name: String,
    }
    #[derive(Deserialize)]
    struct TableRow {
        cells: Vec<Value>,
    }

    const DOING: &str = "list volume attachments";
    let url = VolumeAttachment::url_path(&(), None) + "?resourceVersion=0&includeObject=None";
    let request = http::Request::get(url)
        .header(http::header::ACCEPT, "application/json;as=Table;v=v1;g=meta.k8s.io");
    let table: Table = call(DOING, async {
        client.request(request.body(Vec::new()).map_err(kube::Error::HttpError)?).await
    })
    .await?;
    let column = |title: &str| {
        let missing = || ApiError::because(ErrorKind::Other, DOING, format!("no column {title}"));
        table.column_definitions.iter().position(|it| it.name == title).ok_or_else(missing)
    };
    let (name, volume) = (column("Name")?, column("PV")?);
    let cell = |row: &TableRow, index: usize| Some(row.cells.get(index)?.as_str()?.to_owned());
    let rows = table.rows.iter().flatten();
    Ok(rows.filter_map(|row| cell(row, name).zip(cell(row, volume))).collect())
}

pub async fn get(client: &Client, name: &str) -> Result<Option<Attachment>, ApiError> {
    Ok(read(&api(client), "attachment", name).await?.map(Attachment::from))
}

/// False if it is gone, or another has its name.
pub async fn delete(client: &Client, attachment: &Attachment) -> Result<bool, ApiError> {
    let Attachment { name, uid, .. } = attachment;
    let same = Preconditions { uid: Some(uid.clone()), resource_version: None };
    let params = DeleteParams::default().preconditions(same);
    applied(call(format!("delete attachment {name}"), api(client).delete(name, &params)).await)
}

/// False if it has changed since it was read.
pub async fn set_finalizers(
    client: &Client,
    attachment: &Attachment,
    finalizers: &[&String],
) -> Result<bool, ApiError> {
    let Attachment { name, version, .. } = attachment;
    let patch = json!({"metadata": {"resourceVersion": version, "finalizers": finalizers}});
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    let doing = format!("strip the finalizer of attachment {name}");
    applied(call(doing, api(client).patch(name, &params, &patch)).await)
}

fn applied<T>(result: Result<T, ApiError>) -> Result<bool, ApiError> {
    match result {
        Err(error) if error.is_conflict() || error.is_not_found() => Ok(false),
        other => other.map(|_| true),
    }
}

fn api(client: &Client) -> Api<VolumeAttachment> {
    Api::all(client.clone())
}
