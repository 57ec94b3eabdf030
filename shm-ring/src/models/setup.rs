//! Opening a ring, and passing an exclusive side on.

use loom::thread;

use super::{assert_empty_and_usable, explore, pop, ring};
use crate::layout::Header;
use crate::{Error, Options, Ring, Segment};

#[test]
fn an_opener_sees_the_whole_ring_or_none() {
    explore(3, || {
        let options = Options::new(2).exclusive_producer();
        let segment = Segment::default();
        // The header's words must be older than both threads.
        Header::at(&segment, 0).unwrap();
        let creators = segment.clone();
        thread::spawn(move || Ring::create_in(&creators, 0, options).unwrap());
        thread::spawn(move || match Ring::open_in(&segment, 0) {
            Ok(ring) => {
                assert_eq!(ring.options(), options);
                assert_empty_and_usable(&ring, &mut ring.producer().unwrap(), &mut ring.consumer().unwrap());
            }
            Err(error) => assert!(matches!(error, Error::NotReady), "{error}"),
        });
    });
}

#[test]
fn successive_exclusive_producers_overwrite_nothing() {
    explore(3, || {
        let ring = ring(Options::new(2).exclusive_producer());
        let rivals = [1, 2].map(|value| {
            let ring = ring.clone();
            thread::spawn(move || ring.producer().ok().map(|mut producer| producer.push_batch_quietly(&[value])))
        });
        let pushed = rivals.into_iter().filter_map(|rival| rival.join().unwrap()).count();
        assert!(pushed > 0);
        assert_eq!(pop(&mut ring.consumer().unwrap(), 2).len(), pushed);
    });
}

#[test]
fn successive_exclusive_consumers_repeat_nothing() {
    explore(3, || {
        let ring = ring(Options::new(2).exclusive_consumer());
        ring.producer().unwrap().push_batch(&[1, 2]).unwrap();
        let pop_once = |ring: Ring| thread::spawn(move || ring.consumer().ok()?.pop().unwrap());
        let first = pop_once(ring.clone());
        let second = pop_once(ring);
        assert_ne!(first.join().unwrap(), second.join().unwrap());
    });
}
