use super::*;

const ORDERS: &str = "\
apiVersion: timebox.dev/v1alpha1
kind: TimeBoxedCollection
metadata:
  name: orders
spec:
  accountRef: {name: main}
  retention:
    keep: 3
    action: DeleteWithoutArchive
    holds:
";

fn read(text: &str) -> BTreeMap<Key, TimeBoxedCollection> {
    Manifests::parse(text, "shop").unwrap().collections
}

fn refusal(text: &str) -> String {
    Manifests::parse(text, "shop").unwrap_err().to_string()
}

#[test]
fn a_file_gives_the_same_objects_however_it_was_saved_or_joined() {
    let expected = read(ORDERS);
    assert_eq!(
        Vec::from_iter(expected.keys()),
        [&("shop".into(), "orders".into())]
    );
    let json = serde_saphyr::from_str::<Value>(ORDERS).unwrap();
    let others = "kind: Deployment\nlabels: {a: 1, a: timebox.dev}\n---\n{{ not: yaml: [\n";
    for text in [
        format!("\u{feff}{ORDERS}"),
        format!("---\n# Source: a.yaml\n{ORDERS}---\n").replace('\n', "\r\n"),
        format!("%YAML 1.2\n--- # orders\n{ORDERS}...\n"),
        format!("{others}\u{feff}---\n{ORDERS}"),
        format!("{ORDERS}---\n\n---\n{ORDERS}status: {{boxes: 7}}\n"),
        ORDERS.replace("keep: 3", "keep: 3.0"),
        json.to_string(),
        json!({"kind": "List", "items": [{"kind": "Secret"}, json]}).to_string(),
    ] {
        assert_eq!(read(&text), expected, "{text}");
    }
    let utf16 = format!("\u{feff}{ORDERS}");
    let bytes = Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes));
    let mut reader = Reader::new("shop");
    reader.add_file("from PowerShell", Ok(&bytes[..]));
    assert_eq!(reader.finish().unwrap().collections, expected);
}

#[test]
fn a_problem_names_its_line_its_object_and_its_field() {
    let text = format!("kind: Service\n---\n{}", ORDERS.replace("holds", "hold"));
    let expected = "text:3: TimeBoxedCollection orders: spec.retention.hold: unknown field";
    assert!(refusal(&text).starts_with(expected), "{}", refusal(&text));
    let repeated = format!("kind: Service\n---\n{ORDERS}    keep: 4\n");
    assert!(
        refusal(&repeated).contains("line 13"),
        "{}",
        refusal(&repeated)
    );
}

#[test]
fn an_object_meant_for_timebox_is_never_passed_over() {
    for (right, wrong, advice) in [
        (
            "timebox.dev/v1alpha1",
            "timebox.io/v1",
            "apiVersion: must be",
        ),
        (
            "TimeBoxedCollection",
            "TimeboxedCollection",
            "kind: must be",
        ),
        ("name: orders", "name: Orders", "metadata.name: must be"),
        ("keep: 3", "keep: {{ .Values.keep }}", "helm template"),
    ] {
        let refusal = refusal(&ORDERS.replace(right, wrong));
        assert!(refusal.contains(advice), "{refusal}");
    }
}

#[test]
fn two_versions_of_one_object_are_refused() {
    let text = format!("{ORDERS}---\n{}", ORDERS.replace("keep: 3", "keep: 4"));
    assert!(refusal(&text).contains("differs from the one at text:1"));
}

#[test]
fn a_directory_is_read_at_any_depth_apart_from_hidden_files() {
    let directory = tempfile::tempdir().unwrap();
    let config_map = r#"{"kind": "ConfigMap", "apiVersion": "v1", "metadata": {"name": "views"},
        "data": {"a.json": "{}"}, "binaryData": {"b.json": "77u/e30="}}"#;
    for (path, text) in [
        ("apps/shop/orders.yml", ORDERS),
        ("views.json", config_map),
        ("README.md", "kind: CouchAccount"),
        (".git/old.yaml", "kind: CouchAccount"),
    ] {
        let path = directory.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let manifests = Manifests::read(&[directory.path().into()], "shop").unwrap();
    assert_eq!(manifests.collections, read(ORDERS));
    let docs = manifests.design_docs("shop", "views").unwrap();
    assert_eq!(json!(docs), json!({"a.json": "{}", "b.json": "{}"}));
    assert!(manifests.design_docs("billing", "views").is_err());
}

#[test]
fn input_past_the_limits_is_refused() {
    let mut reader = Reader::new("shop");
    reader.add_file("endless", Ok(std::io::repeat(b' ')));
    assert!(reader.finish().unwrap_err().0[0].contains("larger than 64 MiB"));
    let nested = format!("{ORDERS}      - {}", "[".repeat(100_000));
    assert!(refusal(&nested).contains("invalid YAML"));
}
