//! Fixed seeds of the simulator, and the proof that it repeats itself and can fail.

use std::process::Command;

/// Gives whether every seed passed, and what they printed.
fn simulate(args: &str) -> (bool, String) {
    let mut command = Command::new(mq_harness::built("examples/mq-sim"));
    let output = command.args(args.split(' ')).output().expect("the simulator starts");
    (output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned())
}

#[track_caller]
fn assert_passes(args: &str) {
    let (has_passed, text) = simulate(args);
    assert!(has_passed, "mq-sim {args}\n{text}");
}

#[test]
fn nothing_acknowledged_is_lost_and_work_resumes_after_any_faults() {
    assert_passes("0..2 --rounds 4");
}

#[test]
fn that_holds_too_where_nodes_have_only_some_of_the_shards() {
    assert_passes("2..4 --rounds 2 --nodes 4 --partitions 20 --faults add-shard,drain,crash");
}

#[test]
fn a_node_that_is_behind_does_not_go_by_old_definitions() {
    assert_passes(
        "0..2 --rounds 3 --faults takeover,stall-apply --scenarios compact,renew,reroute,filter,erase",
    );
}

#[test]
fn a_seed_gives_the_same_run_whatever_else_is_asked_for() {
    let (plain, logged) =
        (simulate("7 --rounds 2").1, simulate("7..8 --rounds 2 --jobs 1 --log").1);
    assert!(plain.starts_with("seed 7 passed") && logged.ends_with(&plain), "{plain}{logged}");
}

#[test]
fn disks_that_only_pretend_to_sync_are_caught() {
    let (has_passed, text) = simulate("0 --rounds 2 --faults fake-syncs");
    // The checker or a scenario may be the first to miss something.
    assert!(
        !has_passed && (text.contains("\"lost\"") || text.to_lowercase().contains("not_found")),
        "{text}"
    );
}
