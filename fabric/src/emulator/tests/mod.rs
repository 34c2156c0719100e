//! Retry, RNR, removal and resize, with no socket, process or sleep.

mod rig;

use std::time::Duration;

use rig::World;

use super::Settings;
use crate::control::{Call, Kind, Reply, Request};
use crate::expect_reply;
use crate::shm::{Arming, CompletionRing, Entry, Tag};
use crate::verbs::{Destination, QpAttrs, WcStatus};

const TICK: Duration = Duration::from_nanos(1);
const ACK_TIMEOUT: Duration = Duration::from_nanos(4096 << 14);
const RNR_DELAY: Duration = Duration::from_micros(1280);

fn attrs() -> QpAttrs {
    QpAttrs { timeout: 14, retry_cnt: 2, rnr_retry: 3, min_rnr_timer: 14, ..QpAttrs::default() }
}

/// Whole messages, and packets that take no liberties.
fn executors() -> [World; 2] {
    [false, true].map(|pcap| World::new(Settings { pcap, ..Settings::default() }))
}

#[test]
fn an_unanswered_send_fails_exactly_when_its_retries_are_spent() {
    for mut world in executors() {
        let [mut a, _b] = world.pair(attrs(), 100);
        world.fault("link-down node2");
        world.post_send(&a);
        world.wait(3 * ACK_TIMEOUT - TICK);
        assert_eq!(a.poll(), None);
        world.wait(TICK);
        assert_eq!(a.poll(), Some(WcStatus::RetryExceeded));
        assert_eq!(world.emulator.next_deadline(), None);
    }
}

#[test]
fn a_retry_gets_through_once_the_link_is_back() {
    for mut world in executors() {
        let [mut a, mut b] = world.pair(attrs(), 100);
        world.post_receive(&mut b);
        world.fault("link-down node2 --for 100ms");
        world.post_send(&a);
        world.wait(2 * ACK_TIMEOUT);
        assert_eq!([a.poll(), b.poll()], [Some(WcStatus::Success); 2]);
    }
}

#[test]
fn a_send_without_a_receive_fails_exactly_when_its_rnr_retries_are_spent() {
    for mut world in executors() {
        let [mut a, _b] = world.pair(attrs(), 100);
        world.post_send(&a);
        world.wait(3 * RNR_DELAY - TICK);
        assert_eq!(a.poll(), None);
        world.wait(TICK);
        assert_eq!(a.poll(), Some(WcStatus::RnrRetryExceeded));
    }
}

#[test]
fn endless_rnr_retries_outlast_a_minute_and_end_with_the_receive() {
    for mut world in executors() {
        let [mut a, mut b] = world.pair(QpAttrs { rnr_retry: 7, ..attrs() }, 100);
        world.post_send(&a);
        world.wait(Duration::from_secs(60));
        assert_eq!(a.poll(), None);
        world.post_receive(&mut b);
        world.wait(Duration::from_millis(10));
        assert_eq!([a.poll(), b.poll()], [Some(WcStatus::Success); 2]);
    }
}

#[test]
fn after_a_removal_no_destructor_is_answered_while_a_sender_is_inside() {
    let mut world = World::new(Settings::default());
    let [a, b] = world.pair(attrs(), 100);
    world.send(a.file, Request::Resolve(a.qp, Destination::default()), Vec::new());
    assert!(matches!(world.reply(), Some((Ok(Reply::Route(Some(_))), _))));
    let copying = a.header.enter(0, b.context, b.qpn.0);
    world.fault("remove node2");
    world.send(b.file, Request::Verb(Call::Destroy(Kind::Mr, b.mr.handle)), Vec::new());
    world.wait(Duration::from_secs(10));
    assert!(world.reply().is_none());
    drop(copying);
    world.wait(Duration::from_millis(50));
    assert_eq!(world.reply().unwrap().0.unwrap_err().errno, libc::EIO);
}

#[test]
fn a_long_message_leaves_room_for_a_removal_and_then_writes_no_more() {
    let mut world = World::new(Settings::default());
    let [mut a, mut b] = world.pair(attrs(), 32 << 20);
    a.buffer.fill(1);
    world.post_receive(&mut b);
    world.post_send(&a);
    world.fault("remove node2");
    let written = |buffer: &[u8]| buffer.partition_point(|byte| *byte == 1);
    let on_return = written(&b.buffer);
    assert!((1..32 << 20).contains(&on_return), "{on_return}");
    world.wait(Duration::from_secs(1));
    assert_eq!((a.poll(), written(&b.buffer)), (Some(WcStatus::RetryExceeded), on_return));
}

#[test]
fn a_completion_that_goes_to_the_old_ring_during_a_resize_raises_one_event() {
    let mut world = World::new(Settings::default());
    let [a, b] = world.pair(attrs(), 100);
    world.send(a.file, Request::Resolve(a.qp, Destination::default()), Vec::new());
    world.reply().unwrap().0.unwrap();
    b.cq.trigger().arm(Arming::Any);
    let sending = a.header.enter(0, b.context, b.qpn.0);
    world.send(b.file, Request::Verb(Call::ResizeCq { cq: b.cq.spec.handle, entries: 100 }), Vec::new());
    assert!(world.reply().is_none());
    b.cq.push(Entry::new(Tag(1), 0, 0), false, a.context);
    drop(sending);
    world.wait(Duration::from_millis(1));
    let spec = expect_reply!(world.reply().unwrap().0.unwrap(), Reply::Cq).unwrap();
    assert_eq!(world.completion_events(&b), 1);
    assert_eq!(CompletionRing::open(&b.arena, spec).unwrap().trigger().arming(), None);
}

#[test]
fn one_seed_gives_one_schedule() {
    let schedule = |seed| {
        let mut world = World::new(Settings { chaos: true, seed, ..Settings::default() });
        let [mut a, mut b] = world.pair(attrs(), 5000);
        let send = |_| {
            world.post_receive(&mut b);
            world.post_send(&a);
            (0..)
                .find(|_| {
                    a.poll().is_some() || {
                        world.wait(Duration::from_micros(10));
                        false
                    }
                })
                .unwrap()
        };
        [(); 4].map(send)
    };
    assert_eq!(schedule(1), schedule(1));
    assert_ne!(schedule(1), schedule(2));
}
