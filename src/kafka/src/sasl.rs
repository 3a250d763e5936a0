//! SASL, with an API key as the password. A key names its principal, so PLAIN does not look at the
//! user name. SCRAM never shows the key, and needs the principal's name.

use kafka_protocol::{
    ResponseError as Code,
    messages::{
        SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
        SaslHandshakeResponse,
    },
};
use mq_actors::clock;
use mq_api::{ErrorCode, build};
use mq_gateway::{Credential, Error, Kind, Need, Policy, Scram, ScramHash};

use crate::{
    dispatch::Conversation,
    failure::{Failure, Outcome},
    request::message,
};

const MECHANISMS: [(&str, Option<ScramHash>); 3] = [
    ("PLAIN", None),
    ("SCRAM-SHA-256", Some(ScramHash::Sha256)),
    ("SCRAM-SHA-512", Some(ScramHash::Sha512)),
];
static SIGN_IN: Policy = Policy {
    action: "kafka.sign_in",
    kind: Kind::Look,
    need: Need::Identity,
    route: "KAFKA SaslAuthenticate",
};

#[derive(Debug)]
pub enum Stage {
    Start,
    /// After version 0 of the handshake, each token `is_bare`: a frame by itself.
    Exchanging {
        awaited: Token,
        is_bare: bool,
    },
    SignedIn,
    /// The connection ends after the answer.
    Refused,
}

#[derive(Debug)]
pub enum Token {
    Plain,
    ScramFirst(ScramHash),
    ScramLast(Box<Scram>),
}

fn refusal(message: &str) -> Failure {
    Failure::new(Code::SaslAuthenticationFailed, message)
}

fn plain_credential(token: &[u8]) -> Outcome<Credential> {
    let parts: Vec<_> = token.splitn(4, |byte| *byte == 0).collect();
    let [_, _, key] = parts[..] else { return Err(refusal("this is not a PLAIN token")) };
    Ok(Credential::new(Some(key), None))
}

impl Conversation {
    pub fn is_stranger(&self) -> bool {
        self.principal.is_none() && self.session.principal().is_err()
    }

    /// A connection that has signed in may do so again, as before its key runs out.
    pub fn shake_hands(
        &mut self,
        asked: &SaslHandshakeRequest,
        version: i16,
    ) -> SaslHandshakeResponse {
        let mechanism = MECHANISMS.iter().find(|(name, _)| *name == asked.mechanism.as_str());
        let (stage, refusal) = match (&self.stage, mechanism) {
            (Stage::Start | Stage::SignedIn, Some((_, hash))) => {
                let awaited = hash.map_or(Token::Plain, Token::ScramFirst);
                (Stage::Exchanging { awaited, is_bare: version == 0 }, None)
            }
            (Stage::Start | Stage::SignedIn, None) => {
                (Stage::Refused, Some(Code::UnsupportedSaslMechanism))
            }
            _ => (Stage::Refused, Some(Code::IllegalSaslState)),
        };
        self.stage = stage;
        build!(SaslHandshakeResponse {
            error_code: refusal.map_or(0, |code| code.code()),
            mechanisms: MECHANISMS.map(|(name, _)| name.into()).into()
        })
    }

    pub async fn authenticate(
        &mut self,
        asked: &SaslAuthenticateRequest,
    ) -> SaslAuthenticateResponse {
        let outcome = self.step(&asked.auth_bytes).await;
        let error_code = outcome.as_ref().err().map(|it| it.code.code());
        error_code
            .inspect(|_| crate::failure::count(&self.session, "SaslAuthenticate", error_code));
        let principal =
            self.session.principal().ok().filter(|_| matches!(self.stage, Stage::SignedIn));
        let expires_at = principal.and_then(|it| self.session.credential.expires_at(&it));
        build!(SaslAuthenticateResponse {
            error_code: error_code.unwrap_or(0),
            error_message: message(&outcome),
            session_lifetime_ms: expires_at
                .map_or(0, |at| at.ms_since(clock::now()).max(1).cast_signed()),
            auth_bytes: outcome.unwrap_or_default().into(),
        })
    }

    /// Takes the client's next token, and gives the answer.
    pub async fn step(&mut self, token: &[u8]) -> Outcome<String> {
        let Stage::Exchanging { awaited, is_bare } =
            std::mem::replace(&mut self.stage, Stage::Refused)
        else {
            return Err(Failure::new(Code::IllegalSaslState, "a handshake comes first"));
        };
        let refused = |error: Error| refusal(&error.0.message);
        match awaited {
            Token::Plain => self.sign_in(plain_credential(token)?).await.map(|()| String::new()),
            Token::ScramFirst(hash) => {
                let (scram, answer) = Scram::start(hash, token).map_err(refused)?;
                self.stage = Stage::Exchanging { awaited: Token::ScramLast(scram.into()), is_bare };
                Ok(answer)
            }
            Token::ScramLast(scram) => {
                let (credential, proof) = match scram.finish(&self.session, &SIGN_IN, token).await {
                    Err(error) if error.0.code != ErrorCode::Unauthenticated => {
                        return Err(error.into());
                    }
                    finished => finished.map_err(refused)?,
                };
                let signed_in = self.sign_in(credential).await;
                let Some(proof) = proof else {
                    self.stage = Stage::Refused;
                    return Err(refusal(
                        "the user must be a principal's name, and the password one of its API keys; a key from before SCRAM was offered needs PLAIN",
                    ));
                };
                signed_in.map(|()| proof)
            }
        }
    }

    async fn sign_in(&mut self, credential: Credential) -> Outcome<()> {
        self.session.credential = credential;
        match (self.enter(&SIGN_IN).await, self.session.principal()) {
            (Err(error), _) if error.0.code == ErrorCode::Unauthenticated => {
                return Err(refusal(&error.0.message));
            }
            // Clients never retry a failed sign-in. So a temporary failure is not reported here,
            // and closes the connection at the next request instead.
            (_, Err(_)) => {
                (self.stage, self.session.credential) = (Stage::Start, Credential::default())
            }
            (_, Ok(principal)) if *self.principal.get_or_insert(principal.id) != principal.id => {
                return Err(refusal("a connection can sign in again only as the same principal"));
            }
            _ => self.stage = Stage::SignedIn,
        }
        Ok(())
    }
}
