//! An archive that is not what was written is never taken for one that is.

use sha2::{Digest, Sha256};

use super::*;

fn recompressed(part: &[u8], edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut raw = zstd::decode_all(part).unwrap();
    edit(&mut raw);
    zstd::bulk::compress(&raw, 1).unwrap()
}

fn cut_at_a_line_end(raw: &mut Vec<u8>) {
    raw.truncate(raw.iter().position(|byte| *byte == b'\n').unwrap() + 1);
}

#[tokio::test]
async fn a_damaged_object_fails_verify_and_restore_and_is_named() {
    let site = Site::with(Shape::Readings, 600).await;
    let id = site.archive().await;
    let path = site.part_path(&id, 1);
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[100] ^= 1;
    for damaged in [
        Some(recompressed(&whole, |raw| raw.truncate(1000))),
        Some(recompressed(&whole, cut_at_a_line_end)),
        Some(whole[..whole.len() / 2].to_vec()),
        Some([&whole[..], b"more"].concat()),
        Some(flipped),
        Some(fs::read(site.part_path(&id, 0)).unwrap()),
        None,
    ] {
        damaged
            .map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes))
            .unwrap();
        for command in [
            site.command("verify", DB),
            site.restore_as("copy"),
            site.command("export", DB),
        ] {
            assert_says(
                &command.run().await.failure().stderr,
                path.to_str().unwrap(),
            );
        }
    }
    assert_eq!(site.couch.get("copy").await["doc_count"], 0);
}

#[tokio::test]
async fn a_damaged_archive_permits_nothing_and_is_replaced_beside_itself() {
    let site = Site::with(Shape::Churn, 30).await;
    let first = site.ensure().await.unwrap();
    assert!(first.objects_exist(&site.store()).await.unwrap());
    assert!(site.ensure().await.unwrap().is_reused());
    let first_id = &first.manifest().id;
    let path = site.part_path(first_id, 1);
    let zeros = vec![0; fs::read(&path).unwrap().len()];
    fs::write(&path, &zeros).unwrap();
    assert!(!first.objects_exist(&site.store()).await.unwrap());

    let second = site.ensure().await.unwrap();
    assert_eq!(second.manifest().supersedes, std::slice::from_ref(first_id));
    assert_eq!(fs::read(&path).unwrap(), zeros);
    fs::write(site.manifest_path(&second.manifest().id), "{").unwrap();
    assert!(!second.objects_exist(&site.store()).await.unwrap());
    assert_says(
        &site.restore_as("copy").run().await.failure().stderr,
        "is not a valid manifest",
    );

    site.ensure().await.unwrap();
    site.assert_restores().await;
}

#[tokio::test]
async fn a_damaged_part_of_an_unfinished_archive_is_not_resumed() {
    let site = Site::with(Shape::Readings, 30).await;
    let id = site.archive().await;
    fs::remove_file(site.manifest_path(&id)).unwrap();
    let path = site.part_path(&id, 1);
    fs::write(
        &path,
        recompressed(&fs::read(&path).unwrap(), |raw| raw[10] ^= 1),
    )
    .unwrap();
    assert_ne!(site.archive().await, id);
    site.assert_restores().await;
}

#[tokio::test]
async fn a_part_that_matches_its_checksum_must_still_hold_the_listed_leaves() {
    let site = Site::with(Shape::Readings, 600).await;
    let id = site.archive().await;
    let path = site.part_path(&id, 1);
    let cut = recompressed(&fs::read(&path).unwrap(), cut_at_a_line_end);
    fs::write(&path, &cut).unwrap();
    site.edit_manifest(&id, |manifest| {
        let part = &mut manifest["parts"][1];
        part["size"] = json!(cut.len());
        part["sha256"] = json!(hex::encode(Sha256::digest(&cut)));
        part["rawSize"] = json!(zstd::decode_all(&cut[..]).unwrap().len());
    });
    assert_says(
        &site.command("verify", DB).run().await.failure().stderr,
        "part-000001",
    );
    assert_says(
        &site.restore_as("copy").run().await.failure().stderr,
        "part-000001",
    );
}

#[tokio::test]
async fn a_manifest_that_cannot_be_trusted_is_refused() {
    let site = Site::with(Shape::Readings, 3).await;
    let id = site.archive().await;
    let original = fs::read(site.manifest_path(&id)).unwrap();
    for (field, value, expected) in [
        ("/format", json!(2), "upgrade Timebox"),
        (
            "/parts/1/name",
            json!("../../other/part-000001.jsonl.zst"),
            "outside its archive",
        ),
        (
            "/parts/1/name",
            json!("/part-000001.jsonl.zst"),
            "outside its archive",
        ),
        ("/id", json!("../other"), "of another archive"),
        ("/database", json!("invoices"), "of another archive"),
        (
            "/parts/1/rawSize",
            json!(10),
            "does not decompress to its stated 10 bytes",
        ),
        (
            "/parts/1/rawSize",
            json!(1u64 << 40),
            "larger than the limit",
        ),
        ("/totals/revisions", json!(4), "do not add up"),
    ] {
        site.edit_manifest(&id, |manifest| {
            *manifest.pointer_mut(field).unwrap() = value
        });
        for command in [site.command("verify", DB), site.restore_as("copy")] {
            assert_says(&command.run().await.failure().stderr, expected);
        }
        fs::write(site.manifest_path(&id), &original).unwrap();
    }
}

#[tokio::test]
async fn verify_live_names_what_differs() {
    let site = Site::with(Shape::Readings, 3).await;
    site.archive().await;
    let complaint = async || {
        site.command("verify", DB)
            .arg("--live")
            .run()
            .await
            .failure()
            .stderr
    };
    site.couch.put("orders/_local/a", &json!({})).await;
    assert_says(&complaint().await, "different _local documents");
    site.couch
        .put("orders/_security", &json!({"members": {"names": ["ada"]}}))
        .await;
    assert_says(&complaint().await, "different _security");
    site.couch.put("orders/late", &json!({})).await;
    assert_says(&complaint().await, "\"late\"");
}
