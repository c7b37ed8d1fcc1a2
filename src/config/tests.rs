use clap::Parser;
use proptest::prelude::*;
use unmoor_core::model::{Scope, Unmanaged};

use super::*;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    config: ConfigArgs,
}

fn load(file: &[u8], variables: &[(&str, &str)], flags: &[&str]) -> Result<Settings, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("config.yaml");
    std::fs::write(&path, file).unwrap();
    let start = ["unmoor", "--config", path.to_str().unwrap()];
    let command = Command::try_parse_from(start.iter().chain(flags)).unwrap();
    let variables = variables.iter().map(|(name, text)| (name.into(), text.into())).collect();
    command.config.load_with(variables).map_err(|error| format!("{error:#}"))
}

fn accepted(file: impl AsRef<[u8]>) -> Settings {
    load(file.as_ref(), &[], &[]).unwrap()
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, words: &[&str]) {
    let message = load(file.as_ref(), &[], &[]).unwrap_err();
    for word in words.iter().chain(&["config.yaml"]) {
        assert!(message.contains(word), "{word:?} is not in {message:?}");
    }
}

const EVERY_KEY: &str = "\
dryRun: true
listen: '[::1]:80'
logFormat: json
kubeletDir: /data/kubelet
runtimeSocket: /run/crio.sock
shutdown:
  timeout: 90s
pods: {scope: all, unmanaged: delete}
faults:
  readOnly: false
  hungAfter: 1500ms
  kubeletDownAfter: never
  budgetWait: 0s
  maxConcurrent: 2
  maxPerHour: 4
  stormLimit: 5
guard:
  enabled: false
notices: {provider: azure, address: '127.0.0.1:81', acknowledge: true}
fastPath: false
detachWait: 45s
controllerNamespace: power
inventoryIgnore:
- /mnt
- device/nvme*
delayScaleDown: true
";

fn every_key() -> Settings {
    Settings {
        dry_run: true,
        listen: "[::1]:80".parse().unwrap(),
        log_format: LogFormat::Json,
        kubelet_dir: Some("/data/kubelet".into()),
        runtime_socket: Some("/run/crio.sock".into()),
        shutdown: Shutdown { timeout: Duration::from_secs(90) },
        pods: PodRules { scope: Scope::All, unmanaged: Unmanaged::Delete },
        faults: Faults {
            read_only: false,
            hung_after: Duration::from_millis(1500),
            kubelet_down_after: None,
            budget_wait: Duration::ZERO,
            max_concurrent: 2,
            max_per_hour: 4,
            storm_limit: 5,
        },
        guard: Guard { enabled: false },
        notices: Notices {
            provider: Provider::Azure,
            address: "127.0.0.1:81".parse().unwrap(),
            acknowledge: true,
        },
        fast_path: false,
        delay_scale_down: true,
        detach_wait: Some(Duration::from_secs(45)),
        controller_namespace: "power".into(),
        inventory_ignore: vec!["/mnt".into(), "device/nvme*".into()],
    }
}

#[test]
fn each_key_can_come_from_the_file_a_variable_or_a_flag() {
    let all = every_key();
    assert_eq!(load(EVERY_KEY.as_bytes(), &[], &[]).unwrap(), all);
    assert_eq!(load(all.to_yaml().as_bytes(), &[], &[]).unwrap(), all);

    let tree = serde_json::to_value(&all).unwrap();
    let text = |key: &Key| {
        Some(value::list(key.path.split('.').fold(&tree, |at, name| &at[name]))?.join(","))
    };
    let given: Vec<_> = KEYS.iter().map(|key| (key.variable(), text(key).unwrap())).collect();
    let variables: Vec<_> = given.iter().map(|(name, text)| (&**name, &**text)).collect();
    assert_eq!(load(b"", &variables, &[]).unwrap(), all);

    let flag = |key: &Key| format!("--{}={}", key.flag(), text(key).unwrap());
    let flags: Vec<_> = KEYS.iter().map(flag).collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    assert_eq!(load(b"", &[], &flags).unwrap(), all);
}

