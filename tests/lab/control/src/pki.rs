//! A throw-away certificate authority. Its keys are good for one control plane and one month.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::Tool;
use crate::process::run;

pub struct Pki {
    dir: PathBuf,
}

const NEW_CERTIFICATE: &str =
    "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30";

impl Pki {
    /// Makes the authority, the API server's certificate and the key that signs tokens.
    pub fn create(dir: &Path, server_addresses: &[IpAddr]) -> Result<Self> {
        std::fs::create_dir_all(dir)?;
        let pki = Self { dir: dir.to_owned() };
        pki.openssl(&format!("{NEW_CERTIFICATE} -subj /CN=unmoor-lab -keyout ca.key -out ca.crt"))?;
        pki.openssl("ecparam -name prime256v1 -genkey -noout -out tokens.key")?;
        let addresses: String = server_addresses.iter().map(|ip| format!(",IP:{ip}")).collect();
        let names = format!("DNS:localhost,DNS:kubernetes.default.svc{addresses}");
        pki.issue("apiserver", "/CN=kube-apiserver", &format!("-addext subjectAltName={names}"))?;
        Ok(pki)
    }

    /// Issues a client certificate, as `NAME.crt` and `NAME.key`.
    pub fn issue_client(&self, name: &str, user: &str, groups: &[&str]) -> Result<()> {
        let groups: String = groups.iter().map(|group| format!("/O={group}")).collect();
        self.issue(name, &format!("{groups}/CN={user}"), "-addext extendedKeyUsage=clientAuth")
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    fn issue(&self, name: &str, subject: &str, extensions: &str) -> Result<()> {
        self.openssl(&format!(
            "{NEW_CERTIFICATE} -CA ca.crt -CAkey ca.key -subj {subject} -keyout {name}.key \
             -out {name}.crt -addext basicConstraints=critical,CA:FALSE {extensions}"
        ))
    }

    fn openssl(&self, args: &str) -> Result<()> {
        run(Tool::OPENSSL.command()?.current_dir(&self.dir).args(args.split_whitespace()))?;
        Ok(())
    }
}
