use mq_model::limits::MIB;

use super::{Direction::*, *};
use crate::BrokerError;

const M: usize = MIB as usize;

fn share(budget: &Arc<Budget>, tenant: u64, principal: u64) -> Arc<Share> {
    budget.share().as_principal(TenantId(tenant), PrincipalId(principal)).unwrap()
}

/// Takes all that `share` may have.
fn fill(share: &Arc<Share>, direction: Direction) -> Vec<Reservation> {
    let take =
        || Some(share.reserve(direction)).filter(|it| it.has_room(M)).inspect(|it| it.add(M));
    std::iter::from_fn(take).collect()
}

#[tokio::test(start_paused = true)]
async fn no_principal_or_tenant_gets_the_whole_budget_and_small_requests_outlast_all() {
    let budget = Budget::new(160 * MIB);
    let (first, second, other) = (share(&budget, 1, 1), share(&budget, 1, 2), share(&budget, 2, 3));
    let held = [fill(&first, In), fill(&first, Out), fill(&second, In), fill(&other, In)];
    assert_eq!(held.each_ref().map(Vec::len), [60, 60, 10, 20]);
    assert_eq!(other.reserve(In).grow(M).await, Err(BrokerError::NoMemory));
    assert_eq!(first.reserve(In).grow(SMALL_BYTES).await, Ok(()));
    drop(held);
    assert_eq!(budget.figures().used_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn small_requests_of_one_tenant_leave_room_for_another() {
    let budget = Budget::new(32 * MIB);
    let (hog, other) = (share(&budget, 1, 1), share(&budget, 2, 2));
    let take = || {
        Some(hog.reserve(In))
            .filter(|it| it.has_room(SMALL_BYTES))
            .inspect(|it| it.add(SMALL_BYTES))
    };
    let _held = Vec::from_iter(std::iter::from_fn(take));
    assert_eq!(other.reserve(In).grow(M).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_client_is_not_slow_while_the_broker_does_not_read() {
    let budget = Budget::new(160 * MIB);
    let (publisher, waiter) = (share(&budget, 1, 1), share(&budget, 1, 1).reserve(In));
    let held = fill(&publisher, In);
    held.iter().for_each(|it| it.set_awaits_client(true));
    assert_eq!(publisher.link().unattended(waiter.grow(M)).await, Err(BrokerError::NoMemory));
    assert!(!publisher.link().evicted.is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn of_uploads_that_are_all_half_done_one_may_finish() {
    let budget = Budget::new(160 * MIB);
    let mut halves = fill(&share(&budget, 1, 1), In);
    assert_eq!(halves[0].grow(M).await, Ok(()));
    assert_eq!(halves[1].grow(M).await, Err(BrokerError::NoMemory));
    halves.remove(0);
    assert_eq!(halves[0].grow(M).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn only_a_slow_connection_under_the_limit_that_was_met_is_closed() {
    let budget = Budget::new(160 * MIB);
    let [stalled, brisk, committing, stranger] = [(1, 1), (1, 1), (1, 1), (2, 2)]
        .map(|(tenant, principal)| share(&budget, tenant, principal));
    let _held = [&stalled, &brisk, &committing, &stranger].map(|it| {
        let held = it.reserve(In);
        held.add(20 * M);
        held.set_awaits_client(!Arc::ptr_eq(it, &committing));
        held
    });
    let moving = async {
        loop {
            brisk.link().note_moved(M);
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    let waiter = share(&budget, 1, 1).reserve(In);
    tokio::select! {
        _ = waiter.grow(50 * M) => {}
        () = moving => {}
    }
    let evicted = [stalled, brisk, committing, stranger].map(|it| it.link().evicted.is_cancelled());
    assert_eq!(evicted, [true, false, false, false]);
}
