use anyhow::Result;
use serde_json::json;

use super::collection::{self, CollectionArgs};
use super::connect::ServerArgs;
use super::location::database_name;
use super::output::OutputArgs;
use crate::lifecycle::restore::release;
use crate::marker::Pin;

/// Let a restored box retire again
///
/// If it is past its collection's retention, it is then archived and deleted as usual, after the
/// grace period. It also unseals a box that was left sealed when its collection was deleted.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  timebox release --db orders_2025_03")]
pub struct Args {
    /// The restored box
    #[arg(long, value_name = "NAME", value_parser = database_name)]
    db: String,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    collection: CollectionArgs,
}

pub async fn run(args: Args) -> Result<()> {
    let collection = args.collection.load().await?;
    let couch = collection::connect(collection.as_ref(), &args.server).await?;
    let (pin, was_sealed) = release(&couch.database(&args.db)).await?;
    let db = &args.db;
    let result = json!({ "database": db, "released": pin.is_some(), "unsealed": was_sealed });
    args.output.print(&result, || match &pin {
        None if was_sealed => {
            format!("{db} is unsealed; a collection that is retiring it will seal it again")
        }
        None => format!("{db} was not pinned"),
        Some(Pin::Cli) => format!("{db} is released, and retires as its collection says"),
        Some(Pin::Resource { name }) => {
            format!(
                "{db} is released, but stays for as long as the TimeBoxRestore {name} asks for it"
            )
        }
    })
}
