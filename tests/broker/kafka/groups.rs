//! Members and their commits.

use kafka_protocol::messages::{
    leave_group_request::MemberIdentity, sync_group_request::SyncGroupRequestAssignment,
};

use super::*;

pub fn heartbeat(kafka: &mut Kafka, (member, generation_id): (&str, i32)) -> i16 {
    kafka
        .call(
            4,
            &build!(HeartbeatRequest {
                group_id: text("g"),
                member_id: text(member),
                generation_id
            }),
        )
        .error_code
}

pub fn sync_request(
    (member, generation_id): (&str, i32),
    shares: &[(&str, &[i32])],
) -> SyncGroupRequest {
    let share = |(member, partitions): &(&str, &[i32])| {
        build!(SyncGroupRequestAssignment {
            member_id: text(member),
            assignment: consumer_bytes("s", Some(partitions))
        })
    };
    build!(SyncGroupRequest {
        group_id: text("g"),
        member_id: text(member),
        generation_id,
        assignments: shares.iter().map(share).collect()
    })
}

/// Gives the id of the group's only member.
pub fn settle_alone(kafka: &mut Kafka, request: &JoinGroupRequest, version: i16) -> String {
    let id = kafka.call(version, request).member_id.to_string();
    assert_eq!(kafka.call(5, &sync_request((&id, 1), &[(&id, &[0, 1])])).error_code, 0);
    id
}

#[test]
fn a_rebalance_fences_the_old_generation_and_http_shows_the_members_cursors_and_lag() {
    let (mut broker, mut first) = start(json!({"partitions": 2}));
    first.produce("s", 0, values(&["a", "b", "c"])).unwrap();
    let (one, mut second) =
        (settle_alone(&mut first, &join_request("g", "", "s"), 3), broker.kafka());
    let told = second.call(9, &join_request("g", "", "s"));
    assert_eq!(
        (told.error_code, heartbeat(&mut first, (&one, 1))),
        (Code::MemberIdRequired.code(), 0)
    );
    let two = told.member_id.to_string();
    second.send(9, &join_request("g", &two, "s"));
    eventually("the first is told", || {
        heartbeat(&mut first, (&one, 1)) == Code::RebalanceInProgress.code()
    });
    assert_eq!(commit(&mut first, (&one, 1), "s", 1), 0);
    let (led, followed) =
        (first.call(9, &join_request("g", &one, "s")), second.receive::<JoinGroupRequest>(9));
    assert_eq!(
        (
            led.members.len(),
            followed.members.len(),
            followed.leader.as_str(),
            followed.generation_id
        ),
        (2, 0, &*one, 2)
    );
    assert_eq!(commit(&mut first, (&one, 2), "s", 2), Code::RebalanceInProgress.code());
    second.send(5, &sync_request((&two, 2), &[]));
    first.call(5, &sync_request((&one, 2), &[(&one, &[1]), (&two, &[0])]));
    assert_eq!(second.receive::<SyncGroupRequest>(5).assignment, consumer_bytes("s", Some(&[0])));

    for (who, offset, code) in [
        ((&*one, 1), 3, Code::IllegalGeneration),
        (("nobody", 2), 3, Code::UnknownMemberId),
        (("", -1), 3, Code::UnknownMemberId),
    ] {
        assert_eq!(commit(&mut first, who, "s", offset), code.code());
    }
    assert_eq!(commit(&mut second, (&two, 2), "s", 2), 0);
    let group = broker.get("s/groups/g").is(200);
    let shown =
        group["members"].as_array().unwrap().iter().find(|it| it["consumer_id"] == *two).unwrap();
    assert_eq!((&group["lag"], &shown["partitions"]), (&json!(1), &json!([0])));
    assert_eq!(
        first.call(2, &build!(DeleteGroupsRequest { groups_names: vec![text("g")] })).results[0]
            .error_code,
        Code::NonEmptyGroup.code()
    );

    broker.crash_and_restart();
    let mut kafka = broker.kafka();
    assert_eq!(heartbeat(&mut kafka, (&two, 2)), 0);
    let all = kafka
        .call(7, &build!(OffsetFetchRequest { group_id: text("g"), topics: None }))
        .topics
        .remove(0)
        .partitions;
    assert_eq!(
        Vec::from_iter(all.into_iter().map(|it| (it.committed_offset, it.metadata))),
        [(2, Some("note".into()))]
    );
}

#[test]
fn a_static_member_comes_back_without_a_rebalance_and_fences_its_former_self() {
    let (broker, mut kafka) = start(json!({"partitions": 2}));
    let request = join_request("g", "", "s").with_group_instance_id(Some("i".into()));
    let old = settle_alone(&mut kafka, &request, 5);
    let again = kafka.call(5, &request);
    assert_eq!((again.generation_id, again.leader.as_str()), (1, &*old));
    assert_eq!(
        kafka.call(5, &sync_request((&again.member_id, 1), &[])).assignment,
        consumer_bytes("s", Some(&[0, 1]))
    );
    let stale = build!(HeartbeatRequest {
        group_id: text("g"),
        member_id: text(&old),
        generation_id: 1,
        group_instance_id: Some("i".into())
    });
    assert_eq!(kafka.call(4, &stale).error_code, Code::FencedInstanceId.code());
    assert!(kafka.call(9, &request).skip_assignment);
    let members = ["i", "other"]
        .map(|it| build!(MemberIdentity { group_instance_id: Some(it.into()) }))
        .into();
    let left = kafka.call(5, &build!(LeaveGroupRequest { group_id: text("g"), members })).members;
    assert_eq!([left[0].error_code, left[1].error_code], [0, Code::UnknownMemberId.code()]);
    assert_eq!(broker.get("s/groups/g").is(200)["members"], json!([]));
}

#[test]
fn a_silent_member_loses_its_place_and_a_seek_over_http_moves_those_that_remain() {
    let (broker, mut kafka) = start(json!({"partitions": 2}));
    kafka.produce("s", 0, values(&["a", "b"])).unwrap();
    settle_alone(&mut kafka, &join_request("g", "", "s").with_session_timeout_ms(2000), 0);
    let joined = kafka.call(3, &join_request("g", "", "s").with_rebalance_timeout_ms(60_000));
    let who = (joined.member_id.as_str(), joined.generation_id);
    assert_eq!((joined.members.len(), kafka.call(0, &sync_request(who, &[])).error_code), (1, 0));
    for (request, code) in [
        (
            join_request("g", "", "s").with_protocol_type("connect".into()),
            Code::InconsistentGroupProtocol,
        ),
        (join_request("g", "", "s").with_session_timeout_ms(1), Code::InvalidSessionTimeout),
        (join_request("", "", "s"), Code::InvalidGroupId),
    ] {
        assert_eq!(kafka.call(3, &request).error_code, code.code());
    }
    broker.post("s/groups/g/seek", json!({"partition": 0, "offset": 1})).is(200);
    assert_eq!(commit(&mut kafka, who, "s", 2), Code::UnknownMemberId.code());
    assert_eq!(
        kafka.call(1, &committed_request("g", "s")).topics[0].partitions[0].committed_offset,
        1
    );
}
