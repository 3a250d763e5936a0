//! The order pipeline, and the page that walks through it.

use std::process::Command;

use mq_harness::{Broker, assert_has, built, follow_manual, run};

#[test]
fn the_example_runs_twice_and_the_walkthrough_shows_what_it_says() {
    let broker = Broker::start();
    for _ in 0..2 {
        let printed =
            run(Command::new(built("examples/order_pipeline")).env("MQ_TARGET", &broker.url), b"")
                .text();
        assert_has(
            &printed,
            &[
                "shop.eu is ok",
                "payload/cents",
                "no shelf for a teapot",
                "dead_lettered → redriven → delivered → shipped → acked",
            ],
        );
    }
    follow_manual(include_str!("../../docs/walkthrough.md"), &[("MQ_TARGET", &broker.url)]);
}
