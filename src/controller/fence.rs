//! The protocol of ClusterLabs' fence agents: options on standard input, an answer on standard output.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::process::Output;
use std::time::Duration;

use tokio::time::timeout;
use unmoor_core::engine::Failure;
use unmoor_core::model::cut;
use unmoor_core::model::power::{Mapping, Power};

use crate::config::machines::{is_credential, is_user_name, option_name};
use crate::host::program;
use crate::telemetry::webhook;

const MAX_MESSAGE_BYTES: usize = 300;

/// A Secret's data, validated for a fence agent. It has no `Debug`, so that it cannot be logged.
#[derive(Clone, Default)]
pub struct Credentials(BTreeMap<String, String>);

impl Credentials {
    /// Validates the Secret's data. The error never quotes a value.
    pub fn new(secret: &str, data: BTreeMap<String, Vec<u8>>) -> Result<Self, Failure> {
        let entry = |(key, value): (String, Vec<u8>)| {
            let refuse = |problem: &str| Failure(format!("Secret {secret}, key {key}: {problem}"));
            if !is_credential(&key) && !is_user_name(&key) {
                return Err(refuse("this is no credential; put it under the entry's options"));
            }
            let value = String::from_utf8(value).map_err(|_| refuse("save the value as UTF-8"))?;
            if value.contains(['\n', '\r']) {
                return Err(refuse(
                    "the value has a line break; one at the end comes from a file or from echo, \
                     so make the Secret with --from-literal",
                ));
            } else if value.contains(['\0', '\u{feff}']) {
                return Err(refuse(
                    "the value has a byte order mark or a NUL; save it as plain UTF-8",
                ));
            }
            Ok((key, value))
        };
        data.into_iter().map(entry).collect::<Result<_, _>>().map(Self)
    }

    /// Whether `line` may leak a secret. Fence agents quote passwords in their own ways, so any
    /// word of one counts. Special characters may come out escaped or garbled, so if a secret has
    /// any, every line that may hold escapes counts too.
    fn may_show_in(&self, line: &str) -> bool {
        let is_sign = |it: char| !it.is_ascii_alphanumeric();
        let may_be_encoded = line.contains(|it: char| !it.is_ascii() || "\\%&?".contains(it));
        let mut secrets = self.0.iter().filter(|(key, it)| !is_user_name(key) && !it.is_empty());
        secrets.any(|(_, secret)| {
            let words = secret.split(is_sign).filter(|word| word.len() >= 3);
            words.chain([secret.trim()]).any(|it| line.contains(it))
                || (may_be_encoded && secret.contains(is_sign))
        })
    }
}

pub struct Call<'a> {
    pub mapping: &'a Mapping,
    pub credentials: &'a Credentials,
    pub limit: Duration,
}

