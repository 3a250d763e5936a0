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
    Create(Box<Definition>),
    /// Replace the settings of a bridge that exists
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
    mqtt: String,
    /// With --to, a filter; may be repeated. With --from, the topic, in which {key} is a record's key [default: {key}]
    #[arg(long = "topic", value_name = "TOPIC", required_unless_present = "from")]
    topics: Vec<String>,
    /// The stream that gets the messages
    #[arg(long, value_name = "STREAM", required_unless_present = "from")]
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
    #[arg(long, value_name = "FILE", requires = "username")]
    password_file: Option<PathBuf>,
    /// Trust only these PEM certificates to sign the MQTT broker's
    #[arg(long, value_name = "FILE")]
    mqtt_ca_cert: Option<PathBuf>,
    /// Its own PEM certificate chain
    #[arg(long, value_name = "FILE")]
    mqtt_client_cert: Option<PathBuf>,
    /// The PEM private key for that
    #[arg(long, value_name = "FILE", requires = "mqtt_client_cert")]
    mqtt_client_key: Option<PathBuf>,
}

impl Definition {
    fn settings(&self) -> Result<BridgeSettings> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(values::text_in).transpose();
        Ok(build!(BridgeSettings {
            url: self.mqtt.clone(),
            topics: Some(self.topics.clone()).filter(|it| !it.is_empty()),
            to_stream: self.to.clone(),
            from_stream: self.from.clone(),
            start: self.start,
            version: self.mqtt_version,
            client_id: self.client_id.clone(),
            username: self.username.clone(),
            password: read(&self.password_file)?
                .map(|it| it.trim_end_matches(['\r', '\n']).to_owned()),
            ca_cert: read(&self.mqtt_ca_cert)?,
            client_cert: read(&self.mqtt_client_cert)?,
            client_key: read(&self.mqtt_client_key)?,
        }))
    }
}

impl BridgeCommand {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let is_update = matches!(self, Self::Update(_));
        match self {
            Self::Create(it) | Self::Update(it) => {
                let settings = it.settings()?;
                let shown = settings.without_secrets();
                let defined = super::define(
                    (client, is_update),
                    &shown,
                    async |client| client.bridge(&it.name).await,
                    async |client| client.put_bridge(&it.name, &settings).await,
                );
                output.show(&defined.await?, describe)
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
