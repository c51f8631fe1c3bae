//! The one call of gRPC's health protocol that a probe makes.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message;
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

/// The size of a gRPC message's prefix: a compression flag and a four-byte length.
const PREFIX_BYTES: usize = 5;
/// The value of `HealthCheckResponse.status` for a healthy service.
const SERVING: i32 = 1;

#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub async fn check(address: &str, service: &str) -> Result<()> {
    let stream = TcpStream::connect(address)
        .await
        .with_context(|| format!("cannot connect to {address}"))?;
    stream.set_nodelay(true)?;
    let (client, connection) = h2::client::handshake(stream).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let head = http::Request::post(format!("http://{address}/grpc.health.v1.Health/Check"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())?;
    let (response, mut sending) = client.ready().await?.send_request(head, false)?;
    sending.send_data(request(service)?, true)?;
    let mut body = response.await?.into_body();
    // HTTP/2 flow control limits the size of the response, because this loop never releases
    // capacity.
    let mut frame = Vec::new();
    while let Some(chunk) = body.data().await {
        frame.extend(chunk?);
    }
    let succeeded = body
        .trailers()
        .await?
        .is_some_and(|trailers| trailers.get("grpc-status").is_some_and(|code| code == "0"));
    let response = HealthCheckResponse::decode(frame.get(PREFIX_BYTES..).unwrap_or_default());
    let is_serving = response.is_ok_and(|response| response.status == SERVING);
    ensure!(succeeded && is_serving, "the gRPC service is not serving");
    Ok(())
}

/// `HealthCheckRequest { service }`, framed.
fn request(service: &str) -> Result<Bytes> {
    let message = HealthCheckRequest { service: service.into() }.encode_to_vec();
    Ok([&[0][..], &u32::try_from(message.len())?.to_be_bytes(), &message].concat().into())
}
