//! Checking a token's signature without the API server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jsonwebtoken::jwk::{Jwk, JwkSet};
use jsonwebtoken::{Algorithm, DecodingKey};
use parking_lot::RwLock;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::api::token::TokenPayload;
use crate::server::clock::wall_clock;

const REFRESH_EVERY: Duration = Duration::from_secs(600);
const RETRY_AFTER: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(5);
/// How far ahead of this machine's clock the API server's may be, in seconds.
const CLOCK_LEEWAY: u64 = 60;

/// The keys with which the API server signs ServiceAccount tokens, fetched while it answers.
#[derive(Default)]
pub struct SigningKeys(RwLock<Option<Issuer>>);

struct Issuer {
    name: String,
    keys: Vec<PublicKey>,
}

/// A key with the algorithm that the API server published for it. The token's header never picks
/// the algorithm, because the caller controls the header.
struct PublicKey {
    key: DecodingKey,
    algorithm: Algorithm,
}

impl SigningKeys {
    pub async fn start(client: kube::Client, upkeep: &mut JoinSet<()>) -> Arc<Self> {
        let keys = Arc::new(Self::default());
        let mut pause = keys.refresh(&client).await;
        let refreshed = keys.clone();
        upkeep.spawn(async move {
            loop {
                tokio::time::sleep(pause).await;
                pause = refreshed.refresh(&client).await;
            }
        });
        keys
    }

    /// Fetches the keys, and returns how long to wait before the next fetch.
    async fn refresh(&self, client: &kube::Client) -> Duration {
        match Issuer::fetch(client).await {
            Ok(issuer) => *self.0.write() = Some(issuer),
            Err(error) if self.0.read().is_none() => {
                tracing::warn!(
                    "without signing keys, only tokens seen before will work while the API server is away: {error:#}"
                );
                return RETRY_AFTER;
            }
            Err(_) => {}
        }
        REFRESH_EVERY
    }

    /// Whether this cluster signed the token, and it has not expired.
    pub fn vouch_for(&self, token: &str, payload: &TokenPayload) -> bool {
        self.0
            .read()
            .as_ref()
            .is_some_and(|issuer| issuer.vouches_for(token, payload, wall_clock()))
    }
}

impl Issuer {
    async fn fetch(client: &kube::Client) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Discovery {
            issuer: String,
        }
        let Discovery { issuer } = get(client, "/.well-known/openid-configuration").await?;
        let JwkSet { keys } = get(client, "/openid/v1/jwks").await?;
        Ok(Self { name: issuer, keys: keys.iter().filter_map(PublicKey::new).collect() })
    }

    fn vouches_for(&self, token: &str, payload: &TokenPayload, now: u64) -> bool {
        let Some((signed, signature)) = token.rsplit_once('.') else { return false };
        payload.iss == self.name
            && payload.nbf <= now + CLOCK_LEEWAY
            && now < payload.exp
            && self.keys.iter().any(|key| key.verifies(signed.as_bytes(), signature))
    }
}

async fn get<T: DeserializeOwned>(client: &kube::Client, path: &str) -> anyhow::Result<T> {
    let request = client.request(http::Request::get(path).body(Vec::new())?);
    let answer = tokio::time::timeout(TIMEOUT, request).await.context("no answer came")?;
    answer.with_context(|| format!("cannot get {path}"))
}

impl PublicKey {
    /// Returns `None` for a kind of key that cannot be used here.
    fn new(jwk: &Jwk) -> Option<Self> {
        let algorithm = jwk.common.key_algorithm?.try_into().ok()?;
        Some(Self { key: DecodingKey::from_jwk(jwk).ok()?, algorithm })
    }

