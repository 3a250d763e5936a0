//! One suite of scenarios for every SDK, each through a small program in `drivers`. `.ci/sdk` runs it.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod driver;
mod packages;
mod scenarios;

macro_rules! for_each_sdk {
    ($($scenario:ident),+) => {
        for_each_sdk!(@ rust, Rust, $($scenario),+);
        for_each_sdk!(@ python, Python, $($scenario),+);
        for_each_sdk!(@ asyncio, Asyncio, $($scenario),+);
        for_each_sdk!(@ typescript, TypeScript, $($scenario),+);
    };
    (@ $module:ident, $sdk:ident, $($scenario:ident),+) => {
        mod $module {
            $(#[test]
            fn $scenario() {
                crate::scenarios::$scenario(crate::driver::Sdk::$sdk);
            })+
        }
    };
}

for_each_sdk!(
    a_producer_stores_each_record_once_and_in_order_through_a_crash,
    a_record_that_is_refused_fails_alone_and_a_rate_only_slows_the_rest,
    a_worker_settles_by_outcome_keeps_its_leases_and_stops_gracefully,
    workers_and_consumers_miss_nothing_through_a_crash,
    all_go_on_at_another_node_when_theirs_dies,
    errors_have_the_brokers_codes_over_tls
);
