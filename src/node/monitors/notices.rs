//! Follows the cloud's notices, and reports when one comes and goes. It releases nothing.

use std::future::pending;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::sleep;
use unmoor_core::engine::Reporter;
use unmoor_core::model::Event;
use unmoor_core::trigger::notice::{Notice, Now};

use crate::config::{Notices, Provider, Settings};
use crate::host::system::{RunDir, uptime};
use crate::metadata::Service;
use crate::node::state::Context;
use crate::telemetry::{LogOnce, warn_of};

/// It outlasts the process, so that a new one whose service fails does not reopen the node. A boot clears it.
const FILE: &str = "notice.json";
/// Azure's shortest notice is 30 s, and it allows five calls a second.
const POLL: Duration = Duration::from_secs(1);

/// The notice that this boot has been given, as the last process to follow them left it.
pub fn stored(run: &RunDir, settings: &Settings) -> Option<Notice> {
    if settings.notices.provider == Provider::None { None } else { run.read_json(FILE) }
}

/// Keeps `context.notice` current, for as long as it is polled.
pub async fn watch(context: &Context) -> ! {
    let Notices { provider, address, acknowledge } = context.settings.notices;
    let Some(mut service) = Service::new(provider, address) else {
        warn_of(context.run.remove(FILE));
        match pending::<std::convert::Infallible>().await {}
    };
    show(context, stored(&context.run, &context.settings), Some("no answer yet".to_owned()));
    let (mut problem_log, mut acknowledgement_log, mut acknowledged) =
        (LogOnce::default(), LogOnce::default(), None);
    loop {
        let reading = service.read().await;
        problem_log
            .note(reading.trouble.as_ref().map_or(Ok(()), |why| Err(format!("notices: {why}"))));
        let (before, now) =
            (context.notice.get(), Now { wall: Timestamp::now(), uptime: uptime() });
        let notice = reading.follow(before.as_ref(), now, context.settings.shutdown.timeout);
        if notice != before {
            record_change(context, before.as_ref(), notice.as_ref());
        }
        let is_trusted = reading.trouble.is_none();
        show(context, notice.clone(), reading.trouble);
        if let Some(notice) = notice.filter(|_| acknowledge && is_trusted)
            && context.released_for.get().as_ref() == Some(&notice)
            && acknowledged.as_ref() != Some(&notice.id)
        {
            let sent = service.acknowledge(&notice).await;
            if matches!(sent, Ok(true)) {
                context.report(Event::NoticeAcknowledged, "the stop may begin now".to_owned());
                acknowledged = Some(notice.id);
            }
            acknowledgement_log.note(sent.map(drop));
        }
        sleep(POLL).await;
    }
}

fn record_change(context: &Context, before: Option<&Notice>, notice: Option<&Notice>) {
    let Some(notice) = notice else {
        warn_of(context.run.remove(FILE));
        return context.report(Event::NoticeWithdrawn, "no stop is announced any more".to_owned());
    };
    warn_of(context.run.write_json(FILE, notice));
    if before.is_none_or(|before| !before.has_terms_of(notice)) {
        let seconds = notice.time_left(uptime()).as_secs();
        context
            .report(Event::NoticeReceived, format!("{}; the release has {seconds} s", notice.what));
    }
}

fn show(context: &Context, notice: Option<Notice>, trouble: Option<String>) {
    context.metrics.set_notice(notice.is_some(), trouble.is_some());
    context.notice.set(notice);
    context.notice_trouble.set(trouble);
}
