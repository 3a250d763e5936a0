//! Threads, waiting, clocks and randomness.

use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, c_char, c_int, c_long, c_uint, c_void},
    mem::ManuallyDrop,
    ptr, slice,
    sync::atomic::AtomicU32,
};

use libc::{clockid_t, cpu_set_t, pthread_attr_t, pthread_t, timespec};

use super::context::{self, Context};
use crate::kernel::{self, Errno, MICROSECOND, OUTSIDE, Resource, SECOND, ThreadId, Time, with};

type Routine = extern "C" fn(*mut c_void) -> *mut c_void;

type Destructor = (extern "C" fn(*mut c_void), *mut c_void);

/// It lasts until the real thread has ended.
struct Start {
    routine: Routine,
    argument: *mut c_void,
    context: Cell<Option<Context>>,
    has_context: AtomicU32,
    may_end: AtomicU32,
}

thread_local! {
    static START: Cell<*const Start> = const { Cell::new(ptr::null()) };
    /// Those of the thread's locals. They may wake or wait, so they run in the simulation.
    static DESTRUCTORS: RefCell<ManuallyDrop<Vec<Destructor>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

extern "C" fn run_real_thread(start: *mut c_void) -> *mut c_void {
    START.set(start.cast());
    // SAFETY: it is freed after this thread has been joined.
    let start = unsafe { &*START.get() };
    start.context.set(Some(Context::starting_with(run_simulated_thread)));
    context::wake(&start.has_context);
    context::sleep(&start.may_end);
    ptr::null_mut()
}

extern "C" fn run_simulated_thread() {
    kernel::enter();
    // SAFETY: as in `run_real_thread`.
    let (start, this) = unsafe { (&*START.get(), libc::pthread_self()) };
    (start.routine)(start.argument);
    while let Some((destructor, local)) = DESTRUCTORS.with_borrow_mut(|it| it.pop()) {
        destructor(local);
    }
    let start = START.get().expose_provenance();
    // SAFETY: the thread is joinable, and this is its only join.
    kernel::exit(move || unsafe {
        let start = ptr::with_exposed_provenance_mut::<Start>(start);
        context::wake(&(*start).may_end);
        pthread_join(this, ptr::null_mut());
        drop(Box::from_raw(start));
    });
}

unsafe fn nanoseconds(time: *const timespec) -> Option<Time> {
    let time = unsafe { time.as_ref() }?;
    Some((time.tv_sec as Time).saturating_mul(SECOND).saturating_add(time.tv_nsec as Time))
}

fn from_now(length: Time) -> Time {
    with(|kernel| kernel.now().saturating_add(length))
}

unsafe fn futex(
    word: *const u32,
    operation: c_int,
    value: u32,
    timeout: *const timespec,
) -> Result<c_long, Errno> {
    // A wake passes no timeout.
    let (resource, timeout) = (Resource::Futex(word.addr()), || unsafe { nanoseconds(timeout) });
    let deadline = match operation & !libc::FUTEX_PRIVATE_FLAG {
        libc::FUTEX_WAKE => return Ok(with(|it| it.wake(resource, value as usize)) as c_long),
        libc::FUTEX_WAIT => timeout().map(from_now),
        libc::FUTEX_WAIT_BITSET => timeout().map(|at| with(|it| it.time_of_monotonic(at))),
        _ => return Err(libc::ENOSYS),
    };
    if unsafe { word.read_volatile() } != value {
        return Err(libc::EAGAIN);
    }
    kernel::block(Some(resource), deadline).then_some(0).ok_or(libc::ETIMEDOUT)
}

simulate! {
    // A simulated thread's handle is its number, since the real one is joined as soon as it ends.
    fn pthread_create(handle: *mut pthread_t, settings: *const pthread_attr_t, routine: Routine, argument: *mut c_void) -> c_int => kernel::unsimulated(|| {
        let (context, has_context, may_end) = Default::default();
        let start = Box::into_raw(Box::new(Start { routine, argument, context, has_context, may_end }));
        assert_eq!(pthread_create(handle, settings, run_real_thread, start.cast()), 0, "too many threads");
        context::sleep(&(*start).has_context);
        let context = (*start).context.get().expect("it has just been set");
        *handle = with(|it| it.start_thread(context)) as pthread_t;
        Ok(0)
    });
    fn __cxa_thread_atexit_impl(destructor: extern "C" fn(*mut c_void), local: *mut c_void, library: *mut c_void) -> c_int => {
        DESTRUCTORS.with_borrow_mut(|it| it.push((destructor, local)));
        Ok(0)
    };
    fn pthread_join(handle: pthread_t, result: *mut *mut c_void) -> c_int => {
        kernel::join(handle as ThreadId);
        Ok(0)
    };
    fn pthread_detach(handle: pthread_t) -> c_int => Ok(0);
    fn pthread_setname_np(handle: pthread_t, name: *const c_char) -> c_int => {
        match CStr::from_ptr(name).to_bytes() {
            // sled has one pool for the whole process, which must outlive any node.
            name if name.starts_with(b"sled-io") => with(|kernel| kernel.move_to(OUTSIDE)),
            // It has one lock too, which a node must not be holding when it crashes.
            name if name.starts_with(b"checkpoint-") => with(|kernel| kernel.never_stall()),
            _ => {}
        }
        Ok(0)
    };
    fn sched_yield() -> c_int => {
        kernel::block(None, Some(from_now(10 * MICROSECOND)));
        Ok(0)
    };
    fn sched_getaffinity(process: c_int, size: usize, set: *mut cpu_set_t) -> c_int => {
        libc::CPU_ZERO(&mut *set);
        libc::CPU_SET(0, &mut *set);
        Ok(0)
    };
    fn nanosleep(length: *const timespec, left: *mut timespec) -> c_int => {
        kernel::block(None, nanoseconds(length).map(from_now));
        Ok(0)
    };
    fn clock_nanosleep(clock: clockid_t, flags: c_int, time: *const timespec, left: *mut timespec) -> c_int => {
        assert_eq!(flags, 0, "only sleeps of a length are simulated");
        Ok(nanosleep(time, left))
    };
    fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int => {
        let now = with(|it| if clock == libc::CLOCK_REALTIME { it.read_wall_clock() } else { it.read_monotonic_clock() });
        *time = timespec { tv_sec: (now / SECOND) as _, tv_nsec: (now % SECOND) as _ };
        Ok(0)
    };
    fn getpid() -> c_int => Ok(1);
    fn getrandom(into: *mut u8, length: usize, flags: c_uint) -> isize => {
        if length > 0 {
            with(|kernel| kernel.rng.fill(slice::from_raw_parts_mut(into, length)));
        }
        Ok(length as isize)
    };
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long,
        if matches!(number, libc::SYS_futex | libc::SYS_getrandom) => match number {
        libc::SYS_futex => futex(a as _, b as c_int, c as u32, d as _),
        _ => Ok(getrandom(a as _, b, 0) as c_long),
    };
}
