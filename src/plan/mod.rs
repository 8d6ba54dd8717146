//! What to do next. Pure: a policy, an observation and a time go in, and actions come out.

mod budget;
mod collection;
mod describe;
mod observation;
mod phase;
mod policy;
mod publication;
mod standing;
pub mod timeline;

pub use budget::{Need, Offer, Want, early_expiries, grant, wants};
pub use collection::{Action, Plan, Provision, Step, Timing, plan};
pub use describe::{describe, idle_holds, timestamp};
pub use observation::{BoxState, Circumstances, Now};
pub use phase::Phase;
pub use policy::{ApplyTo, DesignSource, Policy, Retention, RetireAction, Verification};
pub use publication::Publication;
pub use standing::{Standing, expiry, standing};

#[cfg(test)]
mod tests;
