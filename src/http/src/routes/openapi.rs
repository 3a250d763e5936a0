//! The OpenAPI document, with what all routes have in common added to each.

use std::sync::LazyLock;

use axum::{
    http::{Method, StatusCode},
    response::Response,
};
use mq_api::{ErrorBody, Filter, Gap, Signal, WorkerMessage};
use mq_gateway::{Kind, Need, Policy};
use utoipa::{
    OpenApi,
    openapi::{
        ContentBuilder, ObjectBuilder, Ref, Required, ResponseBuilder, Type,
        path::{Operation, ParameterBuilder, ParameterIn},
        security::{
            ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityRequirement, SecurityScheme,
        },
    },
};

use crate::extract::NoQuery;

#[derive(OpenApi)]
#[openapi(
    info(title = "mq", description = "The HTTP API of the mq message broker."),
    components(schemas(ErrorBody, Filter, Gap, Signal, WorkerMessage))
)]
struct Base;

static DOCUMENT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut document = Base::openapi().merge_from(super::documented_routes().into_openapi());
    for (path, item) in &mut document.paths.paths {
        let operations = [
            (Method::GET, &mut item.get),
            (Method::PUT, &mut item.put),
            (Method::POST, &mut item.post),
            (Method::PATCH, &mut item.patch),
            (Method::DELETE, &mut item.delete),
        ];
        for (method, operation) in operations {
            if let Some((operation, (_, policy))) =
                operation.as_mut().zip(crate::policies::find(&method, path))
            {
                add_common_parts(path, operation);
                add_policy(policy, operation);
            }
        }
    }
    let components = document.components.get_or_insert_default();
    components
        .add_security_scheme("bearer", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.add_security_scheme(
        "api_key",
        SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key"))),
    );
    serde_json::to_vec(&document).unwrap_or_default()
});

fn add_policy(policy: &Policy, operation: &mut Operation) {
    let description = operation.description.get_or_insert_default();
    *description = format!("{description}\n\nIt needs {}.", policy.need).trim_start().to_owned();
    let schemes = ["bearer", "api_key"].into_iter().filter(|_| policy.need != Need::Nothing);
    operation.security =
        Some(schemes.map(|scheme| SecurityRequirement::new(scheme, [""; 0])).collect());
    if matches!(policy.kind, Kind::Definition | Kind::Operation) {
        let reason = ParameterBuilder::new()
            .name("X-Reason")
            .parameter_in(ParameterIn::Header)
            .required(Required::False);
        let reason = reason
            .description(Some("Why, for the audit log"))
            .schema(Some(ObjectBuilder::new().schema_type(Type::String)));
        operation.parameters.get_or_insert_default().push(reason.build().into());
    }
}

fn add_common_parts(path: &str, operation: &mut Operation) {
    let name = |called: &str| {
        let pattern = match called {
            "exchange" | "queue" => "^.{1,255}$",
            "group" => r"^[^\x00-\x1f\x7f-\x9f]{1,1024}$",
            _ => "^[A-Za-z0-9._-]{1,249}$",
        };
        ObjectBuilder::new().schema_type(Type::String).pattern(Some(pattern)).build()
    };
    let parameter = |called: &str, place, required| {
        ParameterBuilder::new()
            .name(called)
            .parameter_in(place)
            .required(required)
            .schema(Some(name(called)))
            .build()
            .into()
    };
    let parameters = operation.parameters.get_or_insert_default();
    let in_path = path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    // These parameters are not names, and their routes document them.
    let in_path = in_path
        .filter(|called| !matches!(*called, "subject" | "message" | "record" | "transaction"));
    parameters
        .splice(0..0, in_path.map(|called| parameter(called, ParameterIn::Path, Required::True)));
    if path.starts_with("/v1/") && !path.ends_with(".json") {
        parameters.push(parameter("X-Tenant", ParameterIn::Header, Required::False));
    }
    let error = ResponseBuilder::new()
        .description(
            "An error. Nothing was stored, unless its code is `outcome_unknown`, \
             `queue_persistence_error` or `proxy_timeout`.",
        )
        .content(
            "application/json",
            ContentBuilder::new().schema(Some(Ref::from_schema_name("ErrorBody"))).build(),
        );
    operation.responses.responses.insert("default".to_owned(), error.build().into());
}

/// This document.
#[utoipa::path(get, path = "/v1/openapi.json", tag = "process", responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
pub async fn openapi(_: NoQuery) -> Response {
    super::json_response(StatusCode::OK, DOCUMENT.as_slice())
}
