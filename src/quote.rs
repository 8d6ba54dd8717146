//! What a server said, made fit for an error, a log or a status.

const LONGEST_QUOTE: usize = 300;
/// A shorter password, such as `admin`, is a piece of ordinary words, and blanking those would
/// give it away.
const SHORTEST_SECRET: usize = 6;

/// `text` as one short line, without `secrets`.
pub fn quote(text: &str, secrets: &[&str]) -> String {
    let mut text = text.to_owned();
    for secret in secrets.iter().filter(|it| it.len() >= SHORTEST_SECRET) {
        text = text.replace(secret, "[redacted]");
    }
    let printable = text.chars().filter(|c| !c.is_control());
    printable.take(LONGEST_QUOTE).collect()
}
