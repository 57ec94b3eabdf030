//! Sizes are refused with a reason, or give areas that fit together.

use net64_abi::packet::{FRAME_BYTES, LARGE_BYTES};
use net64_engine::{FreeBuffers, Layout, LayoutError, Sizes};

use crate::harness::Router;

const USUAL: Sizes = Sizes { max_nodes: 8, node_frames: None, max_sessions: 128_000, loops: 1, kernel_frames: 4096 };

#[test]
fn a_setting_out_of_range_is_named_with_its_limits() {
    type Set = fn(u32) -> Sizes;
    let settings: [(&str, u32, u32, Set); 4] = [
        ("--max-nodes", 1, 256, |value| Sizes { max_nodes: value as u16, ..USUAL }),
        ("--loops", 1, 64, |loops| Sizes { loops, ..USUAL }),
        ("--max-sessions", 1, 4_193_280, |max_sessions| Sizes { max_sessions, ..USUAL }),
        ("--node-frames", 64, 262_144, |value| Sizes { max_nodes: 1, node_frames: Some(value), ..USUAL }),
    ];
    for (flag, min, max, set) in settings {
        assert!(Layout::new(set(min)).is_ok() && Layout::new(set(max)).is_ok(), "{flag}");
        for value in [min - 1, max + 1] {
            let error = Layout::new(set(value)).unwrap_err();
            assert_eq!(error.to_string(), format!("{flag} is {value}, and must be from {min} to {max}"));
        }
    }
}

#[test]
fn areas_beyond_four_gibibytes_name_the_settings_to_lower() {
    let error = Layout::new(Sizes { max_nodes: 64, node_frames: Some(32_768), ..USUAL }).unwrap_err();
    assert!(matches!(error, LayoutError::TooLarge(4096..)));
    assert!(error.to_string().ends_with("lower --max-nodes, --node-frames or --loops"), "{error}");
}

#[test]
fn extreme_sizes_are_refused_or_fit_together() {
    let mut made = 0;
    let mut refused = 0;
    for max_nodes in [1, 2, 63, 64, 255, 256] {
        for node_frames in [None, Some(64), Some(65), Some(5000), Some((1 << 18) - 1), Some(1 << 18)] {
            for loops in [1, 2, 3, 63, 64] {
                for kernel_frames in [0, 1, 4096, 2_000_000, u32::MAX / FRAME_BYTES, u32::MAX - 1, u32::MAX] {
                    let sizes = Sizes { max_nodes, node_frames, loops, kernel_frames, ..USUAL };
                    match Layout::new(sizes) {
                        Ok(layout) => {
                            assert_fits_together(&layout, sizes);
                            made += 1;
                        }
                        Err(error) => {
                            assert!(matches!(error, LayoutError::TooLarge(4096..)), "{sizes:?}: {error}");
                            refused += 1;
                        }
                    }
                }
            }
        }
    }
    assert!(made > 100 && refused > 100);
}

fn assert_fits_together(layout: &Layout, sizes: Sizes) {
    let ends = u64::from(layout.send_area(sizes.max_nodes - 1)) + u64::from(layout.send_bytes);
    assert_eq!((layout.send_area(0), ends), (layout.receive_bytes, layout.frame_memory_bytes().into()), "{sizes:?}");
    assert!([layout.receive_bytes, layout.send_bytes].iter().all(|bytes| bytes.is_multiple_of(64 << 10)), "{sizes:?}");

    let promised = u64::from(sizes.loops) * u64::from(sizes.kernel_frames)
        + u64::from(sizes.max_nodes) * u64::from(sizes.node_frames.unwrap_or(1024));
    assert!(u64::from(layout.receive_buffers()) > promised, "{sizes:?}");
    assert!(layout.receive_buffers() <= layout.receive_bytes / FRAME_BYTES, "{sizes:?}");
}

#[test]
fn the_buffers_of_all_loops_lie_in_the_receive_area_and_do_not_overlap() {
    for loops in [1, 2, 7] {
        let mut router = Router::with(|settings| {
            settings.sizes.loops = loops;
            settings.sizes.kernel_frames = 33;
        });
        let mut buffers = Vec::new();
        for receive_loop in &mut router.loops {
            let FreeBuffers { frames, large } = receive_loop.ingress.free_buffers();
            buffers.extend(frames.iter().map(|&start| start..start + FRAME_BYTES));
            buffers.extend(large.iter().map(|&start| start..start + LARGE_BYTES));
        }
        buffers.sort_unstable_by_key(|buffer| buffer.start);

        let layout = router.engine.layout();
        assert_eq!(buffers.len(), layout.receive_buffers() as usize);
        assert!(buffers.windows(2).all(|pair| pair[0].end <= pair[1].start));
        for buffer in buffers {
            assert!(buffer.start.is_multiple_of(FRAME_BYTES) && buffer.end <= layout.receive_bytes, "{buffer:?}");
        }
    }
}
