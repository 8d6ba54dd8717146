//! The HTTP client for CouchDB and Cloudant: authentication, retries and throttling.

mod auth;
mod database;
mod error;
mod request;
mod server;
mod throttle;

pub use auth::{Credentials, IAM_TOKEN_URL};
pub use database::{CreateOptions, Database, DatabaseInfo, Security, sequence_number};
pub use error::{Error, Refusal};
pub use request::{Reply, Request};
pub use server::{Couch, ServerIdentity, Settings, parse_url};
pub use throttle::{Class, Limits, Rates, Usage};
