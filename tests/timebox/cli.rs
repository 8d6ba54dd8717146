//! What every command has in common, and the manual.

use std::fs;

use regex::Regex;

use crate::support::*;

#[tokio::test]
async fn every_command_has_help_with_an_example_and_a_row_in_the_manual() {
    let help = timebox(["--help"]).run().await.success().stdout;
    let listed = Regex::new(r"(?m)^  ([a-z]+) ").unwrap();
    let commands = listed.captures_iter(&help).map(|found| found[1].to_owned());
    let commands: Vec<_> = commands.filter(|name| name != "help").collect();
    assert_eq!(commands.len(), 16, "{help}");
    let manual = fs::read_to_string(harness::repository("docs/cli.md")).unwrap();
    for name in commands {
        let help = timebox([&name, "--help"]).run().await.success().stdout;
        let (_, examples) = help.split_once("\nExample").expect(&help);
        assert!(examples.contains(&format!("timebox {name}")), "{help}");
        assert!(manual.contains(&format!("| `{name}` |")), "{name}");
    }
}

#[tokio::test]
async fn progress_is_a_bar_on_a_terminal_and_plain_lines_anywhere_else() {
    let couch = CouchServer::lease().await;
    couch
        .seed("orders", Dataset::new(Shape::Readings, 50))
        .await;
    let proxy = Proxy::start(&couch.url).await;
    // Long enough for the display to be drawn while the documents are read.
    proxy.hook(|call| async move {
        if call.is("POST", "/_all_docs") {
            tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
        }
        call.forward().await
    });
    let archive = async |program: Program| {
        let folder = tempfile::tempdir().unwrap();
        let program = program
            .env("TIMEBOX", env!("CARGO_BIN_EXE_timebox"))
            .env("TO", folder.path());
        let program = program
            .env("TERM", "xterm")
            .env("COUCH_URL", couch.with_credentials(&proxy.url));
        program.run().await.success()
    };
    let command = r#""$TIMEBOX" archive --db orders --to "$TO""#;

    let plain = archive(Program::new("sh").args(["-c", command]))
        .await
        .stderr;
    assert!(
        plain.contains("archiving: 0 of 50\n") && !plain.contains(['\r', '\u{1b}']),
        "{plain}"
    );
    let drawn = archive(Program::new("script").args(["-qec", command, "/dev/null"]))
        .await
        .stdout;
    let bar = Regex::new(r"archiving +░+ 0/50 +\S+/s +\S+ left").unwrap();
    assert!(bar.is_match(&drawn), "{drawn:?}");
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let pages = fs::read_dir(harness::repository("docs"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let pages = pages.filter(|page| page.extension().unwrap() == "md");
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]+))?\)").unwrap();
    let anchor_of = |line: &str| {
        let heading = line
            .strip_prefix('#')?
            .trim_start_matches('#')
            .trim()
            .to_lowercase();
        let kept = heading.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        Some(kept.replace(' ', "-"))
    };
    let mut broken = Vec::new();
    for page in pages.chain(["README.md", "examples/README.md"].map(harness::repository)) {
        for found in link.captures_iter(&fs::read_to_string(&page).unwrap()) {
            let target = match &found[1] {
                "" => page.clone(),
                path => page.with_file_name(path),
            };
            let has_heading = |anchor: regex::Match| {
                let text = fs::read_to_string(&target).unwrap();
                text.lines()
                    .filter_map(anchor_of)
                    .any(|heading| heading == anchor.as_str())
            };
            if !target.exists() || !found.get(2).is_none_or(has_heading) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
