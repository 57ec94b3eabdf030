//! What an operator can set, and what follows from it on a host.

mod check;
mod confinement;
mod lists;
mod live;
mod plan;
mod port_range;
mod queues;
mod settings;

pub use check::ConfigError;
pub use confinement::Confinement;
pub(crate) use lists::check_list_size;
pub use lists::{Cidr, Listing, Lists};
pub(crate) use live::LiveConfig;
pub use plan::{Footprint, Plan, Source};
pub use port_range::PortRange;
pub(crate) use queues::QueuePlace;
pub use queues::Queues;
pub use settings::{BackendChoice, Config, TxPlacement};
