//! VolumeAttachments. A write applies only to the object that was read, never to a successor.

pub(crate) mod attached;

use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Client, Resource};
use serde::Deserialize;
use serde_json::{Value, json};
use unmoor_core::model;
use unmoor_core::objects::attachment::Attachment;

use crate::cluster::{ApiError, all, call, collect, large_pages, read};

/// The API server cannot select attachments by node, so this reads them all.
pub async fn list(
    client: &Client,
    mut keep: impl FnMut(&Attachment) -> bool,
) -> Result<Vec<Attachment>, ApiError> {
    let compact = |object: VolumeAttachment| Some(Attachment::from(object)).filter(&mut keep);
    collect(&all(client), &large_pages(), "volume attachments", compact).await
}

/// The name, the PersistentVolume and the node of each attachment, from the API server's cache. It
/// asks for the table that kubectl prints, which costs a fraction of the objects.
pub(in crate::cluster) async fn table(client: &Client) -> Result<Vec<[String; 3]>, ApiError> {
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
        let missing = || ApiError::other(DOING, format!("no column {title}"));
        table.column_definitions.iter().position(|it| it.name == title).ok_or_else(missing)
    };
    let columns = [column("Name")?, column("PV")?, column("Node")?];
    let cell = |row: &TableRow, index: usize| Some(row.cells.get(index)?.as_str()?.to_owned());
    let rows = table.rows.iter().flatten();
    Ok(rows.map(|row| columns.map(|index| cell(row, index).unwrap_or_default())).collect())
}

pub async fn get(client: &Client, name: &str) -> Result<Option<Attachment>, ApiError> {
    Ok(read(&all::<VolumeAttachment>(client), "attachment", name).await?.map(Attachment::from))
}

/// How far the detach has come.
pub async fn state(client: &Client, name: &str) -> Result<model::Attachment, ApiError> {
    Ok(read(&all::<VolumeAttachment>(client), "attachment", name).await?.into())
}

/// False if the attachment is gone, or a new one has its name.
pub async fn delete(client: &Client, attachment: &Attachment) -> Result<bool, ApiError> {
    let Attachment { name, uid, .. } = attachment;
    let same = Preconditions { uid: Some(uid.clone()), resource_version: None };
    let params = DeleteParams::default().preconditions(same);
    applied(
        call(
            format!("delete attachment {name}"),
            all::<VolumeAttachment>(client).delete(name, &params),
        )
        .await,
    )
}

/// False if the attachment has changed or gone since it was read.
pub async fn set_finalizers(
    client: &Client,
    attachment: &Attachment,
    finalizers: &[&String],
) -> Result<bool, ApiError> {
    let Attachment { name, version, .. } = attachment;
    let patch = json!({"metadata": {"resourceVersion": version, "finalizers": finalizers}});
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    let doing = format!("strip the finalizer of attachment {name}");
    applied(call(doing, all::<VolumeAttachment>(client).patch(name, &params, &patch)).await)
}

fn applied<T>(result: Result<T, ApiError>) -> Result<bool, ApiError> {
    match result {
        Err(error) if error.is_conflict() || error.is_not_found() => Ok(false),
        other => other.map(|_| true),
    }
}
