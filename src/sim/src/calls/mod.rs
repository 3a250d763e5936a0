//! The C library's functions, defined again so that the linker takes these. A simulated thread gets
//! the [`kernel`](crate::kernel)'s answer, and any other the real function's.
//!
//! So the broker and all its dependencies run unchanged. Each function has the contract of the one
//! that it replaces, which is why its pointers can be used.

#![allow(unsafe_code, reason = "it implements C functions")]

/// Each body gives a `Result` whose error becomes `errno`. After `if` comes what else must hold
/// for a call to be simulated.
macro_rules! simulate {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty $(, if $condition:expr)? => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_variables, unused_unsafe, clippy::redundant_closure_call)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
            if $crate::kernel::is_simulated() $(&& $condition)? {
                let outcome: Result<$result, $crate::kernel::Errno> = (|| unsafe { $body })();
                return outcome.unwrap_or_else($crate::calls::fail);
            }
            unsafe { real!($name($($kind),*) -> $result)($($argument),*) }
        }
    )*};
}

/// The C library's own function.
macro_rules! real {
    ($name:ident($($kind:ty),*) -> $result:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static ADDRESS: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
        if ADDRESS.load(Relaxed).is_null() {
            let name = concat!(stringify!($name), "\0");
            ADDRESS.store(libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()), Relaxed);
        }
        std::mem::transmute::<*mut libc::c_void, unsafe extern "C" fn($($kind),*) -> $result>(ADDRESS.load(Relaxed))
    }};
}

pub mod context;
mod files;
pub mod heap;
mod sockets;
mod threads;

use crate::kernel::Errno;

/// What a function returns when it fails.
trait Failure {
    const VALUE: Self;
}

impl Failure for i32 {
    const VALUE: Self = -1;
}

impl Failure for i64 {
    const VALUE: Self = -1;
}

impl Failure for isize {
    const VALUE: Self = -1;
}

impl<T> Failure for *mut T {
    const VALUE: Self = std::ptr::null_mut();
}

fn fail<T: Failure>(errno: Errno) -> T {
    // SAFETY: it points to this thread's own `errno`.
    unsafe { *libc::__errno_location() = errno };
    T::VALUE
}

/// Only one thread runs at a time, and on one core it is quickest to switch between them.
pub fn use_one_core(number: usize) {
    // SAFETY: both structures are plain numbers, and the size of the set is passed with it.
    unsafe {
        // A thread that is woken then waits for the core, instead of taking it from the one that woke it.
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        let (mut set, size) = (std::mem::zeroed(), size_of::<libc::cpu_set_t>());
        libc::sched_getaffinity(0, size, &mut set);
        let cores = Vec::from_iter((0..8 * size).filter(|it| libc::CPU_ISSET(*it, &set)));
        libc::CPU_ZERO(&mut set);
        libc::CPU_SET(cores[number % cores.len()], &mut set);
        libc::sched_setaffinity(0, size, &set);
    }
}
