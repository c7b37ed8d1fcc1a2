//! The chart takes the values that the agent would start with, and no others.

use std::io::Write;

use serde_json::json;
use unmoor::config::{KEYS, Settings};

use super::*;

/// What `unmoor config` makes of the rendered ConfigMap.
#[track_caller]
fn effective(objects: &[Value]) -> Value {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let text = find(objects, "ConfigMap", "unmoor")["data"]["config.yaml"].as_str().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let mut unmoor = Command::new(env!("CARGO_BIN_EXE_unmoor"));
    unmoor.env_clear().args(["config", "--output=json", "--config"]).arg(file.path());
    serde_json::from_str(&run(&mut unmoor)).unwrap()
}

#[track_caller]
fn refusal(value: &str) -> String {
    let output = template("1.34.0", &[value]).output().unwrap();
    assert!(!output.status.success(), "{value} was accepted");
    // Helm's releases write a path with dots or with slashes.
    String::from_utf8(output.stderr).unwrap().replace('/', ".")
}

#[test]
fn the_defaults_are_those_of_the_binary() {
    let mut defaults = json!(Settings::default());
    (defaults["fastPath"], defaults["delayScaleDown"]) = (json!(true), json!(false));
    (defaults["detachWait"], defaults["inventoryIgnore"]) = (json!("auto"), json!([]));
    defaults["controllerNamespace"] = json!("unmoor-controller");
    assert_eq!(effective(&render(&[])), defaults);
    assert_eq!(effective(&render(&["config.fastPath=false"]))["fastPath"], false);
}

#[test]
fn the_schema_has_exactly_the_keys_of_the_binary() {
    fn paths(prefix: &str, schema: &Value) -> Vec<String> {
        let Some(properties) = schema["properties"].as_object() else {
            return vec![prefix.trim_start_matches('.').to_owned()];
        };
        properties.iter().flat_map(|(name, it)| paths(&format!("{prefix}.{name}"), it)).collect()
    }
    let schema: Value = serde_json::from_str(&read("daemonset/chart/values.schema.json")).unwrap();
    let mut in_schema = paths("", &schema["properties"]["config"]);
    let mut in_binary: Vec<_> = KEYS.iter().map(|key| key.path).collect();
    in_schema.sort();
    in_binary.sort_unstable();
    assert_eq!(in_schema, in_binary);
}

#[test]
fn each_distribution_lints_and_reaches_the_agent() {
    for name in ["kubeadm", "k3s", "rke2", "k0s", "microk8s", "openshift", "bottlerocket"] {
        let file = format!("daemonset/values/{name}.yaml");
        let mut lint = Tool::HELM.command().unwrap();
        lint.args(["lint", "--strict", "--kube-version=1.34.0"]).arg(source("daemonset/chart"));
        run(lint.arg("--values").arg(source(&file)));

        let values: Value = serde_saphyr::from_str(&read(&file)).unwrap();
        let settings = effective(&objects(template("1.34.0", &[]).arg("-f").arg(source(&file))));
        for key in ["kubeletDir", "runtimeSocket"] {
            assert_eq!(settings[key], values["config"][key], "{name}");
        }
    }
}

#[test]
fn the_agent_has_an_selinux_label_only_where_one_is_asked_for() {
    let label = |objects: &[Value]| {
        agent_pod(objects)["containers"][0]["securityContext"]["seLinuxOptions"].clone()
    };
    assert_eq!(label(&render(&[])), Value::Null);
    let file = source("daemonset/values/bottlerocket.yaml");
    let bottlerocket = objects(template("1.34.0", &[]).arg("-f").arg(file));
    assert_eq!(label(&bottlerocket), json!({"type": "super_t"}));
}

#[test]
fn values_as_people_write_them_reach_the_agent() {
    let mut helm = template(
        "1.34.0",
        &[
            "config.shutdown.timeout=1m 30s",
            "config.faults.hungAfter=2 min",
            "config.faults.kubeletDownAfter=never",
            "config.faults.budgetWait=0s",
            "config.faults.maxPerHour=1000",
            "config.kubeletDir=/data/kubelet/",
            "config.listen=localhost:9000",
            "config.fastPath=false",
            "config.delayScaleDown=true",
            "config.detachWait=45s",
            "config.inventoryIgnore={/mnt,device/sdb}",
            "logFormat=json",
        ],
    );
    let objects = objects(helm.arg("--set-string=config.dryRun=true"));
    let expected = "{dryRun: true, listen: '127.0.0.1:9000', logFormat: json, \
        kubeletDir: /data/kubelet, shutdown: {timeout: 90s}, \
        faults: {hungAfter: 120s, kubeletDownAfter: never, budgetWait: 0s, maxPerHour: 1000}}";
    let mut expected = json!(Settings::from_yaml(expected).unwrap());
    expected["controllerNamespace"] = json!("unmoor-controller");
    expected["inventoryIgnore"] = json!(["/mnt", "device/sdb"]);
    (expected["fastPath"], expected["delayScaleDown"]) = (json!(false), json!(true));
    expected["detachWait"] = json!("45s");
    assert_eq!(effective(&objects), expected);

    let (pod, container) = (agent_pod(&objects), &agent_pod(&objects)["containers"][0]);
    assert_eq!(pod["terminationGracePeriodSeconds"], 120);
    assert_eq!(container["ports"][0]["containerPort"], 9000);
    assert_eq!(container["readinessProbe"]["httpGet"]["host"], "127.0.0.1");
}