impl Call<'_> {
    pub async fn status(&self) -> Result<Power, Failure> {
        let output = self.run("status").await?;
        // Other programs exit 2 for bad usage, so both the exit code and the line must match.
        match (output.status.code(), &*verdicts(&output, "Status: ")) {
            (Some(0), [word]) if word == "ON" => Ok(Power::On),
            (Some(2), [word]) if word == "OFF" => Ok(Power::Off),
            _ => Err(self.failure(&output)),
        }
    }

    /// Powers the machine on or off. Returns whether the fence agent saw the state change.
    pub async fn switch(&self, to: Power) -> Result<bool, Failure> {
        let (output, state) = (self.run(to.as_str()).await?, to.as_str().to_uppercase());
        match (output.status.code(), &*verdicts(&output, "Success: ")) {
            (Some(0), [words]) if *words == format!("Powered {state}") => Ok(true),
            (Some(0), [words]) if *words == format!("Already {state}") => Ok(false),
            _ => Err(self.failure(&output)),
        }
    }

    /// The names of the fence agent's options. The error says why the agent is unusable.
    pub async fn options(&self) -> Result<BTreeSet<String>, Failure> {
        let output = self.run("metadata").await?;
        let text = String::from_utf8_lossy(&output.stdout);
        let document = roxmltree::Document::parse(&text).map_err(|_| self.failure(&output))?;
        let names = |tag: &'static str| {
            let elements = document.descendants().filter(move |it| it.has_tag_name(tag));
            elements.filter_map(|it| it.attribute("name")).map(option_name)
        };
        // `automatic="1"` marks an agent that fences storage or the network instead of power.
        if document.descendants().any(|it| it.attribute("automatic") == Some("1")) {
            return Err(Failure(format!("{} controls no power", self.mapping.agent)));
        }
        let actions: BTreeSet<_> = names("action").collect();
        match ["status", "off", "on"].into_iter().find(|it| !actions.contains(*it)) {
            Some(action) => Err(Failure(format!("{} has no action {action}", self.mapping.agent))),
            None => Ok(names("parameter").collect()),
        }
    }

    async fn run(&self, action: &str) -> Result<Output, Failure> {
        let (agent, input) = (&self.mapping.agent, self.input(action));
        let ran = timeout(self.limit, program::run(agent, &input, webhook::VARIABLE)).await;
        let silent = |_| Failure(format!("{agent} gave no answer in {} s", self.limit.as_secs()));
        ran.map_err(silent)?.map_err(|error| {
            Failure(match error.kind() {
                ErrorKind::FileTooLarge => format!("{agent} was ended for flooding its output"),
                _ => format!(
                    "cannot run {agent}: {error}; check its name, and use the controller's image"
                ),
            })
        })
    }

    fn input(&self, action: &str) -> String {
        let line = |(key, value): (&String, &String)| {
            // An agent trims each line, and takes one pair of quotes off a value.
            let quote = if value.trim() != value || value.starts_with('"') { "\"" } else { "" };
            format!("{key}={quote}{value}{quote}\n")
        };
        let options = self.mapping.options.iter().chain(&self.credentials.0);
        options.map(line).chain([format!("action={action}\n")]).collect()
    }

    fn failure(&self, output: &Output) -> Failure {
        let text = String::from_utf8_lossy(&[&*output.stderr, b"\n", &*output.stdout].concat())
            .into_owned();
        // Drop the agent's timestamp, or a repeated failure would look new each time.
        let lines =
            text.lines().map(|line| line.split_once(" ERROR: ").map_or(line, |it| it.1).trim());
        let mut lines = lines.filter(|line| !line.is_empty() && !line.contains("'-h' for usage"));
        let said = match lines.next_back() {
            Some(line) if self.credentials.may_show_in(line) => {
                "a line that may quote a credential"
            }
            Some(line) => cut(line, MAX_MESSAGE_BYTES),
            None => "nothing",
        };
        // Mask the addresses of Python objects, which also differ from call to call.
        let said = said
            .split(' ')
            .map(|it| if it.starts_with("0x") && it.len() > 10 { "0x…" } else { it });
        let said = Vec::from_iter(said).join(" ").replace(char::is_control, "\u{fffd}");
        Failure(format!("{} failed ({}), and said: {said}", self.mapping.agent, output.status))
    }
}

