//! Tells the kubelet where a plugin is.
//!
//! The kubelet sends the socket's path as the HTTP/2 authority, which hyper refuses. So this speaks
//! the frames itself and reads no headers. It needs none: the same reply suits both methods, since
//! the reply to `NotifyRegistrationStatus` has no fields and unknown ones are skipped.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::Result;
use prost::Message;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const ACK: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

#[derive(Message)]
struct PluginInfo {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    endpoint: String,
    #[prost(string, repeated, tag = "4")]
    versions: Vec<String>,
}

pub fn start(driver: &str, endpoint: &str) -> Result<()> {
    let (name, endpoint) = (driver.to_owned(), endpoint.to_owned());
    let info =
        PluginInfo { kind: "CSIPlugin".into(), name, endpoint, versions: vec!["1.0.0".into()] };
    let reply = crate::grpc::framed(&info.encode_to_vec());
    let socket = format!("/var/lib/kubelet/plugins_registry/{driver}-reg.sock");
    let _ = std::fs::remove_file(&socket);
    let listener = UnixListener::bind(socket)?;
    std::thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let reply = reply.clone();
            std::thread::spawn(move || serve(&connection, &reply));
        }
    });
    Ok(())
}

fn serve(mut connection: &UnixStream, reply: &[u8]) -> std::io::Result<()> {
    let send = move |kind: u8, flags: u8, stream: &[u8], payload: &[u8]| {
        let (length, mut connection) = ((payload.len() as u32).to_be_bytes(), connection);
        connection.write_all(&[&length[1..], &[kind, flags], stream, payload].concat())
    };
    connection.read_exact(&mut [0; 24])?;
    send(SETTINGS, 0, &[0; 4], &[])?;
    loop {
        let mut head = [0; 9];
        connection.read_exact(&mut head)?;
        let [high, middle, low, kind, flags, stream @ ..] = head;
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        connection.read_exact(&mut payload)?;
        match kind {
            SETTINGS if flags & ACK == 0 => send(SETTINGS, ACK, &stream, &[])?,
            PING if flags & ACK == 0 => send(PING, ACK, &stream, &payload)?,
            DATA if flags & END_STREAM != 0 => {
                send(HEADERS, END_HEADERS, &stream, b"\x88\0\x0ccontent-type\x10application/grpc")?;
                send(DATA, 0, &stream, reply)?;
                send(HEADERS, END_HEADERS | END_STREAM, &stream, b"\0\x0bgrpc-status\x010")?;
            }
            _ => {}
        }
    }
}