#[test]
fn a_setting_that_would_stop_the_agent_stops_helm() {
    for (key, text) in [
        ("shutdown.timeout", "90"),
        ("shutdown.timeout", "9.5s"),
        ("shutdown.timeout", "25h"),
        ("shutdown.timeout", "3M"),
        ("faults.hungAfter", "0s"),
        ("faults.kubeletDownAfter", "500ms"),
        ("faults.budgetWait", "1000h"),
        ("detachWait", "0s"),
        ("faults.maxConcurrent", "0"),
        ("pods.scope", "some"),
        ("kubeletDir", "kubelet"),
        ("listen", "0.0.0.0:70000"),
        ("listen", "10.0.0.256:80"),
        ("dryrun", "true"),
    ] {
        assert!(Settings::from_yaml(&format!("{key}: {text}")).is_err(), "{key}: {text}");
        let message = refusal(&format!("config.{key}={text}"));
        assert!(message.contains(key), "{key}: {message}");
    }
}

#[test]
fn a_bad_value_of_the_chart_itself_is_named() {
    for (value, named) in [
        ("imag.tag=1", "imag"),
        ("image.digest=latest", "image.digest"),
        ("daemonSet.maxUnavailable=0", "daemonSet.maxUnavailable"),
        ("daemonSet.seLinuxOptions.typ=super_t", "daemonSet.seLinuxOptions"),
        ("sweep.enabled=true,sweep.stripFinalizers={a}", "sweep.apply"),
    ] {
        let message = refusal(value);
        assert!(message.contains(named), "{value}: {message}");
    }
}

/// The rendered objects, or Helm's refusal.
fn with_file(values: &str) -> Result<Vec<Value>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values).unwrap();
    let output = template("1.34.0", &[]).arg("-f").arg(file.path()).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    if output.status.success() {
        Ok(serde_saphyr::from_multiple(&stdout).unwrap())
    } else {
        Err(stderr)
    }
}

#[test]
fn a_section_with_nothing_under_it_keeps_its_defaults() {
    let defaults = |file| serde_saphyr::from_str::<Value>(&read(file)).unwrap();
    let values = defaults("daemonset/chart/values.yaml");
    assert_eq!(defaults("daemonset/chart/files/defaults.yaml"), values, "run daemonset/render.sh");

    let sections: String =
        values.as_object().unwrap().keys().map(|it| format!("{it}:\n")).collect();
    let keys = "confinement:\n  enabled:\nimage:\n  repository:\n  tag:\nconfig:\n  faults:\n";
    for empty in [sections.as_str(), keys, "daemonSet:\n  nodeSelector:\n  env:\n"] {
        assert!(with_file(empty).unwrap() == with_file("").unwrap(), "{empty}");
    }
}

#[test]
fn a_tag_is_kept_as_it_was_written_or_refused() {
    let image = |values: &str| {
        let objects = with_file(&format!("image: {{{values}}}"))?;
        Ok::<_, String>(agent_pod(&objects)["containers"][0]["image"].clone())
    };
    for (values, expected) in [
        ("tag: 20260101", "localhost/unmoor:20260101"),
        ("tag: 42", "localhost/unmoor:42"),
        ("tag: '1.0'", "localhost/unmoor:1.0"),
        ("repository: 'host:5000/unmoor'", "host:5000/unmoor:0.1.0"),
        ("repository: 'host:5000/unmoor:2'", "host:5000/unmoor:2"),
    ] {
        assert_eq!(image(values).unwrap(), expected);
    }
    for tag in ["1.0", "1.10", "0123456", "1234e56"] {
        assert!(image(&format!("tag: {tag}")).unwrap_err().contains("put it in quotes"), "{tag}");
    }
    assert!(image("repository: 'a:1', tag: '2'").unwrap_err().contains("keep one"));
}

#[test]
fn the_webhook_url_comes_only_from_a_secret() {
    let objects = render(&["webhook.secretName=chat"]);
    let mut variables = agent_pod(&objects)["containers"][0]["env"].as_array().unwrap().iter();
    let url = variables.find(|it| it["name"] == unmoor::telemetry::webhook::VARIABLE).unwrap();
    assert_eq!(url["valueFrom"], json!({"secretKeyRef": {"name": "chat", "key": "url"}}));
}

#[test]
fn nothing_is_installed_unconfined_unless_that_is_asked_for() {
    let refused = template("1.29.4", &[]).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("set confinement.enabled=false"));
    for (version, confined) in [("1.29.4", false), ("1.30.0-eks-1", true)] {
        let text = run(&mut template(version, &[&format!("confinement.enabled={confined}")]));
        assert!(text.contains("kind: DaemonSet"));
        assert_eq!(text.contains("kind: ValidatingAdmissionPolicy"), confined, "{version}");
        // With no policy to hold it, this right would yield any node's credential.
        assert_eq!(text.contains("serviceaccounts/token"), confined, "{version}");
    }
}

#[test]
fn every_secret_can_be_read_only_where_that_is_asked_for() {
    const ON: &str = "controller.enabled=true,controller.clusterApi=true";
    assert!(refusal(ON).contains("controller.clusterNamespaces"));
    for (namespaces, kind) in [("fleet", "RoleBinding"), ("fleet,*", "ClusterRoleBinding")] {
        let objects = render(&[ON, &format!("controller.clusterNamespaces={{{namespaces}}}")]);
        let bindings = objects.iter().filter(|it| it["roleRef"]["name"] == "unmoor-kubeconfigs");
        assert_eq!(bindings.map(|it| &it["kind"]).collect::<Vec<_>>(), [kind]);
    }
}

#[test]
fn what_helm_only_renders_has_no_hook_for_kubectl_to_run_at_once() {
    let text = run(&mut template("1.34.0", EVERYTHING));
    assert!(!text.contains("helm.sh/hook") && !text.contains("kind: Job"));
}
