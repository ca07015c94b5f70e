//! An allocator that counts, for tests of "no allocation per event".
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

static PROCESS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    // Constant and without a destructor, so using it never allocates.
    static THREAD: Cell<u64> = const { Cell::new(0) };
}

/// The system allocator, counting allocations and reallocations.
///
/// ```
/// use perfscope_testkit::{CountingAllocator, allocations_during};
///
/// #[global_allocator]
/// static ALLOCATOR: CountingAllocator = CountingAllocator;
///
/// fn main() {
///     let (_boxed, count) = allocations_during(|| std::hint::black_box(Box::new(1)));
///     assert_eq!(count, 1);
/// }
/// ```
pub struct CountingAllocator;

fn count() {
    PROCESS.fetch_add(1, Ordering::Relaxed);
    THREAD.set(THREAD.get() + 1);
}

// SAFETY: every call is passed on to `System` unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: the caller keeps the contract of `GlobalAlloc::alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: the caller keeps the contract of `GlobalAlloc::alloc_zeroed`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        count();
        // SAFETY: the block came from `System`, and the caller keeps the rest of the contract.
        unsafe { System.realloc(block, layout, new_size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `System` with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Allocations made so far by this thread, which tests running beside it do not disturb.
pub fn thread_allocations() -> u64 {
    assert_installed();
    THREAD.get()
}

/// Allocations made so far by all threads.
pub fn process_allocations() -> u64 {
    assert_installed();
    PROCESS.load(Ordering::Relaxed)
}

/// Runs `work`, and returns its result with the number of allocations it made on this thread.
pub fn allocations_during<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let before = thread_allocations();
    let result = work();
    (result, THREAD.get() - before)
}

/// Without this, a test that forgot the allocator would count zero and pass.
fn assert_installed() {
    if PROCESS.load(Ordering::Relaxed) == 0 {
        drop(std::hint::black_box(Box::new(0u8)));
    }
    assert!(
        PROCESS.load(Ordering::Relaxed) > 0,
        "CountingAllocator is not this binary's #[global_allocator]"
    );
}
