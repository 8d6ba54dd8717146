//! The HTTP client for CouchDB and Cloudant: authentication, retries and throttling.

mod auth;
mod database;
mod error;
mod exchange;
mod iam;
mod reply;
mod request;
mod server;
mod settings;
mod throttle;
mod trace;

pub use auth::Credentials;
pub use database::{CreateOptions, Database, DatabaseInfo, Security, sequence_number};
pub use error::{Error, Refusal};
pub use iam::IAM_TOKEN_URL;
pub use reply::Reply;
pub use request::Request;
pub use server::{Couch, ServerIdentity, is_cloudant_url};
pub use settings::{Settings, parse_url};
pub use throttle::{Class, Limits, Rates, Usage};