#[test]
fn the_wait_for_a_detach_is_short_only_on_ec2_unless_it_is_set() {
    let (ec2, vsphere) = (Some("aws:///eu-west-1a/i-0abc"), Some("vsphere://4201"));
    let auto = Settings::default();
    assert_eq!(auto.detach_wait_on(ec2), Some(Duration::from_secs(20)));
    assert_eq!((auto.detach_wait_on(vsphere), auto.detach_wait_on(None)), (None, None));

    let set = load(b"detachWait: 1m", &[], &[]).unwrap();
    assert_eq!([ec2, vsphere].map(|it| set.detach_wait_on(it)), [Some(Duration::from_secs(60)); 2]);
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = b"faults: {maxConcurrent: 7, maxPerHour: 7, stormLimit: 7}";
    let variables = [
        ("UNMOOR_FAULTS_MAX_CONCURRENT", ""),
        ("UNMOOR_FAULTS_MAX_PER_HOUR", "8"),
        ("UNMOOR_FAULTS_STORM_LIMIT", "8"),
    ];
    let settings = load(file, &variables, &["--dry-run", "--faults-storm-limit", "9"]).unwrap();
    let Faults { max_concurrent, max_per_hour, storm_limit, .. } = settings.faults;
    assert_eq!((max_concurrent, max_per_hour, storm_limit, settings.dry_run), (7, 8, 9, true));
}

#[test]
fn a_file_with_nothing_in_it_gives_the_defaults() {
    let comments = "# a comment\n".repeat(20_000);
    for file in ["", "\n", "\u{feff}", "---\n", "{}", "faults:\n  # x\ndryRun:\n", &comments] {
        assert_eq!(accepted(file), Settings::default());
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let text = format!("\u{feff}{}", EVERY_KEY.replace('\n', "\r\n"));
    assert_eq!(accepted(&text), every_key());
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(accepted(text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()), every_key());
    }
    assert_eq!(accepted(format!("---\n{EVERY_KEY}---\n")), every_key());
}

#[test]
fn values_are_read_as_people_write_them() {
    for (text, seconds) in [
        ("90s", 90),
        ("1m30s", 90),
        ("1m 30s", 90),
        ("1.5m", 90),
        ("2 min", 120),
        ("2 Minutes", 120),
    ] {
        let timeout = accepted(format!("shutdown: {{timeout: {text}}}")).shutdown.timeout;
        assert_eq!(timeout, Duration::from_secs(seconds), "{text}");
    }
    for (text, on) in [("'true'", true), ("\"false\"", false), ("True", true), ("no", false)] {
        assert_eq!(accepted(format!("dryRun: {text}")).dry_run, on, "{text}");
    }
    let settings = accepted(
        "kubeletDir: /var//lib/kubelet/\nruntimeSocket: unix:///run/c.sock\nlisten: :81\n\
         faults.maxPerHour: '10'\nfaults: {kubeletDownAfter: off, stormLimit: 010}",
    );
    assert_eq!(settings.kubelet_dir.unwrap().as_os_str(), "/var/lib/kubelet");
    assert_eq!(settings.runtime_socket.unwrap().as_os_str(), "/run/c.sock");
    assert_eq!(settings.listen.to_string(), "0.0.0.0:81");
    assert_eq!((settings.faults.max_per_hour, settings.faults.storm_limit), (10, 10));
    assert_eq!(settings.faults.kubelet_down_after, None);
}

#[test]
fn a_bad_value_is_refused_by_the_name_of_its_key() {
    for (path, text, cause) in [
        ("shutdown.timeout", "90", "no unit"),
        ("shutdown.timeout", "'90'", "no unit"),
        ("shutdown.timeout", "2s", "the least is 10s"),
        ("shutdown.timeout", "3M", "months"),
        ("shutdown.timeout", "25h", "the most is 24h"),
        ("shutdown.timeout", "-30s", "not a duration"),
        ("shutdown.timeout", "99999999999999999999999h", "not a duration"),
        ("shutdown.timeout", "[90s]", "one value"),
        ("faults.kubeletDownAfter", "0s", "never turns it off"),
        ("faults.maxConcurrent", "0", "from 1 to 1000"),
        ("faults.maxConcurrent", "1.5", "whole number"),
        ("pods.scope", "some", "volumes or all"),
        ("dryRun", "maybe", "neither true nor false"),
        ("listen", "9847", "0.0.0.0:9847"),
        ("kubeletDir", "var/lib/kubelet", "absolute"),
        ("runtimeSocket", "unix://", "absolute"),
        ("inventoryIgnore", "/", "hide all data"),
        ("guard", "true", "these keys: enabled"),
    ] {
        assert_refused(format!("{}: {text}", path.replace('.', ":\n  ")), &[path, cause]);
    }
}

