//! What a node's code can rely on wherever it runs. Each test runs standalone and, on Linux, behind a real router too.
//! `node/c/tests/conformance.c` is the part for C.

/// Makes tests of functions that take a [`Place`](place::Place).
macro_rules! everywhere {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn standalone() {
                super::$name(&crate::place::Place::standalone());
            }

            #[cfg(target_os = "linux")]
            #[test]
            fn behind_a_router() {
                super::$name(&crate::place::Place::behind_a_router());
            }
        }
    )+};
}

mod adapters;
mod events;
mod place;
mod socket;
