//! Takes the answers to open requests in the order in which they were sent.

use std::task::{Context, Poll};

use futures_util::{
    FutureExt,
    future::{BoxFuture, MaybeDone},
};

pub type Open<T> = MaybeDone<BoxFuture<'static, T>>;

/// Removes and gives the answer with the lowest `sequence`.
pub fn poll_in_order<T>(
    requests: &mut Vec<Open<T>>,
    context: &mut Context<'_>,
    sequence: impl Fn(&T) -> Option<u64>,
) -> Poll<T> {
    let mut poll_all = |requests: &mut Vec<Open<T>>| {
        for request in requests.iter_mut() {
            let _ = tokio::task::unconstrained(request).poll_unpin(context);
        }
        let answers = requests.iter().enumerate().filter_map(|(index, it)| match it {
            MaybeDone::Done(answer) => Some((sequence(answer), index)),
            _ => None,
        });
        answers.min()
    };
    // Once one answer is seen, a second look finds all that were sent before it.
    let first = poll_all(requests).and_then(|_| poll_all(requests));
    match first.map(|(_, index)| requests.remove(index)) {
        Some(MaybeDone::Done(answer)) => Poll::Ready(answer),
        _ => Poll::Pending,
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use futures_util::future::maybe_done;
    use tokio::sync::oneshot;

    use super::*;

    #[test]
    fn an_older_request_that_is_answered_later_comes_later() {
        let (answer_older, older) = oneshot::channel();
        // Both are answered just after the older one was looked at.
        let newer = async move {
            answer_older.send(2).unwrap();
            1
        };
        let older = older.map(Result::unwrap);
        let mut requests = vec![maybe_done(older.boxed()), maybe_done(newer.boxed())];
        let mut context = Context::from_waker(Waker::noop());
        let answers = [(); 3].map(|()| poll_in_order(&mut requests, &mut context, |it| Some(*it)));
        assert_eq!(answers, [Poll::Ready(1), Poll::Ready(2), Poll::Pending]);
    }
}
