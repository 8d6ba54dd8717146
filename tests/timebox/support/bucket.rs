//! A MinIO bucket that one test has to itself.

use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};

use super::harness;

#[derive(Clone)]
pub struct Bucket {
    pub name: String,
    pub endpoint: String,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
    pub client: aws_sdk_s3::Client,
}

impl Bucket {
    /// The key that MinIO accepts for `aws:kms` encryption.
    pub const KMS_KEY: &str = "timebox-key";

    pub async fn create() -> Self {
        let bucket = Self::missing().await;
        bucket.make().await;
        bucket
    }

    /// Versioned, with object lock enabled.
    pub async fn create_with_object_lock() -> Self {
        let bucket = Self::missing().await;
        let request = bucket.client.create_bucket().bucket(&bucket.name);
        request
            .object_lock_enabled_for_bucket(true)
            .send()
            .await
            .unwrap();
        bucket
    }

    /// A bucket that does not exist until `make` is called.
    pub async fn missing() -> Self {
        let endpoint = harness::start("minio").await;
        let [access_key, secret_key, region] =
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"].map(harness::variable);
        let config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(aws_smithy_http_client::Builder::new().build_http())
            .endpoint_url(&endpoint)
            .force_path_style(true)
            .region(Region::new(region.clone()))
            .credentials_provider(Credentials::new(
                &access_key,
                &secret_key,
                None,
                None,
                "harness",
            ));
        let client = aws_sdk_s3::Client::from_conf(config.build());
        Self {
            name: harness::unique_name(),
            endpoint,
            region,
            access_key,
            secret_key,
            client,
        }
    }

    pub async fn make(&self) {
        self.client
            .create_bucket()
            .bucket(&self.name)
            .send()
            .await
            .unwrap();
    }

    /// `s3://bucket/prefix`.
    pub fn location(&self, prefix: &str) -> String {
        format!("s3://{}/{prefix}", self.name)
    }

    /// The variables that point an S3 client here.
    pub fn env(&self) -> [(&'static str, String); 4] {
        [
            ("AWS_ENDPOINT_URL", self.endpoint.clone()),
            ("AWS_REGION", self.region.clone()),
            ("AWS_ACCESS_KEY_ID", self.access_key.clone()),
            ("AWS_SECRET_ACCESS_KEY", self.secret_key.clone()),
        ]
    }

    /// Whole keys, sorted.
    pub async fn list(&self, prefix: &str) -> Vec<String> {
        let request = self
            .client
            .list_objects_v2()
            .bucket(&self.name)
            .prefix(prefix);
        let pages = request.into_paginator().send().try_collect().await.unwrap();
        let objects = pages
            .into_iter()
            .flat_map(|page| page.contents.unwrap_or_default());
        objects.filter_map(|object| object.key).collect()
    }

    pub async fn get(&self, key: &str) -> Vec<u8> {
        let object = self
            .client
            .get_object()
            .bucket(&self.name)
            .key(key)
            .send()
            .await;
        let object = object.unwrap_or_else(|error| panic!("GET {key}: {error:?}"));
        object.body.collect().await.unwrap().to_vec()
    }

    pub async fn put(&self, key: &str, bytes: impl Into<Vec<u8>>) {
        let request = self.client.put_object().bucket(&self.name).key(key);
        request.body(bytes.into().into()).send().await.unwrap();
    }

    pub async fn delete(&self, key: &str) {
        self.client
            .delete_object()
            .bucket(&self.name)
            .key(key)
            .send()
            .await
            .unwrap();
    }
}
