//! Asks a cloud's metadata service whether this machine is to be stopped.

mod azure;
mod ec2;
mod gce;
mod http;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use unmoor_core::trigger::notice::{Announcement, Notice, Reading};

use self::azure::Azure;
use self::ec2::Ec2;
use self::http::Http;
use crate::config::Provider;

pub struct Service {
    http: Http,
    protocol: Protocol,
}

enum Protocol {
    Ec2(Ec2),
    Gce,
    Azure(Azure),
}

impl Service {
    /// `None` if notices are off. It makes no request.
    pub fn new(provider: Provider, address: SocketAddr) -> Option<Self> {
        let protocol = match provider {
            Provider::None => return None,
            Provider::Ec2 => Protocol::Ec2(Ec2::default()),
            Provider::Gce => Protocol::Gce,
            Provider::Azure => Protocol::Azure(Azure::default()),
        };
        Some(Self { http: Http::new(address), protocol })
    }

    pub async fn read(&mut self) -> Reading {
        match &mut self.protocol {
            Protocol::Ec2(ec2) => ec2.read(&self.http).await,
            Protocol::Gce => gce::read(&self.http).await,
            Protocol::Azure(azure) => azure.read(&self.http).await,
        }
    }

    /// Tells the platform that it need not wait for the notice's time. Returns whether it did.
    pub async fn acknowledge(&self, notice: &Notice) -> anyhow::Result<bool> {
        match self.protocol {
            Protocol::Azure(_) if notice.may_be_hastened => {
                azure::start_event(&self.http, &notice.id).await.map(|()| true)
            }
            _ => Ok(false),
        }
    }
}

/// The reading of a key that lists at most one stop.
fn reading(result: anyhow::Result<Option<Announcement>>) -> Reading {
    result
        .map_or_else(Reading::failed, |it| Reading { announced: Vec::from_iter(it), trouble: None })
}
