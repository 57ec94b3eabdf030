//! Creating and opening segments and rings, and every way in which that is refused.

use std::fmt::Debug;
use std::fs::File;

use shm_ring::{Consumer, Error, Options, Producer, Ring, Segment, Signal, Waiter};

use crate::kit::{IDENTITY, Name, SHAPE, drain, peek, poke, ring, segment};

#[track_caller]
fn assert_says(result: Result<impl Debug, Error>, phrases: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message:?} lacks one of {phrases:?}");
}

#[test]
fn a_name_is_found_from_creation_until_unlinking() {
    let name = Name::unique();
    assert!(matches!(Ring::open(&name.0), Err(Error::NotFound { .. })));
    let mut producer = Ring::create(&name.0, Options::new(8)).unwrap().producer().unwrap();
    assert_says(Ring::create(&name.0, Options::new(8)), &["already exists", &format!("rm /dev/shm/{}", name.0)]);
    let mut consumer = Ring::open(&format!("/{}", name.0)).unwrap().consumer().unwrap();

    Segment::unlink(&name.0).unwrap();
    assert!(matches!(Segment::unlink(&name.0), Err(Error::NotFound { .. })));
    producer.push(7).unwrap();
    assert_eq!(drain(&mut consumer), [7]);
}

#[test]
fn impossible_names_are_refused() {
    for name in ["", "/", "..", "a/b", "a\0b", &"a".repeat(256)] {
        assert!(matches!(Segment::create(name, 8), Err(Error::InvalidName { .. })), "{name:?}");
    }
}

#[test]
fn a_half_made_ring_is_not_ready() {
    let name = Name::unique();
    let file = File::create_new(format!("/dev/shm/{}", name.0)).unwrap();
    assert!(matches!(Ring::open(&name.0), Err(Error::NotReady)));
    file.set_len(4096).unwrap();
    assert!(matches!(Ring::open(&name.0), Err(Error::NotReady)));
}

#[test]
fn a_segment_larger_than_dev_shm_is_refused_and_leaves_nothing() {
    let dev_shm = rustix::fs::statvfs("/dev/shm").unwrap();
    // Without a limit, the kernel would try to allocate all that is asked for.
    assert!(dev_shm.f_blocks > 0, "this test needs a /dev/shm with a size limit: `mount -o remount,size=50% /dev/shm`");

    let name = Name::unique();
    let len = (2 * dev_shm.f_blocks * dev_shm.f_frsize) as usize;
    assert_says(Segment::create(&name.0, len), &[&format!("no room for {len} bytes"), "--shm-size"]);
    assert!(matches!(Segment::open(&name.0), Err(Error::NotFound { .. })));
}

#[test]
fn impossible_sizes_are_refused_and_leave_nothing() {
    let name = Name::unique();
    for capacity in [0, 3, 1 << 29, usize::MAX] {
        assert_says(Ring::create(&name.0, Options::new(capacity)), &[&capacity.to_string(), "power of two"]);
        assert!(matches!(Ring::create_in(&segment(4096), 0, Options::new(capacity)), Err(Error::Capacity { .. })));
    }
    assert!(matches!(Segment::create(&name.0, 0), Err(Error::ZeroLength)));
    assert!(matches!(Segment::open(&name.0), Err(Error::NotFound { .. })));
}

#[test]
fn another_version_is_refused_and_both_are_named() {
    let (segment, _) = ring(Options::new(8));
    poke(&segment, IDENTITY, peek(&segment, IDENTITY) + 6);
    assert_says(Ring::open_in(&segment, 0), &["version 7", "version 1"]);
}

#[test]
fn a_ring_larger_than_its_segment_is_refused_and_both_sizes_are_named() {
    let (segment, _) = ring(Options::new(16));
    assert_says(Ring::create_in(&segment, 0, Options::new(64)), &["1024 bytes", "640 bytes"]);
    poke(&segment, SHAPE, 64);
    assert_says(Ring::open_in(&segment, 0), &["1024 bytes", "640 bytes"]);
}

#[test]
fn other_data_is_not_taken_for_a_ring() {
    let (segment, _) = ring(Options::new(8));
    for shape in [0, 7, 8 | 1 << 40] {
        poke(&segment, SHAPE, shape);
        assert!(matches!(Ring::open_in(&segment, 0), Err(Error::Corrupt(_))));
    }
    poke(&segment, IDENTITY, 12345);
    assert!(matches!(Ring::open_in(&segment, 0), Err(Error::NotARing { .. })));
}

#[test]
fn offsets_must_be_aligned_and_inside_the_segment() {
    let segment = segment(4096);
    assert!(segment.atomic_u64(4088).is_ok() && Signal::at(&segment, 4092).is_ok());
    assert_says(segment.atomic_u64(4), &["multiple of 8"]);
    assert_says(Signal::at(&segment, 2), &["multiple of 4"]);
    assert_says(Ring::create_in(&segment, 64, Options::new(1)), &["multiple of 128"]);
    assert_says(segment.atomic_u64_slice(8, usize::MAX), &["has 4096 bytes"]);
    for offset in [4096, usize::MAX - 127] {
        assert_says(segment.atomic_u64(offset), &["has 4096 bytes"]);
        assert_says(Signal::at(&segment, offset), &["has 4096 bytes"]);
        assert_says(Ring::open_in(&segment, offset), &["has 4096 bytes"]);
    }
}

#[test]
fn an_anonymous_segment_is_allocated_in_full_and_cannot_be_resized() {
    let (_segment, fd) = Segment::anonymous("test", 1 << 20).unwrap();
    assert!(rustix::fs::fstat(&fd).unwrap().st_blocks * 512 >= 1 << 20);
    let file = File::from(fd);
    assert!(file.set_len(4096).is_err() && file.set_len(2 << 20).is_err());
    assert_eq!(Segment::from_fd(file).unwrap().len(), 1 << 20);
}

#[test]
fn a_ring_made_over_garbage_is_empty_and_keeps_to_its_own_bytes() {
    let options = Options::new(4).exclusive_producer().exclusive_consumer();
    let segment = segment(options.segment_len() + 256);
    for offset in (0..segment.len()).step_by(8) {
        poke(&segment, offset, u64::MAX);
    }

    let ring = Ring::create_in(&segment, 128, options).unwrap();
    assert_eq!(ring.producer().unwrap().push_batch(&[1, 2, 3, 4, 5]), Ok(4));
    assert_eq!(drain(&mut ring.consumer().unwrap()), [1, 2, 3, 4]);
    assert_eq!([peek(&segment, 120), peek(&segment, 128 + options.segment_len())], [u64::MAX; 2]);
}

#[test]
fn an_exclusive_side_has_one_handle_across_all_mappings() {
    let options = Options::new(4).exclusive_producer().exclusive_consumer();
    let (segment, fd) = Segment::anonymous("test", options.segment_len()).unwrap();
    let here = Ring::create_in(&segment, 0, options).unwrap();
    let there = Ring::open_in(&Segment::from_fd(fd).unwrap(), 0).unwrap();
    assert_eq!(there.options(), options);

    let handles = (here.producer().unwrap(), here.consumer().unwrap());
    for _ in 0..2 {
        assert_says(there.producer(), &["take_over_producer"]);
        assert_says(there.consumer(), &["take_over_consumer"]);
    }
    drop(handles);
    assert!(there.producer().is_ok() && there.consumer().is_ok());
}

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(Segment, Ring, Producer, Consumer, Signal, Waiter, Error)>();
};
