//! SASL PLAIN. The password is an API key, which names its principal, so the user name is not looked at.

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
        SaslHandshakeResponse,
    },
};
use mq_api::{ErrorCode, build};
use mq_gateway::{Credential, Kind, Need, Policy};

use crate::{
    dispatch::Conversation,
    failure::{Failure, Outcome},
    request::message,
};

const MECHANISM: &str = "PLAIN";
static SIGN_IN: Policy = Policy {
    action: "kafka.sign_in",
    kind: Kind::Look,
    need: Need::Identity,
    route: "KAFKA SaslAuthenticate",
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Start,
    AwaitsToken,
    /// After version 0 of the handshake, the token is a frame by itself.
    AwaitsBareToken,
    SignedIn,
    /// The connection ends after the answer.
    Refused,
}

impl Conversation {
    pub fn is_stranger(&self) -> bool {
        self.stage != Stage::SignedIn && self.session.principal().is_err()
    }

    pub fn shake_hands(
        &mut self,
        asked: &SaslHandshakeRequest,
        version: i16,
    ) -> SaslHandshakeResponse {
        let refusal = match self.stage {
            Stage::Start if asked.mechanism.as_str() == MECHANISM => None,
            Stage::Start => Some(Code::UnsupportedSaslMechanism),
            _ => Some(Code::IllegalSaslState),
        };
        self.stage = refusal
            .map_or(if version == 0 { Stage::AwaitsBareToken } else { Stage::AwaitsToken }, |_| {
                Stage::Refused
            });
        build!(SaslHandshakeResponse {
            error_code: refusal.map_or(0, |code| code.code()),
            mechanisms: vec![MECHANISM.into()]
        })
    }

    pub async fn authenticate(
        &mut self,
        asked: &SaslAuthenticateRequest,
    ) -> SaslAuthenticateResponse {
        let outcome = match std::mem::replace(&mut self.stage, Stage::Refused) {
            Stage::AwaitsToken => self.sign_in(&asked.auth_bytes).await,
            _ => {
                Err(Failure::new(Code::IllegalSaslState, "a handshake comes first, and only once"))
            }
        };
        let error_code = outcome.as_ref().err().map(|it| it.code.code());
        error_code
            .inspect(|_| crate::failure::count(&self.session, "SaslAuthenticate", error_code));
        build!(SaslAuthenticateResponse {
            error_code: error_code.unwrap_or(0),
            error_message: message(&outcome)
        })
    }

    pub async fn sign_in(&mut self, token: &[u8]) -> Outcome<()> {
        let refusal = |message: &str| Failure::new(Code::SaslAuthenticationFailed, message);
        let parts: Vec<_> = token.splitn(4, |byte| *byte == 0).collect();
        let [_, _, key] = parts[..] else { return Err(refusal("this is not a PLAIN token")) };
        self.session.credential = Credential::new(Some(key), None);
        match self.enter(&SIGN_IN).await {
            Err(error) if error.0.code == ErrorCode::Unauthenticated => {
                return Err(refusal(&error.0.message));
            }
            // Clients never retry a failed sign-in. So a temporary failure is not reported here,
            // and closes the connection at the next request instead.
            Err(_) if self.session.principal().is_err() => self.stage = Stage::Start,
            _ => self.stage = Stage::SignedIn,
        }
        Ok(())
    }
}