#[test]
fn a_misspelt_or_misplaced_key_gets_the_right_one() {
    for (file, meant) in [
        ("dryrun: true", "dryRun"),
        ("dry_run: true", "dryRun"),
        ("shutdwon: {timeout: 90s}", "shutdown"),
        ("shutdown: {timout: 90s}", "shutdown.timeout"),
        ("shutdown:\ntimeout: 90s", "shutdown.timeout"),
        ("pods: {dryRun: true}", "dryRun"),
    ] {
        assert_refused(file, &["unknown key", &format!("did you mean {meant}?")]);
    }
    assert_refused("pods: {colour: red}", &["pods.colour", "scope, unmanaged"]);
    assert_refused("config: {dryRun: true}", &["chart's values"]);
}

#[test]
fn a_key_that_is_set_twice_is_named() {
    assert_refused("dryRun: true\ndryRun: false", &["duplicate", "dryRun", "line 2"]);
    assert_refused("pods:\n  scope: all\n  scope: all", &["duplicate", "scope", "line 3"]);
    assert_refused("pods.scope: all\npods: {scope: all}", &["pods.scope is set twice"]);
}

#[test]
fn one_run_reports_every_problem_and_where_it_was_written() {
    let variables = [("UNMOOR_SHUTDOWN_TIMEOUT", "90")];
    let message = load(b"dryRun: 7", &variables, &["--pods-scope=x"]).unwrap_err();
    let starts =
        ["config.yaml: dryRun", "UNMOOR_SHUTDOWN_TIMEOUT: shutdown.", "--pods-scope: pods."];
    assert_eq!(message.split(" | ").count(), 3);
    assert!(
        message.split(" | ").zip(starts).all(|(line, start)| line.contains(start)),
        "{message}"
    );
}

#[test]
fn what_is_no_configuration_is_refused() {
    assert_refused(format!("#{}", " ".repeat(1 << 20)), &["over 1 MiB"]);
    assert_refused(b"dryRun: \xe9", &["UTF-8"]);
    assert_refused("pods:\n\0dryRun: true", &["UTF-8"]);
    assert_refused("dryRun=true", &["key: value"]);
    assert_refused("dryRun: true\n---\ndryRun: false", &["2 YAML documents"]);
    assert_refused("pods: {scope: all", &["line"]);
    assert_refused("dryRun:\u{a0}true\nlisten: :80", &["line 1 has a no-break"]);
    assert_refused("```yaml\ndryRun: true\n```", &["line 1 is a Markdown fence"]);
}

#[test]
fn a_file_that_expands_without_bound_is_refused() {
    let mut aliases = "a0: &a0 [x, x]\n".to_owned();
    for level in 1..60 {
        aliases += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
    }
    let long_text = format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a,".repeat(900));
    assert_refused(aliases, &["too large or too deep"]);
    assert_refused(long_text, &["too large or too deep"]);
    assert_refused("[".repeat(100_000), &["recursion limit"]);
}

#[test]
fn the_variables_of_a_service_are_not_settings() {
    let variables = [
        ("UNMOOR_SERVICE_HOST", "10.0.0.1"),
        ("UNMOOR_SERVICE_PORT_HTTP", "9847"),
        ("UNMOOR_PORT", "tcp://10.0.0.1:9847"),
        ("UNMOOR_PORT_9847_TCP_ADDR", "10.0.0.1"),
        ("UNMOOR_LISTEN_PORT", "tcp://10.0.0.2:80"),
        ("UNMOOR_WEBHOOK_URL", "https://chat.invalid/x"),
    ];
    assert_eq!(load(b"", &variables, &[]).unwrap(), Settings::default());
}

#[test]
fn a_misspelt_variable_gets_the_right_one() {
    for (name, meant) in
        [("UNMOOR_DRYRUN", "UNMOOR_DRY_RUN"), ("UNMOOR_READ_ONLY", "UNMOOR_FAULTS_READ_ONLY")]
    {
        let message = load(b"", &[(name, "true")], &[]).unwrap_err();
        assert_eq!(message, format!("{name}: unknown variable; did you mean {meant}?"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn printed_settings_read_back_the_same(
        directory in "(/[ -.0-~é]{0,60}[a-z]){1,4}",
        nanos in 10_000_000_000_u64..86_400_000_000_000,
        start in prop::sample::select(vec![Settings::default(), every_key()]),
    ) {
        let shutdown = Shutdown { timeout: Duration::from_nanos(nanos) };
        let settings = Settings { kubelet_dir: Some(directory.into()), shutdown, ..start };
        prop_assert_eq!(Settings::from_yaml(&settings.to_yaml()).unwrap(), settings);
    }
}
