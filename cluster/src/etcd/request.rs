//! Making one request of etcd, and understanding its failure.

use std::time::Duration;

use anyhow::{Context, Result};
use tonic::Code;

/// The pause before a request is made again.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Waits for etcd's answer to a request, but no longer than `timeout`.
pub(super) async fn within<T>(
    timeout: Duration,
    request: impl Future<Output = Result<T, etcd_client::Error>>,
) -> Result<T> {
    let answer = tokio::time::timeout(timeout, request).await.ok().context("it does not answer")?;
    Ok(answer?)
}

/// Whether the error means a wrong password, a missing one, or a user who may not use the prefix.
pub(super) fn is_access_denied(error: &anyhow::Error) -> bool {
    let code = grpc_status(error).map(tonic::Status::code);
    matches!(code, Some(Code::InvalidArgument | Code::PermissionDenied | Code::Unauthenticated))
}

/// Returns the text of an error for the log. Of a gRPC error, only the innermost cause says anything useful.
pub(super) fn describe(error: &anyhow::Error) -> String {
    let Some(status) = grpc_status(error) else { return format!("{error:#}") };
    match anyhow::Chain::new(status).skip(1).last() {
        Some(cause) => cause.to_string(),
        None => status.message().to_owned(),
    }
}

fn grpc_status(error: &anyhow::Error) -> Option<&tonic::Status> {
    match error.downcast_ref()? {
        etcd_client::Error::GRpcStatus(status) => Some(status),
        _ => None,
    }
}
