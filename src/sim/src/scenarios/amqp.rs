//! Confirmed messages through an exchange, a queue and its dead-letter exchange, over AMQP.

use std::{collections::BTreeSet, io, time::Duration};

use mq_harness::amqp::{Amqp, Login, Outcome};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    runtime::{Builder, Runtime},
};

use super::User;

/// The replies that a fault explains. With 0 the broker has hung up, or said nothing in time.
const TEMPORARY: [u16; 4] = [0, 320, 506, 541];

/// The simulator's sockets never block, and the tests' client needs one that does.
struct Blocking(TcpStream, Runtime);

fn in_time<T>(runtime: &Runtime, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(3), work).await? })
}

impl io::Read for Blocking {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        in_time(&self.1, self.0.read(into))
    }
}

impl io::Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        in_time(&self.1, self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl User<'_> {
    /// Runs `work` on new connections until it gives something.
    #[track_caller]
    fn amqp<T>(
        &self,
        what: &str,
        mut work: impl FnMut(&mut Amqp<Blocking>) -> Outcome<Option<T>>,
    ) -> T {
        self.until(what, || {
            let runtime = Builder::new_current_thread().enable_all().build().expect("it starts");
            let socket = in_time(&runtime, TcpStream::connect(self.any_node(5672))).ok()?;
            match Amqp::over(Blocking(socket, runtime), Login::default())
                .and_then(|mut it| work(&mut it))
            {
                Ok(done) => done,
                Err(closed) if TEMPORARY.contains(&closed.code) => None,
                Err(closed) => panic!("{}: {what}: {closed:?}", self.name),
            }
        })
    }
}

pub fn confirm_and_reject(user: &User<'_>) -> Option<()> {
    let [exchange, queue, dead] = ["x", "q", "dead"].map(|role| format!("{}-{role}", user.name));
    user.made.borrow_mut().extend([
        format!("/v1/exchanges/{exchange}"),
        queue.clone(),
        dead.clone(),
    ]);
    user.amqp("all is declared", |amqp| {
        amqp.exchange(&exchange, "fanout", json!({}))?;
        amqp.declare(&dead, json!({}))?;
        amqp.declare(
            &queue,
            json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}),
        )?;
        amqp.bind(&exchange, &queue, "", json!({})).map(Some)
    });
    let bodies = ["a", "b", "c"];
    for body in bodies {
        user.of.hold_back();
        user.amqp("it is confirmed", |amqp| {
            let is_confirmed = amqp.publish((&exchange, ""), body, json!({"mandatory": true}))?;
            assert!(
                amqp.events.iter().all(|it| it["kind"] != "return"),
                "{}: it was returned",
                user.name
            );
            Ok(is_confirmed.then_some(()))
        });
    }
    let mut seen = BTreeSet::new();
    user.amqp("each has been rejected and forwarded", |amqp| {
        if amqp.counts(&queue)?.0 > 0 {
            amqp.consume(&queue, "c", json!({}))?;
            let tag = amqp.event(&["deliver"])?["tag"].take();
            amqp.nack(&tag, false, false);
            amqp.cancel("c")?;
        }
        // Without acks, since a fault may take the answer.
        while let Value::Object(message) = amqp.get(&dead, false)? {
            seen.insert(message["body"].to_string());
        }
        Ok((seen.len() == bodies.len()).then_some(()))
    });
    Some(())
}
