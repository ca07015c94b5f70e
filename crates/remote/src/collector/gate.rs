//! What every request passes before its body is read: the limit on connections, and the token or else the user.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tonic::transport::server::TlsConnectInfo;
use tonic::{Code, Status};

use super::Service;
use super::connection::{Caller, too_many};
use super::metrics::Refusal;
use crate::Token;
use crate::wire::ingest_server::SERVICE_NAME as INGEST;

pub(super) async fn admit(
    State(service): State<Arc<Service>>,
    request: Request,
    next: Next,
) -> Response {
    let Err(status) = check(&service, &request) else {
        // A web page can post any other type to a loopback port, where no token is asked for.
        if request.method() == Method::POST && !is_grpc(&request) {
            return (StatusCode::UNSUPPORTED_MEDIA_TYPE, "only gRPC is posted here\n")
                .into_response();
        }
        return next.run(request).await;
    };
    if is_grpc(&request) {
        return status.into_http();
    }
    let text = format!("{}\n", status.message());
    match status.code() {
        Code::Unauthenticated => {
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], text).into_response()
        }
        _ => (StatusCode::SERVICE_UNAVAILABLE, text).into_response(),
    }
}

pub(super) fn is_grpc(request: &Request) -> bool {
    let kind = request.headers().get(header::CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

fn check(service: &Service, request: &Request) -> Result<(), Status> {
    let (options, extensions, path) =
        (&service.options, request.extensions(), request.uri().path());
    let secured = || extensions.get::<TlsConnectInfo<Caller>>().map(TlsConnectInfo::get_ref);
    let Some(caller) = extensions.get().or_else(secured).filter(|caller| caller.is_within_limit)
    else {
        return Err(service.refuse(Refusal::Connections, too_many(options.max_connections)));
    };
    if options.token.is_none() {
        let is_open = matches!(path, "/healthz" | "/metrics");
        return caller.user.or_else(|stranger| match is_open {
            true => Ok(()),
            false => Err(service.refuse(
                Refusal::Token,
                format!(
                    "the connection is from {stranger}, and this collector serves only root and its own user; \
                     to let others in, give it and them --token-file"
                ),
            )),
        });
    }
    let given = request.headers().get(header::AUTHORIZATION);
    let holds = |token: &Option<Token>| {
        token.as_ref().zip(given).is_some_and(|(token, given)| token.is_in(given.as_bytes()))
    };
    if holds(&options.token) || path == "/healthz" {
        return Ok(());
    }
    let why = match given {
        None => {
            "this collector needs a token: give --token-file, or the header 'Authorization: Bearer TOKEN'"
        }
        Some(_) if !holds(&options.agent_token) => "the token is wrong",
        Some(_) if path.split('/').nth(1) == Some(INGEST) => return Ok(()),
        Some(_) => "that is the agents' token, which can only send",
    };
    Err(service.refuse(Refusal::Token, why))
}
