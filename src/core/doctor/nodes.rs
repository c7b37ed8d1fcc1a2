//! Checks of the nodes themselves.

use std::collections::BTreeMap;

use super::survey::Survey;
use super::{Check, Finding, Leaving};
use crate::objects::node::minor;

/// Kubernetes supports a kubelet this many minor versions behind the API server, and none ahead.
const MAX_LAG: u32 = 3;

pub fn readiness(survey: &Survey, leaving: &Leaving) -> Option<Finding> {
    let (name, object) = (leaving.name, format!("node/{}", leaving.name));
    let candidate = survey.candidates.get(name)?;
    if !candidate.has_network {
        let remedy = "repair its CNI plugin or its routes";
        return Some(Check::Network.warns(object, "it has no pod network", remedy));
    }
    let message = match leaving.surveyed.agent {
        Some(_) => "it is not Ready, so a release depends on its agent taking over",
        None => "it is not Ready and has no agent, so nothing may be left to stop its pods",
    };
    let remedy = format!(
        "repair its kubelet, or power the machine off and run `unmoor release {name} --powered-off`"
    );
    (!candidate.ready).then(|| Check::NodeReadiness.warns(object, message, &remedy))
}

/// One finding for each unsupported version, however many nodes run it.
pub fn skew(survey: &Survey) -> Vec<Finding> {
    let Some(server) = minor(&survey.server_version) else { return Vec::new() };
    let is_ahead = |version: &str| minor(version).is_some_and(|kubelet| kubelet > server);
    let is_behind = |version| minor(version).is_some_and(|it| server.saturating_sub(it) > MAX_LAG);
    let mut skewed: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    let mut has_sound_home = false;
    for (node, version) in &survey.kubelets {
        let is_home = survey.only.as_ref() != Some(node);
        has_sound_home |= is_home && !is_ahead(version);
        if is_home && (is_ahead(version) || is_behind(version)) {
            skewed.entry(version).or_default().push(node);
        }
    }
    let server = &survey.server_version;
    let finding = |(version, nodes): (&str, Vec<&str>)| {
        let (first, others) = nodes.split_first()?;
        let (relation, remedy) = if is_ahead(version) {
            ("newer than", "upgrade the control plane first, or give the node an older kubelet")
        } else {
            ("too far behind", "upgrade the kubelet")
        };
        let more = match others.len() {
            0 => String::new(),
            count => format!(" (as on {count} more nodes)"),
        };
        let message = format!(
            "its kubelet {version}{more} is {relation} the API server {server}, so a volume may not mount there"
        );
        let finding = Check::VersionSkew.warns(format!("node/{first}"), &message, remedy);
        Some(finding.error_if(!has_sound_home))
    };
    skewed.into_iter().filter_map(finding).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::Severity;

    fn skew_of(kubelets: &[&str], only: Option<&str>) -> Vec<(Severity, String)> {
        let named =
            kubelets.iter().enumerate().map(|(n, version)| (n.to_string(), (*version).into()));
        let survey = Survey {
            server_version: "v1.34.3-eks-1".into(),
            kubelets: named.collect(),
            only: only.map(str::to_owned),
            ..Survey::default()
        };
        skew(&survey).into_iter().map(|found| (found.severity, found.object)).collect()
    }

    #[test]
    fn skew_is_judged_by_the_minor_version() {
        assert_eq!(skew_of(&["v1.34.9+k3s1", "v1.31.0", "", "v2", "v1.99999999999"], None), []);
        assert_eq!(skew_of(&["v1.30.1", "v1.30.1"], None), [(Severity::Warning, "node/0".into())]);
    }

    #[test]
    fn a_newer_kubelet_is_an_error_only_when_there_is_no_other_kind_to_land_on() {
        let (sound, newer) = ("v1.34.0", "v1.35.0");
        assert_eq!(skew_of(&[sound, newer], Some("0")), [(Severity::Error, "node/1".into())]);
        let mixed = skew_of(&[sound, newer, sound], Some("0"));
        assert_eq!(mixed, [(Severity::Warning, "node/1".into())]);
        assert_eq!(skew_of(&[sound, newer], Some("1")), []);
    }
}
