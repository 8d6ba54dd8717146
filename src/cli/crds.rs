use std::path::PathBuf;

use anyhow::{Context, Result};

use super::output;
use crate::api::schema::Kind;

/// Print the CustomResourceDefinitions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  timebox crds | kubectl apply --server-side -f -")]
pub struct Args {
    /// Write one file for each into this directory instead
    #[arg(long, value_name = "DIRECTORY")]
    to: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    for kind in Kind::ALL {
        let yaml = kind.crd_yaml();
        let Some(directory) = &args.to else {
            output::line(yaml.trim_end())?;
            continue;
        };
        let file = directory.join(format!("{}.yaml", kind.crd_name()));
        std::fs::create_dir_all(directory)
            .and_then(|()| std::fs::write(&file, yaml))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}
