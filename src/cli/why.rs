//! `unmoor why POD|PVC`: what its volumes are waiting for.

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::output::{Output, printable};
use super::{Verdict, with_cluster};
use crate::cluster::Target;
use crate::cluster::operator::trace::{self, Asked};
use crate::doctor::why::{Wait, waits};

const EXAMPLES: &str = "\
Examples:
  unmoor why db-0 -n shop
      Why that pod, or else that claim, waits for its volume
  unmoor why pvc/data-db-0 -o json
      The claim, for a program";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A pod or a claim: NAME, pod/NAME or pvc/NAME
    #[arg(value_name = "POD|PVC", value_parser = asked)]
    object: Asked,
    /// Its namespace [default: that of the kubeconfig's context]
    #[arg(short, long, value_parser = name)]
    namespace: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    target: Target,
}

fn name(text: &str) -> anyhow::Result<String> {
    let remedy = "a name has only letters, digits, - and .; give a namespace with -n";
    anyhow::ensure!(crate::objects::is_name(text), remedy);
    Ok(text.to_owned())
}

fn asked(text: &str) -> anyhow::Result<Asked> {
    let Some((kind, rest)) = text.split_once('/') else { return Ok(Asked::Either(name(text)?)) };
    match kind.to_ascii_lowercase().trim_end_matches('s') {
        "pod" | "po" => Ok(Asked::Pod(name(rest)?)),
        "pvc" | "persistentvolumeclaim" => Ok(Asked::Claim(name(rest)?)),
        _ => anyhow::bail!("write NAME, pod/NAME or pvc/NAME, and give a namespace with -n"),
    }
}

pub fn run(args: Args) -> anyhow::Result<Verdict> {
    let trace = with_cluster(&args.target, None, async |client| {
        let namespace = args.namespace.as_deref().unwrap_or(client.default_namespace());
        trace::read(client, namespace, &args.object).await
    })?;
    let (Asked::Pod(name) | Asked::Claim(name) | Asked::Either(name)) = &args.object;
    let kind = if trace.pod.is_some() { "pod" } else { "persistentvolumeclaim" };
    let object = format!("{kind}/{}/{name}", trace.namespace);
    let waits = waits(&trace, Timestamp::now());
    args.output.print(&json!({"object": object, "waits": waits}), || match &waits[..] {
        [] => format!("{object} is not waiting for a volume."),
        waits => waits.iter().flat_map(lines).map(|line| printable(&line) + "\n").collect(),
    })?;
    Ok(if waits.is_empty() { Verdict::Fine } else { Verdict::FellShort })
}

fn lines(wait: &Wait) -> Vec<String> {
    let volume = wait.persistent_volume.as_ref().map(|name| format!(", volume {name}"));
    let about = wait.claim.as_ref().map(|it| format!("claim {it}{}: ", volume.unwrap_or_default()));
    let mut lines = vec![format!("{}{}", about.unwrap_or_default(), wait.cause)];
    let node = wait.node.as_deref().unwrap_or_default();
    lines.extend(wait.last_release.iter().map(|it| format!("  last release of {node}: {it}")));
    lines.push(format!("  ends by itself: {}", wait.by_itself));
    lines.push(format!("  remedy: {}", wait.remedy));
    lines
}
