//! What `--trace-http` prints. Credentials never come here.

use std::time::Duration;

use http::{HeaderMap, Method, StatusCode};
use url::Url;

const TARGET: &str = "timebox::http";
const LONGEST_BODY: usize = 2048;

pub(super) fn request(method: &Method, url: &Url, headers: &HeaderMap, body: Option<&[u8]>) {
    tracing::trace!(target: TARGET, "{}", curl(method, url, headers, body));
}

/// A shell comment, so that a stretch of the trace can be run as it is.
pub(super) fn reply(request: &str, status: StatusCode, took: Duration, id: Option<&str>) {
    tracing::trace!(
        target: TARGET,
        "# {request} answered {} in {} ms{}",
        status.as_u16(),
        took.as_millis(),
        id.map(|id| format!(" (request id {id})")).unwrap_or_default()
    );
}

fn curl(method: &Method, url: &Url, headers: &HeaderMap, body: Option<&[u8]>) -> String {
    let mut words = ["curl", "-g", "-X", method.as_str(), url.as_str()]
        .map(String::from)
        .to_vec();
    for (name, value) in headers {
        let value = value.to_str().unwrap_or_default();
        words.extend(["-H".into(), format!("{name}: {value}")]);
    }
    if let Some(body) = body {
        let fits_a_line =
            |text: &&str| text.len() <= LONGEST_BODY && !text.contains(char::is_control);
        words.extend(match str::from_utf8(body).ok().filter(fits_a_line) {
            Some(text) => ["--data-raw".into(), text.into()],
            None => [
                "--data-binary".into(),
                format!("@body-of-{}-bytes", body.len()),
            ],
        });
    }
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(body: &[u8]) -> Vec<String> {
        let url = "http://couchdb/a%2Fb/_all_docs?x=1&y=$HOME"
            .parse()
            .unwrap();
        shlex::split(&curl(&Method::POST, &url, &HeaderMap::new(), Some(body))).unwrap()
    }

    #[test]
    fn a_shell_reads_the_url_and_the_body_back_as_they_were() {
        let body = r#"{"key":"it's $(date) `x` \"é\""}"#;
        let expected = [
            "http://couchdb/a%2Fb/_all_docs?x=1&y=$HOME",
            "--data-raw",
            body,
        ];
        assert_eq!(words(body.as_bytes())[4..], expected);
    }

    #[test]
    fn a_body_that_would_not_fit_a_line_is_only_measured() {
        assert_eq!(words(b"{\n}")[6], "@body-of-3-bytes");
        assert_eq!(words(&[b'1'; 3000])[6], "@body-of-3000-bytes");
    }
}
