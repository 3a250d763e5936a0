//! Finding the streams that a caller has a grant on.

use std::sync::Arc;

use mq_actors::Broker;
use mq_model::{Action, Name, Refusal, StreamDef, StreamName};

use crate::{Caller, Error, Policy, Scope, Session};

/// A stream, and a caller whose grant on it has been checked.
#[derive(Clone)]
pub struct OpenStream {
    pub caller: Caller,
    pub stream: Arc<StreamDef>,
}

impl OpenStream {
    pub(crate) fn broker(&self) -> &Broker {
        self.caller.broker()
    }
}

impl Session {
    /// For one of several streams that a request names. A refusal is recorded.
    ///
    /// The grant is checked first, so that a caller without it can't learn what exists.
    pub fn open_stream(&self, policy: &'static Policy, name: &Name) -> Result<OpenStream, Error> {
        let caller = self.authorize(policy, Scope::of_stream(name))?;
        caller.open_stream().map_err(|refusal| caller.refused(refusal))
    }
}

impl Caller {
    pub(crate) fn broker(&self) -> &Broker {
        &self.gateway.broker
    }

    /// For checking its grants on further streams.
    pub(crate) fn session(&self) -> Session {
        Session {
            gateway: Arc::clone(&self.gateway),
            connection: Arc::clone(&self.connection),
            credential: self.credential.clone(),
        }
    }

    /// For one of the streams in its request's body, in the same tenant and trace.
    pub(crate) fn open_other(
        &self,
        policy: &'static Policy,
        name: &Name,
    ) -> Result<OpenStream, Error> {
        let scope = Scope {
            tenant: self.named_tenant.clone(),
            traceparent: self.traceparent.clone(),
            tracestate: self.tracestate.clone(),
            ..Scope::of_stream(name)
        };
        Ok(self.session().authorize(policy, scope)?.open_stream()?)
    }

    /// The stream that it was authorized for.
    pub(crate) fn stream_name(&self) -> Result<StreamName, Refusal> {
        Ok(StreamName { tenant: self.tenant().clone(), name: Name::new("stream", &self.on_path)? })
    }

    /// Looks up the stream that it was authorized for.
    pub fn open_stream(&self) -> Result<OpenStream, Refusal> {
        let stream = self.broker().stream(&self.stream_name()?)?;
        Ok(OpenStream { caller: self.clone(), stream })
    }

    /// Up to `count` of the streams on which it has one of `grants`, by name from just after `after`.
    pub fn streams(
        &self,
        grants: &[Action],
        after: Option<Name>,
        count: usize,
    ) -> Vec<Arc<StreamDef>> {
        self.broker().with_catalog(|catalog| {
            let all = catalog.streams(self.tenant(), after);
            let granted = all.filter(|it| self.principal().may(grants, it.name.name.as_str()));
            granted.take(count).cloned().collect()
        })
    }
}
