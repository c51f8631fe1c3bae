//! The library, through its public items alone. No test here may choose rustls's cryptography.

#[path = "../support/mod.rs"]
mod support;

mod builder;

#[tokio::test]
async fn a_program_can_still_choose_its_cryptography_after_using_tls() {
    let client = dlock::Client::connect("kubernetes").await.unwrap();
    let guard = client.lock(&format!("library-{}", std::process::id())).acquire().await.unwrap();
    drop(guard);
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}
