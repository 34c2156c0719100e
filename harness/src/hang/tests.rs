use fabric::address::Qpn;
use fabric::survey::{ContextUse, CqUse, Fill, QpUse, SendUse, Survey};
use fabric::verbs::QpState;

use super::{Scope, may_have_suspects, report};

const SEND_CQ: usize = 0;
const RECV_CQ: usize = 1;

fn survey(change: impl FnOnce(&mut ContextUse)) -> Survey {
    let qp = QpUse {
        qpn: Qpn(0x12),
        state: QpState::Rts,
        send: SendUse::default(),
        receive: Some(Fill::default()),
        srq: None,
        recv_cq: Some(1),
        peer_trouble: None,
    };
    let cqs = (0..2).map(|handle| CqUse { handle, ..CqUse::default() }).collect();
    let mut context = ContextUse { qps: vec![qp], cqs, ..ContextUse::default() };
    change(&mut context);
    Survey { contexts: vec![context], ..Survey::default() }
}

fn send(context: &mut ContextUse) -> &mut SendUse {
    &mut context.qps[0].send
}

fn polling(before: &Survey, cq: usize) -> Survey {
    let mut after = before.clone();
    after.contexts[0].cqs[cq].empty_polls += 1;
    after
}

#[test]
fn unsignalled_requests_are_suspects_only_while_their_cq_is_polled_and_no_more_are_posted() {
    let before = survey(|context| send(context).unsignalled = 1);
    assert!(may_have_suspects(&before));
    assert_eq!(report(&before, &before, Scope::Suspects), [""; 0]);
    let mut after = polling(&before, SEND_CQ);
    assert!(report(&before, &after, Scope::Suspects)[0].contains("only unsignalled"));
    send(&mut after.contexts[0]).fill.progress += 1;
    assert_eq!(report(&before, &after, Scope::Suspects), [""; 0]);
    assert!(report(&before, &after, Scope::All)[0].contains("still complete"));
}

#[test]
fn a_server_that_waits_for_a_message_and_drains_its_send_cq_late_is_no_suspect() {
    let before = survey(|context| {
        context.qps[0].receive = Some(Fill { depth: 4, used: 4, progress: 0 });
        context.cqs[SEND_CQ].fill.used = 3;
    });
    assert!(!may_have_suspects(&before));
    let lines = report(&before, &polling(&before, RECV_CQ), Scope::All);
    assert!(lines.len() == 1 && lines[0].contains("4 receives posted") && lines[0].contains("3 unpolled"), "{lines:?}");
}

#[test]
fn the_likeliest_cause_comes_first_and_many_of_a_kind_are_counted() {
    let before = survey(|context| {
        context.cqs.extend((2..100).map(|handle| CqUse { handle, ..CqUse::default() }));
        *send(context) = SendUse { cq: 99, unsignalled: 2, ..SendUse::default() };
    });
    let lines = report(&before, &(0..100).fold(before.clone(), |it, cq| polling(&it, cq)), Scope::All);
    assert!(lines[0].contains("cq 99") && lines[0].contains("2 requests"), "{lines:?}");
    assert_eq!(lines[9..], ["and 91 more like these"]);
}

#[test]
fn a_program_that_polls_both_its_cqs_while_it_waits_for_a_message_is_no_suspect() {
    let before = survey(|context| {
        context.qps[0].receive = Some(Fill { depth: 4, used: 4, progress: 0 });
        send(context).unsignalled = 3;
    });
    assert!(may_have_suspects(&before));
    assert_eq!(report(&before, &polling(&polling(&before, SEND_CQ), RECV_CQ), Scope::Suspects), [""; 0]);
    assert!(report(&before, &polling(&before, SEND_CQ), Scope::Suspects)[0].contains("only unsignalled"));
}
