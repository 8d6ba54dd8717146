//! Carries out what the planner decides, against CouchDB and the store.

mod copies;
pub mod design;
mod error;
mod events;
mod grace;
mod observe;
mod owned;
mod provision;
mod recheck;
pub mod restore;
mod retire;
mod rotation;
pub mod seal;
mod seed;
mod server;
mod shards;

pub use error::Error;
pub use events::{Event, EventKind, Events};
pub use observe::{Observer, read_box};
pub use provision::Inheritance;
pub use recheck::Cleared;
pub use retire::{Authority, Mandate, Retirement};
pub use rotation::{Findings, Rotation};
pub use seed::SeededBox;
pub use server::Server;