    fn verifies(&self, message: &[u8], signature: &str) -> bool {
        jsonwebtoken::crypto::verify(signature, message, &self.key, self.algorithm).unwrap_or(false)
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::rand::SystemRandom;
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;
    use serde_json::json;

    use super::*;

    fn new_key() -> EcdsaKeyPair {
        EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap()
    }

    fn issuer_with(key: serde_json::Value) -> Issuer {
        let key = PublicKey::new(&serde_json::from_value(key).unwrap()).unwrap();
        Issuer { name: "here".into(), keys: vec![key] }
    }

    fn token(key: &EcdsaKeyPair, issuer: &str) -> String {
        let payload = json!({
            "iss": issuer, "aud": ["dlock"], "nbf": 1000, "exp": 2000,
            "kubernetes.io": {"namespace": "a", "serviceaccount": {"name": "b", "uid": "c"}},
        });
        let signed = format!("e30.{}", URL_SAFE_NO_PAD.encode(payload.to_string()));
        let signature = key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }

    #[test]
    fn only_this_clusters_unexpired_tokens_are_vouched_for() {
        let key = new_key();
        let (x, y) = key.public_key().as_ref()[1..].split_at(32);
        let (x, y) = (URL_SAFE_NO_PAD.encode(x), URL_SAFE_NO_PAD.encode(y));
        let issuer =
            issuer_with(json!({"kty": "EC", "alg": "ES256", "crv": "P-256", "x": x, "y": y}));
        let vouched =
            |token: &str, now| issuer.vouches_for(token, &TokenPayload::read(token).unwrap(), now);
        assert!(vouched(&token(&key, "here"), 1500));
        assert!(!vouched(&token(&key, "here"), 2000));
        assert!(!vouched(&token(&key, "here"), 900));
        assert!(!vouched(&token(&key, "elsewhere"), 1500));
        assert!(!vouched(&token(&new_key(), "here"), 1500));
    }

    #[test]
    fn an_rsa_signature_covers_the_whole_token() {
        // Made with `openssl genrsa 2048` and `openssl dgst -sha256 -sign`.
        const MODULUS: &str = "5jMcd4mqvyjFHKcQOcfHz_Urxdid3Xc2-ytpSZdhb_MxMnC54fpJ0LO4WlK8B-GPmyhfUjCvlS1qL0dVbr7jvW\
            1NaYkz0GKp84etlbB7kV6cgIAAM3u179mxACxMR9zn6iARRdkeS75rIlaKqz3skh6x_8PdYx_odfVTTmzkiauO\
            94HODN1PsagDvTPvh3n9gyz55YF-fj_5UDRdlK_g87Bcc8kOeixwiCMep3rI6p8HdKPM7RFTSDwxQ1By5LXFQw\
            tKlvxXiIfDGw7q7INX8u_hscdIe4Bz3E-aVT1rklPX5-w2Ncl-myLSjsD1dFVEpKhGimJDZh8DjerPwWirlQ";
        const TOKEN: &str = "eyJhbGciOiJSUzI1NiJ9.eyJpc3MiOiJoZXJlIiwiYXVkIjpbImRsb2NrIl0sIm5iZiI6MTAwMCwiZXhwIjoyM\
            DAwLCJrdWJlcm5ldGVzLmlvIjp7Im5hbWVzcGFjZSI6ImEiLCJzZXJ2aWNlYWNjb3VudCI6eyJuYW1lIjoiYiI\
            sInVpZCI6ImMifX19.rGeYwzG_sH5GP9bzgt3Q7qoGItbmgCdLFmnC_FelfEfMT8mzlZg6zx3u8wSNrQnUtnzX\
            A1K_THjXCbVsvEr8XWm2_fB7e7sUL6cOu7sHfl9_TIMdn-xB9_QzPq8fakgoXFdlq4YwOOiSRNCrKOhijNlHMx\
            O9W51vOkAXMKY4rLkseoPt9U-FAWxz3C9zQy9azTzl8LB7jVI29FKtYkliITfvRy2s5MpYa06fehrL3WixSRYT\
            kWRVrfUo-GVdHlPV_PIChhTufscDq_EfHD3Nb8NiWwSuLDVBw7J6kZTOEiGtBcqyL1Y8TBvSCiNx_N7XWrYmAP\
            e7rzA0FvHszZuZeQ";
        let key = json!({"use": "sig", "kty": "RSA", "alg": "RS256", "n": MODULUS, "e": "AQAB"});
        let issuer = issuer_with(key);
        let vouched =
            |token: &str| issuer.vouches_for(token, &TokenPayload::read(token).unwrap(), 1500);
        assert!(vouched(TOKEN));

        let [header, payload, signature] = TOKEN.split('.').collect::<Vec<_>>()[..] else {
            panic!("a token has three parts");
        };
        let text = String::from_utf8(URL_SAFE_NO_PAD.decode(payload).unwrap()).unwrap();
        let prolonged = URL_SAFE_NO_PAD.encode(text.replace("2000", "3000"));
        assert!(!vouched(&format!("{header}.{prolonged}.{signature}")));
        assert!(!vouched(&format!("e30.{payload}.{signature}")));
        assert!(!vouched(&format!("{header}.{payload}.")));
    }
}