fn verdicts(output: &Output, prefix: &str) -> Vec<String> {
    let text = String::from_utf8_lossy(&output.stdout);
    text.lines().filter_map(|line| Some(line.strip_prefix(prefix)?.trim().to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    const PASSWORD: &str = " it's \"Hunter2\" ";

    fn credentials(key: &str, value: &[u8]) -> Result<Credentials, Failure> {
        Credentials::new("bmc", [(key.to_owned(), value.to_vec())].into())
    }

    /// Runs `work` on a fence agent made from `script`. Also returns what it wrote to `$0.out`.
    async fn with_agent<T>(
        script: &str,
        seconds: u64,
        work: impl AsyncFnOnce(&Call) -> T,
    ) -> (T, String) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("agent");
        // Written by `sh`: another test's child could inherit our descriptor, causing ETXTBSY.
        let write = format!("printf '#!/bin/sh\\n%s\\n' \"$0\" > {}", path.display());
        assert!(
            std::process::Command::new("sh")
                .args(["-c", &write, script])
                .status()
                .unwrap()
                .success()
        );
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        let options = [("ip".to_owned(), "bmc; $(true)".to_owned())].into();
        let mapping = &Mapping { agent: path.display().to_string(), options, secret: None };
        let credentials = &credentials("password", PASSWORD.as_bytes()).unwrap();
        let result =
            work(&Call { mapping, credentials, limit: Duration::from_secs(seconds) }).await;
        (result, std::fs::read_to_string(path.with_extension("out")).unwrap_or_default())
    }

    async fn status(script: &str) -> Result<Power, Failure> {
        with_agent(script, 60, async |call| call.status().await).await.0
    }

    #[tokio::test]
    async fn off_needs_both_the_line_and_the_code() {
        assert_eq!(status("echo Status: OFF; exit 2").await, Ok(Power::Off));
        assert_eq!(status("echo Status: ON").await, Ok(Power::On));
        for script in [
            "exit 2",
            "echo Status: OFF",
            "echo Status: OFF; exit 1",
            "echo Status: OFF >&2; exit 2",
            "echo Status: UNKNOWN; exit 2",
            "echo Status: OFFLINE; exit 2",
            "echo Status: ON; echo Status: OFF; exit 2",
            r"printf '\377\376'; exit 2",
            "echo Status: OFF; kill -INT $$",
        ] {
            assert!(status(script).await.is_err(), "{script}");
        }
    }

    #[tokio::test]
    async fn only_a_change_that_the_agent_saw_counts_as_one() {
        let off =
            async |script| with_agent(script, 60, async |it| it.switch(Power::Off).await).await.0;
        assert_eq!(off("echo Success: Powered OFF").await, Ok(true));
        assert_eq!(off("echo Success: Already OFF").await, Ok(false));
        assert!(off("echo Success: Powered ON").await.is_err() && off("true").await.is_err());
    }

    #[tokio::test]
    async fn options_go_to_standard_input_and_stay_text() {
        let script = r#"{ echo "arguments: $#"; cat; } > "$0.out""#;
        let (_, got) = with_agent(script, 60, async |call| call.status().await).await;
        let expected =
            format!("arguments: 0\nip=bmc; $(true)\npassword=\"{PASSWORD}\"\naction=status\n");
        assert_eq!(got, expected);
    }

    #[tokio::test]
    async fn no_failure_quotes_a_credential() {
        let Failure(said) = status("grep password | tr -d \\\" >&2; exit 1").await.unwrap_err();
        assert!(said.ends_with("may quote a credential") && !said.contains("Hunter2"), "{said}");
        let Failure(said) =
            status("echo 2026 ERROR: Connection timed out >&2; exit 1").await.unwrap_err();
        assert!(said.ends_with("(exit status: 1), and said: Connection timed out"), "{said}");
    }

    #[test]
    fn a_password_that_is_not_ascii_shows_in_no_spelling() {
        let secret = credentials("password", "пароль".as_bytes()).unwrap();
        for line in ["bad пароль", "bad Ð¿Ð°Ñ", r"bad b'\xd0\xbf'", "bad %D0%BF", "bad &#1087;"]
        {
            assert!(secret.may_show_in(line), "{line}");
        }
        assert!(!secret.may_show_in("Connection timed out"));
    }

    #[tokio::test]
    async fn a_flood_ends_the_agent_and_is_no_answer() {
        for script in ["echo Status: OFF; exec yes", "echo Status: OFF; yes >&2; exit 2"] {
            assert!(status(script).await.unwrap_err().0.contains("flooding"), "{script}");
        }
    }

    #[tokio::test]
    async fn an_agent_that_says_that_it_cuts_no_power_is_refused() {
        let options = async |automatic| {
            let on = format!(r#"<action name="on" automatic="{automatic}"/>"#);
            let script =
                format!(r#"echo '<a>{on}<action name="off"/><action name="status"/></a>'"#);
            with_agent(&script, 60, async |call| call.options().await).await.0
        };
        assert!(options(0).await.is_ok());
        assert!(options(1).await.unwrap_err().0.contains("controls no power"));
    }

    #[tokio::test]
    async fn one_failure_reads_the_same_each_time() {
        let said = async |at| {
            let failed = status(&format!("echo 'Connection at {at} refused' >&2; exit 1")).await;
            failed.unwrap_err().0.split_once("said: ").unwrap().1.to_owned()
        };
        assert_eq!(said("0x7f01a2b3c4d0").await, said("0x7f99887766a0").await);
        assert_ne!(said("0xc1").await, said("0xd4").await);
    }

    #[tokio::test]
    async fn an_agent_that_hangs_is_ended_with_its_children() {
        let script = r#"sleep 600 & echo $! > "$0.out"; wait"#;
        let (result, child) = with_agent(script, 3, async |call| call.status().await).await;
        assert!(result.unwrap_err().0.contains("no answer in 3 s"));
        let stat = format!("/proc/{}/stat", child.trim().parse::<u32>().unwrap());
        for _ in 0..600 {
            if std::fs::read_to_string(&stat).ok().is_none_or(|it| it.contains(") Z")) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        panic!("its child runs on");
    }

    #[test]
    fn a_secret_that_could_add_an_option_or_name_a_machine_is_refused() {
        for (key, value, words) in [
            ("password", &b"Hunter2\naction=off"[..], "line break"),
            ("password", b"Hunter2\n", "--from-literal"),
            ("password", b"Hunter2\rip=other", "line break"),
            ("password", b"\xef\xbb\xbfHunter2", "byte order mark"),
            ("password", b"Hunter2\xff", "UTF-8"),
            ("ip", b"Hunter2", "under the entry's options"),
        ] {
            let Failure(said) = credentials(key, value).err().unwrap();
            assert!(
                said.contains(key) && said.contains(words) && !said.contains("Hunter2"),
                "{said}"
            );
        }
    }
}
