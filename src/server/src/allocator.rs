//! Keeps mimalloc from holding memory that the broker does not use.

use std::time::Duration;

use mimalloc::sys::mi_option_purge_delay as PURGE_DELAY;

/// Gives memory back as soon as it is freed, while the store opens. sled asks for zeroed tables of
/// several MiB and touches little of them, but mimalloc writes all of one if any part was used before.
pub async fn while_opening<T>(open: impl Future<Output = T>) -> T {
    let usual = mimalloc::option_get(PURGE_DELAY);
    mimalloc::collect(true);
    mimalloc::option_set(PURGE_DELAY, 0);
    let opened = open.await;
    mimalloc::option_set(PURGE_DELAY, usual);
    opened
}

/// mimalloc gives back what has been free for a while only when it is called, which an idle broker hardly does.
pub async fn return_freed_memory() {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        mimalloc::collect(false);
    }
}
