//! What to do next. Pure: a policy, an observation and a time go in, and actions come out.

mod phase;
mod policy;

pub use phase::Phase;
pub use policy::{ApplyTo, DesignSource, Policy, Retention, RetireAction, Verification};
