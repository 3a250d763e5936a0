//! The heap of the simulated threads. parking_lot hashes the addresses of locks, which decides
//! when one changes hands fairly. So addresses must follow from the run alone, and not from what
//! the process did before it.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ptr,
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed},
};

use crate::kernel::is_simulated;

const START: usize = 0x10_0000_0000;
const BYTES: usize = 32 << 30;
/// Larger blocks are buffers, and come from the system, which gives them back.
const LARGEST_BLOCK: usize = 32 << 10;

/// Only one thread uses it at a time, so it needs no lock.
struct Heap {
    end: AtomicUsize,
    /// For each power of two, a list of the free blocks of that size.
    free: [AtomicPtr<u8>; 16],
}

#[global_allocator]
static HEAP: Heap =
    Heap { end: AtomicUsize::new(START), free: [const { AtomicPtr::new(ptr::null_mut()) }; 16] };

/// It must come before the simulation begins.
pub fn reserve() {
    let flags =
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
    // SAFETY: it replaces no other mapping.
    let start =
        unsafe { libc::mmap(START as _, BYTES, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
    assert_eq!(start.addr(), START, "the heap's addresses are free");
}

fn block_bytes(layout: Layout) -> usize {
    layout.size().max(layout.align()).max(16).next_power_of_two()
}

impl Heap {
    fn list(&self, layout: Layout) -> &AtomicPtr<u8> {
        &self.free[block_bytes(layout).ilog2() as usize]
    }
}

// SAFETY: a block is aligned to its size, and a free one holds the address of the next.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let bytes = block_bytes(layout);
        if !is_simulated() || bytes > LARGEST_BLOCK {
            return unsafe { System.alloc(layout) };
        }
        let block = self.list(layout).load(Relaxed);
        if !block.is_null() {
            self.list(layout).store(unsafe { block.cast::<*mut u8>().read() }, Relaxed);
            return block;
        }
        // A whole batch of one size is made at once, so that no room is lost to alignment.
        let start = self.end.fetch_add(LARGEST_BLOCK, Relaxed);
        if start + LARGEST_BLOCK > START + BYTES {
            return ptr::null_mut();
        }
        (start + bytes..start + LARGEST_BLOCK)
            .step_by(bytes)
            .for_each(|it| unsafe { self.dealloc(it as _, layout) });
        start as _
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LARGEST_BLOCK {
            return unsafe { System.alloc_zeroed(layout) };
        }
        let block = unsafe { self.alloc(layout) };
        (!block.is_null()).then(|| unsafe { block.write_bytes(0, layout.size()) });
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !(START..START + BYTES).contains(&block.addr()) {
            return unsafe { System.dealloc(block, layout) };
        }
        unsafe { block.cast::<*mut u8>().write(self.list(layout).load(Relaxed)) };
        self.list(layout).store(block, Relaxed);
    }
}
