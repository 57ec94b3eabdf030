//! A shard allocates nothing once it has reached its size.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use net64_world::client::Habits;
use net64_world_harness::LinkProfile;

use crate::new_world;

thread_local! {
    static IS_COUNTED: Cell<bool> = const { Cell::new(false) };
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator. Growing and zeroing default to `alloc`, and so are counted too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + u64::from(IS_COUNTED.get()));
        // SAFETY: the caller of `GlobalAlloc::alloc` guarantees that `layout` has a size other than zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller guarantees that `pointer` came from `alloc` with this layout, and so from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn ticks_with_hand_offs_shots_items_and_saves_allocate_nothing() {
    let mut world = new_world(1, 2, 60.0);
    world.around_shards = |is_counted| IS_COUNTED.set(is_counted);
    world.fill(40, LinkProfile::ORDINARY, |number| Habits {
        flies: number % 2 == 0,
        roam: 80.0,
        fires: 0.5,
        places: 0.3,
    });
    assert!(ALLOCATIONS.get() > 0, "the allocator does not count");

    // A map or a queue doubles when it reaches a new peak, which happens ever more seldom. So it takes a few tries.
    for _ in 0..8 {
        let allocations_before = ALLOCATIONS.get();
        let stats = world.measure(15.0);
        if ALLOCATIONS.get() == allocations_before && stats.hand_offs > 10 {
            return;
        }
    }
    panic!("every stretch of play allocated, or had too few hand-offs");
}
