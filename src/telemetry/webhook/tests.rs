use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::thread::JoinHandle;

use serde_json::Value;

use super::*;
use crate::telemetry::metrics::tests::record;

const PATIENCE: Duration = Duration::from_secs(120);

fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/hooks/s3cret?token=s3cret", listener.local_addr().unwrap());
    (listener, url)
}

/// Answers one request with each status, and returns the requests' heads and bodies.
fn answer(listener: TcpListener, statuses: &'static [u16]) -> JoinHandle<Vec<(String, Value)>> {
    let serve = move |status| {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let mut head = String::new();
        while stream.read_line(&mut head).unwrap() > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.unwrap().parse().unwrap()];
        stream.read_exact(&mut body).unwrap();
        write!(stream.get_mut(), "HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n").unwrap();
        (head, serde_json::from_slice(&body).unwrap())
    };
    std::thread::spawn(move || statuses.iter().map(serve).collect())
}

#[tokio::test]
async fn a_release_is_posted_with_its_record_and_a_text() {
    let (listener, url) = listen();
    let server = answer(listener, &[200]);
    let webhook = Webhook::new(&format!("{url}\n"), "node-1").unwrap();
    webhook.send(&record());
    webhook.flush(PATIENCE).await;

    let (head, body) = server.join().unwrap().remove(0);
    assert!(head.starts_with("POST /hooks/s3cret?token=s3cret HTTP/1.1"), "{head}");
    assert!(head.contains("content-type: application/json"), "{head}");
    let text = "unmoor on node-1: shutdown: incomplete after 2.5 s; volumes: 1 detached, 1 blocked\n\
        pv-2: blocked at prove: held by tar";
    assert_eq!([&body["text"], &body["node"]], [text, "node-1"]);
    assert_eq!(body["release"]["volumes"][0]["name"], "pv-2");
}

#[tokio::test]
async fn a_busy_server_is_tried_again_and_a_refusal_is_not() {
    let (listener, url) = listen();
    let server = answer(listener, &[503, 200, 404, 200]);
    let webhook = Webhook::new(&url, "node-1").unwrap();
    ["A", "B", "C"].iter().for_each(|reason| webhook.send_event(reason, ""));
    webhook.flush(PATIENCE).await;
    let reasons: Vec<_> =
        server.join().unwrap().into_iter().map(|(_, body)| body["reason"].clone()).collect();
    assert_eq!(reasons, ["A", "A", "B", "C"]);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_answers_holds_nobody_up() {
    let (_never_accepting, url) = listen();
    let webhook = Webhook::new(&url, "node-1").unwrap();
    (0..10 * MAX_QUEUED).for_each(|_| webhook.send(&record()));
    let start = tokio::time::Instant::now();
    webhook.flush(Duration::from_secs(2)).await;
    assert_eq!(start.elapsed(), Duration::from_secs(2));
}

#[tokio::test]
async fn a_failure_is_explained_without_the_url() {
    let (listener, url) = listen();
    let url = parse(&url.replace("http:", "https:")).unwrap().unwrap();
    let server = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(b"HTTP/1.1 400 this is no TLS\r\n\r\n").unwrap();
        let _ = stream.read_to_end(&mut Vec::new());
    });
    let failure = attempt(&client(&url).unwrap(), &url, "{}").await.unwrap_err();
    assert_eq!(failure.to_string(), "the TLS handshake failed");
    server.join().unwrap();
}

#[test]
fn a_bad_url_is_refused_without_being_shown() {
    for url in ["s3cret", "ftp://s3cret/", "https://s3 cret/", "https://me:s3cret@chat.invalid/"] {
        let message = format!("{:?}", parse(url).unwrap_err());
        assert!(message.contains(VARIABLE) && !message.contains("cret"), "{message}");
    }
    assert!(Webhook::new(" \n", "node-1").unwrap().0.is_none());
}

#[test]
fn text_stays_text() {
    let said = "\"}<!channel> @all [pay](http://x) a&b\nforged";
    let body: Value = serde_json::from_str(&message::event("n", "R", said)).unwrap();
    let shown = "\"}&lt;!channel&gt; @\u{200b}all [pay]\u{200b}(http://x) a&amp;b forged";
    assert_eq!(body["text"], format!("unmoor on n: R: {shown}"));
}
