//! `mq cli bridge`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use mq_client::{BridgeInfo, BridgeSettings, Client, MqttVersion, StartAt, build};

use super::flow::FlowCommand;
use crate::{output::Output, values};

#[derive(Debug, Subcommand)]
pub enum BridgeCommand {
    /// Bring an MQTT broker's messages into a stream, or send a stream's records to one
    #[command(mut_arg("mqtt", |it| it.required(true)))]
    #[command(mut_arg("topics", |it| it.required_unless_present("from")))]
    #[command(mut_arg("to", |it| it.required_unless_present("from")))]
    Create(Box<Definition>),
    /// Change the given settings of a bridge; another URL, authority or user needs the secrets again
    Update(Box<Definition>),
    #[command(flatten)]
    Common(FlowCommand),
}

#[derive(Debug, Args)]
pub struct Definition {
    /// The bridge's name
    name: String,
    /// The MQTT broker, as in mqtts://iot.example.com:8883
    #[arg(long, value_name = "URL")]
    mqtt: Option<String>,
    /// With --to, a filter; may be repeated. With --from, the topic, in which {key} is a record's key [default: {key}]
    #[arg(long = "topic", value_name = "TOPIC")]
    topics: Vec<String>,
    /// The stream that gets the messages
    #[arg(long, value_name = "STREAM")]
    to: Option<String>,
    /// Or the stream whose records are sent
    #[arg(long, value_name = "STREAM", conflicts_with = "to")]
    from: Option<String>,
    /// With --from: earliest or latest [default: earliest]
    #[arg(long, value_name = "WHERE", conflicts_with = "to")]
    start: Option<StartAt>,
    /// 5 or 3.1.1 [default: 5]
    #[arg(long, value_name = "VERSION")]
    mqtt_version: Option<MqttVersion>,
    /// Its MQTT client id [default: a random one]
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Its MQTT user name
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// A file that holds the password
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Trust only these PEM certificates to sign the MQTT broker's
    #[arg(long, value_name = "FILE")]
    mqtt_ca_cert: Option<PathBuf>,
    /// Its own PEM certificate chain
    #[arg(long, value_name = "FILE")]
    mqtt_client_cert: Option<PathBuf>,
    /// The PEM private key for that
    #[arg(long, value_name = "FILE")]
    mqtt_client_key: Option<PathBuf>,
}

impl Definition {
    /// What is not given is as in `old`. The broker keeps the secrets.
    fn settings(self, old: BridgeInfo) -> Result<BridgeSettings> {
        let read = |path: Option<PathBuf>| path.as_deref().map(values::text_in).transpose();
        let topics = if self.topics.is_empty() { old.topics } else { self.topics };
        let keeps_stream = self.to.is_none() && self.from.is_none();
        Ok(build!(BridgeSettings {
            url: self.mqtt.unwrap_or(old.url),
            topics: Some(topics).filter(|it| !it.is_empty()),
            to_stream: if keeps_stream { old.to_stream } else { self.to },
            from_stream: if keeps_stream { old.from_stream } else { self.from },
            start: self.start,
            version: Some(self.mqtt_version.unwrap_or(old.version)),
            client_id: self.client_id.or(old.client_id),
            username: self.username.or(old.username),
            password: read(self.password_file)?
                .map(|it| it.trim_end_matches(['\r', '\n']).to_owned()),
            ca_cert: read(self.mqtt_ca_cert)?.or(old.ca_cert),
            client_cert: read(self.mqtt_client_cert)?.or(old.client_cert),
            client_key: read(self.mqtt_client_key)?,
        }))
    }
}

impl BridgeCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        match self {
            Self::Create(it) => {
                let (name, settings) = (it.name.clone(), it.settings(BridgeInfo::default())?);
                let shown = settings.without_secrets();
                let defined = super::define::create(
                    client,
                    &shown,
                    async |client| client.bridge(&name).await,
                    async |client| client.put_bridge(&name, &settings).await,
                );
                output.show(&defined.await?, describe)
            }
            Self::Update(it) => {
                let (name, old) = (it.name.clone(), client.bridge(&it.name).await?);
                let client = client.if_match(&old.etag)?;
                output.show(&client.put_bridge(&name, &it.settings(old)?).await?, describe)
            }
            Self::Common(FlowCommand::Show { name }) => {
                output.show(&client.bridge(&name).await?, describe)
            }
            Self::Common(common) => {
                common
                    .run(
                        ("bridge", "bridges", ["name", "url", "to_stream", "from_stream", "state"]),
                        output,
                        async |query| {
                            client.bridges(query).await.map(|it| (it.bridges, it.next_page))
                        },
                        async |name| client.bridge(name).await,
                        async |name| client.delete_bridge(name).await,
                    )
                    .await
            }
        }
    }
}

/// The certificates are too long to show.
fn describe(info: &BridgeInfo) -> String {
    let mut info = info.clone();
    for pem in [&mut info.ca_cert, &mut info.client_cert].into_iter().flatten() {
        *pem = "given".into();
    }
    super::flow::describe(&info)
}
