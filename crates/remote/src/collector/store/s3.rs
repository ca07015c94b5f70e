//! A store in S3, or in anything that speaks its protocol and has conditional writes.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use perfscope_core::{Error, Result};

use crate::CollectorOptions;

/// `place` is `BUCKET` or `BUCKET/PREFIX`.
pub(super) fn connect(place: &str, options: &CollectorOptions) -> Result<Arc<dyn ObjectStore>> {
    let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
    if bucket.is_empty() {
        return Err(Error::usage("write the store as s3://BUCKET or s3://BUCKET/PREFIX"));
    }
    // Agents try again by themselves, and a wrong endpoint should not take minutes to show.
    let retry = RetryConfig {
        max_retries: 4,
        retry_timeout: Duration::from_secs(20),
        ..Default::default()
    };
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
    // The usual 30 s for a whole request is too short for a large file.
    for (key, limit) in [(ClientConfigKey::Timeout, "1h"), (ClientConfigKey::ReadTimeout, "30s")] {
        builder = builder.with_config(Key::Client(key), limit);
    }
    let has = |key| builder.get_config_value(&key).is_some_and(|value| !value.is_empty());
    check_credentials(has(Key::AccessKeyId), has(Key::SecretAccessKey), options.s3_instance_role)?;
    if let Some(endpoint) = &options.s3_endpoint {
        if !endpoint.starts_with("http://") && !endpoint.starts_with("https://") {
            return Err(Error::usage("--s3-endpoint must start with https:// or http://"));
        }
        builder = builder.with_endpoint(endpoint).with_config(Key::S3Endpoint, endpoint);
        builder = builder.with_allow_http(endpoint.starts_with("http://"));
    }
    // It fails only if the program has chosen a provider already.
    #[allow(deprecated, reason = "the other provider takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok(Arc::new(PrefixStore::new(builder.build().map_err(super::failed)?, prefix)))
}

/// Without keys the client would turn to the cloud's metadata service, which must be asked for.
fn check_credentials(has_key: bool, has_secret: bool, instance_role: bool) -> Result<()> {
    match (has_key, has_secret, instance_role) {
        (true, true, false) | (false, false, true) => Ok(()),
        (_, _, true) => Err(Error::usage(
            "--s3-instance-role would go unused, as AWS_ACCESS_KEY_ID or AWS_SECRET_ACCESS_KEY is set",
        )),
        (_, _, false) => Err(Error::usage(
            "an S3 store needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment, \
             or --s3-instance-role to use the role of this instance or pod",
        )),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn missing_keys_are_refused() {
        for (key, secret) in [(false, false), (true, false), (false, true)] {
            let error = super::check_credentials(key, secret, false).unwrap_err();
            assert!(error.to_string().contains("needs AWS_ACCESS_KEY_ID"), "{error}");
        }
        super::check_credentials(true, true, false).unwrap();
    }
}
