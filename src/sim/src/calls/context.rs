//! Switches between simulated threads without the system's scheduler, which takes a quarter of a run.
//!
//! Each has a real thread, but only for its stack and its thread-local storage. That thread sleeps,
//! and the process's first one runs in its place.

use std::{
    arch::asm,
    ffi::c_long,
    mem::MaybeUninit,
    ptr,
    sync::atomic::{
        AtomicU32,
        Ordering::{Acquire, Release},
    },
};

/// The part of a real thread's stack that it keeps for itself.
const KEPT_STACK_BYTES: usize = 32 << 10;

struct State {
    registers: MaybeUninit<libc::ucontext_t>,
    thread_pointer: usize,
}

/// A thread that is not running. It is never freed, and must not move.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(*mut State);

// SAFETY: only one thread runs at a time.
unsafe impl Send for Context {}

fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("rdfsbase {}", out(reg) pointer);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer);
    }
    pointer
}

impl Context {
    /// For the calling thread.
    pub fn new() -> Self {
        let state = State { registers: MaybeUninit::zeroed(), thread_pointer: thread_pointer() };
        Self(Box::into_raw(Box::new(state)))
    }

    /// One that begins with `start`. The calling thread must do nothing but [`sleep`] from then on.
    pub fn starting_with(start: extern "C" fn()) -> Self {
        let context = Self::new();
        // SAFETY: the stack grows down from its end, into what the calling thread leaves unused.
        unsafe {
            let registers = (*context.0).registers.as_mut_ptr();
            libc::getcontext(registers);
            (*registers).uc_stack.ss_sp = ((&raw const context).addr() - 2 * KEPT_STACK_BYTES) as _;
            (*registers).uc_stack.ss_size = KEPT_STACK_BYTES;
            libc::makecontext(registers, start, 0);
        }
        context
    }

    /// `self` must be that of the running thread. It returns when another switches back.
    #[inline(never)]
    pub fn switch_to(self, next: Self) {
        // SAFETY: nothing uses thread-local storage between the two steps.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("wrfsbase {}", in(reg) (*next.0).thread_pointer);
            #[cfg(target_arch = "aarch64")]
            asm!("msr tpidr_el0, {}", in(reg) (*next.0).thread_pointer);
            libc::swapcontext((*self.0).registers.as_mut_ptr(), (*next.0).registers.as_ptr());
        }
    }
}

/// Past the simulator, which would look at thread-local storage that another is using.
fn futex(word: &AtomicU32, operation: i32, value: u32) {
    // SAFETY: the word outlives the call, and there is no timeout.
    unsafe {
        let call = real!(syscall(c_long, *mut u32, i32, u32, *const ()) -> c_long);
        call(
            libc::SYS_futex,
            word.as_ptr(),
            operation | libc::FUTEX_PRIVATE_FLAG,
            value,
            ptr::null(),
        );
    }
}

/// Sleeps until [`wake`] has been called for `word`, which starts as 0.
pub fn sleep(word: &AtomicU32) {
    while word.load(Acquire) == 0 {
        futex(word, libc::FUTEX_WAIT, 0);
    }
}

pub fn wake(word: &AtomicU32) {
    word.store(1, Release);
    futex(word, libc::FUTEX_WAKE, 1);
}
