//! Receives bodies within the budget.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::budget::Lease;
use super::error::ApiError;

/// Some two million tokens of English.
const MAX_BODY_BYTES: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn receive(body: Body, lease: &Lease) -> Result<Vec<u8>, ApiError> {
    let (declared, mut chunks) = (body.size_hint().lower() as usize, body.into_data_stream());
    let slow = |_| {
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_too_slow", "the body did not arrive in a minute")
    };
    let received = timeout(BODY_TIMEOUT, collect(declared, &mut chunks, lease)).await.map_err(slow)?;
    if received.is_err() {
        lease.keep(0)?;
        discard(chunks).await;
    }
    received
}

/// Room is paid for as bytes come, at most twice what has, so a client cannot hold memory by declaring a length.
async fn collect(declared: usize, chunks: &mut BodyDataStream, lease: &Lease) -> Result<Vec<u8>, ApiError> {
    let (mut bytes, mut paid) = (Vec::new(), 0);
    lease.declare(declared);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk
            .map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "body_cut_off", "the body is cut off"))?;
        let needed = bytes.len() + chunk.len();
        if needed.max(declared) > MAX_BODY_BYTES {
            let message = format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message));
        }
        if needed > paid {
            let room = (2 * needed).min(if declared > 0 { declared } else { MAX_BODY_BYTES });
            lease.take(room - paid)?;
            bytes.reserve_exact(room - bytes.len());
            paid = room;
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

/// Reads the rest of a refused body. Most clients read no reply until they have sent everything, and would
/// see only a broken connection.
pub(super) async fn discard(mut chunks: BodyDataStream) {
    let mut left = 8 * MAX_BODY_BYTES;
    let read = async {
        while left > 0
            && let Some(Ok(chunk)) = chunks.next().await
        {
            left = left.saturating_sub(chunk.len());
        }
    };
    let _whichever_ends_first = timeout(BODY_TIMEOUT, read).await;
}
