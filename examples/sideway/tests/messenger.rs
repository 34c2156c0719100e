//! Each test has a fabric of its own, with the client on node1 and a server on node2.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use fakeverbs::{Fabric, Setup};
use fakeverbs_example::Messenger;

const SERVER: &str = "node2:7471";

fn echo_in_capitals(_: &Fabric) {
    let (socket, _) = TcpListener::bind(SERVER).unwrap().accept().unwrap();
    let mut server = Messenger::connect(socket).unwrap();
    while let Ok(request) = server.receive() {
        let reply = request.to_ascii_uppercase();
        server.send(&reply).unwrap();
    }
}

fn with_server(fixture: &str) -> Setup<'static> {
    Setup::fixture(fixture).background("node2", echo_in_capitals).timeout(Duration::from_secs(60))
}

/// Tries until the server listens. The fabric's time-out is the deadline.
fn client() -> Messenger {
    loop {
        match TcpStream::connect(SERVER) {
            Ok(socket) => return Messenger::connect(socket).unwrap(),
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

#[test]
fn a_message_and_its_reply_cross_the_link() {
    for fixture in ["ib-pair", "roce-pair"] {
        with_server(fixture).strict().run(|fabric| {
            let mut client = client();
            client.send(b"hello").unwrap();
            assert_eq!(client.receive().unwrap(), b"HELLO");
            assert_eq!(fabric.port("node2/fake0/1").unwrap().rx_bytes, 5);
        });
    }
}

#[test]
fn a_send_fails_once_the_link_is_down() {
    with_server("ib-pair").explain().run(|fabric| {
        let mut client = client();
        fabric.fault("link-down node2/fake0/1").unwrap();
        assert_eq!(client.send(b"hello").unwrap_err().to_string(), "RetryCounterExceededError");
    });
}
