use std::collections::{BTreeMap, BTreeSet};

use super::*;

fn join(who: &Identity, fresh_id: u64) -> Call {
    Call::Join(Box::new(Join {
        who: who.clone(),
        fresh_id: fresh_id.to_string(),
        confirms_id: fresh_id.is_multiple_of(2),
        may_skip_dealing: fresh_id.is_multiple_of(3),
        session_ms: 100,
        rebalance_ms: 300,
        protocol_type: "consumer".into(),
        protocols: vec![("range".into(), "m".into())],
        ..Join::default()
    }))
}

/// A client as the protocol describes it.
#[derive(Default)]
struct Client {
    who: Identity,
    joined: Option<Joined>,
    share: Option<Share>,
}

impl Client {
    fn next_call(&self, ticket: Ticket) -> Call {
        let Some(joined) = &self.joined else { return join(&self.who, ticket) };
        let (who, generation) = (self.who.clone(), joined.generation);
        let deal = |(number, it): (usize, &MemberView)| {
            (
                it.who.member.clone(),
                Share { encoded: format!("{generation}/{number}").into(), partitions: Vec::new() },
            )
        };
        match self.share {
            Some(_) => Call::Heartbeat(who, generation),
            None => Call::Sync {
                who,
                generation,
                protocol: (None, None),
                shares: joined.members.iter().enumerate().map(deal).collect(),
            },
        }
    }

    fn take(&mut self, call_result: CallResult) {
        match call_result {
            Ok(CallReply::Joined(joined)) => {
                (self.who.member, self.joined) = (joined.member.clone(), Some(joined))
            }
            Ok(CallReply::Dealt { share, .. }) => self.share = Some(share),
            Ok(_) => {}
            Err(fault) => {
                (self.joined, self.share) = (None, None);
                match fault {
                    Fault::IdRequired(id) => self.who.member = id,
                    Fault::UnknownMember | Fault::FencedInstance => self.who.member.clear(),
                    _ => {}
                }
            }
        }
    }
}

#[test]
fn after_any_turmoil_every_call_is_answered_once_and_all_members_get_distinct_shares_of_one_generation()
 {
    for seed in 0..300 {
        let (mut rng, mut group, mut now_ms) =
            (fastrand::Rng::with_seed(seed), Coordinator::default(), 0);
        let fresh = |number: usize| Client {
            who: Identity {
                member: String::new(),
                instance: (number < 2).then(|| format!("static-{number}")),
            },
            ..Client::default()
        };
        let (mut clients, mut open) =
            (Vec::from_iter((0..5).map(fresh)), BTreeMap::<Ticket, Option<usize>>::new());
        for ticket in 0..1500 {
            let (is_calm, mut out) = (ticket >= 400, Answers::new());
            let number = if is_calm { ticket as usize % 5 } else { rng.usize(..5) };
            let call = match if is_calm { 99 } else { rng.u8(..30) } {
                0 => Some((None, Call::Leave(clients[number].who.clone()))),
                1 => {
                    open.values_mut().for_each(|it| _ = it.take_if(|it| *it == number));
                    clients[number] = fresh(number);
                    None
                }
                2 => {
                    now_ms += rng.u64(..200);
                    None
                }
                3 if rng.bool() => Some((None, Call::Dismiss)),
                _ if open.values().any(|it| *it == Some(number)) => None,
                _ => Some((Some(number), clients[number].next_call(ticket))),
            };
            if let Some((caller, call)) = call {
                open.insert(ticket, caller);
                group.handle(now_ms, ticket, call, &mut out);
            }
            now_ms += 1;
            group.tick(now_ms, &mut out);
            for (ticket, call_result) in out {
                let caller =
                    open.remove(&ticket).unwrap_or_else(|| panic!("seed {seed}: answered twice"));
                caller.into_iter().for_each(|number| clients[number].take(call_result.clone()));
            }
        }
        let shares: BTreeSet<_> =
            clients.iter().filter_map(|it| Some(it.share.clone()?.encoded)).collect();
        let expected =
            (0..5).map(|number| format!("{}/{number}", group.classic.generation).into()).collect();
        assert_eq!(
            (group.classic.phase, open.len(), shares),
            (Phase::Stable, 0, expected),
            "seed {seed}"
        );
    }
}

#[test]
fn a_member_that_beats_but_never_joins_again_is_left_behind_at_the_deadline() {
    let (mut group, mut out) = (Coordinator::default(), Answers::new());
    group.handle(0, 1, join(&Identity::default(), 1), &mut out);
    group.handle(0, 3, join(&Identity::default(), 3), &mut out);
    for now_ms in (50..300).step_by(50) {
        out.clear();
        group.handle(
            now_ms,
            9,
            Call::Heartbeat(Identity { member: "1".into(), instance: None }, 1),
            &mut out,
        );
        group.tick(now_ms, &mut out);
        assert_eq!(out, [(9, Err(Fault::Rebalancing))]);
    }
    group.tick(300, &mut out);
    assert!(
        matches!(&out[1], (3, Ok(CallReply::Joined(it))) if it.leader == "3" && it.members.len() == 1)
    );
}
