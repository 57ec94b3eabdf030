//! Dividing the cores for `--per-core`: some go to the router, and each of the rest to one node.

use anyhow::Result;
use net64_router::{BackendChoice, Config, Plan, Queues, Source, allowed_cores};
use net64_userspace::interface::{Interface, Stack};

pub(super) struct Division {
    pub(super) router: Vec<usize>,
    pub(super) nodes: Vec<usize>,
}

pub(super) fn divide(config: &Config) -> Result<Division> {
    let may_use_xdp = matches!(config.backend, BackendChoice::Auto | BackendChoice::Xdp);
    let source = match &config.iface {
        Some(name) if may_use_xdp => Source::Queues(Queues::of(&Stack::of(Interface::by_name(name)?)?.wires)),
        _ => Source::Sockets,
    };

    let division = divide_among(&allowed_cores()?, config, source);
    if division.nodes.iter().any(|core| division.router.contains(core)) {
        crate::text::say(format_args!("the router leaves no core free, so one node shares its last"));
    }
    Ok(division)
}

/// Divides `cores`. The router gets those of `--pin`, or else the first, as many as it would run threads.
fn divide_among(cores: &[usize], config: &Config, source: Source) -> Division {
    let Plan { sizes, tx_threads, .. } = Plan::new(config, source, cores.len() as u32);
    let threads = sizes.loops as usize * (1 + usize::from(tx_threads));
    let router = if config.pin.is_empty() { &cores[..threads.min(cores.len())] } else { &config.pin };
    let mut nodes: Vec<_> = cores.iter().copied().filter(|core| !router.contains(core)).collect();
    if nodes.is_empty()
        && let Some(&last) = router.last()
    {
        nodes.push(last);
    }
    Division { router: router.to_vec(), nodes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_get_every_core_that_the_router_does_not_use() {
        let divide = |cores: &[usize], pin: &[usize], source| {
            let config = Config { pin: pin.to_vec(), ..Config::default() };
            let Division { router, nodes } = divide_among(cores, &config, source);
            // Once it is pinned there, it must still use them all.
            let Plan { sizes, tx_threads, .. } = Plan::new(&Config { pin: router.clone(), ..config }, source, 0);
            assert_eq!(sizes.loops as usize * (1 + usize::from(tx_threads)), router.len());
            (router, nodes)
        };
        let eight = [0, 1, 2, 3, 4, 5, 6, 7];
        assert_eq!(divide(&eight, &[], Source::Queues(Queues::of_count(16))), (vec![0, 1, 2, 3], vec![4, 5, 6, 7]));
        assert_eq!(divide(&eight, &[], Source::Sockets), (vec![0, 1], vec![2, 3, 4, 5, 6, 7]));
        assert_eq!(divide(&[2, 4, 6], &[4], Source::Queues(Queues::of_count(2))), (vec![4], vec![2, 6]));
        assert_eq!(divide(&[3], &[], Source::Sockets), (vec![3], vec![3]));
    }
}
