//! Runs a StatefulSet's pods as processes, with the arguments, variables, files and names that Kubernetes would give them.
//!
//! Each has a loopback address in the place of its own network, and a directory in the place of its root.

use std::{fs, process::Command};

use mq_harness::{ADMIN_KEY, Authority, Broker, Finished, built, eventually, run};
use serde_json::{Value, json};

use super::find;

pub struct Pods {
    /// The file of the authority that has signed the certificate for clients.
    pub ca: String,
    hosts: String,
    domain: String,
    set: Value,
    nodes: Vec<Broker>,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

impl Pods {
    pub fn start(objects: &[Value]) -> Self {
        let set = find(objects, "StatefulSet")["spec"].clone();
        let nodes =
            Vec::from_iter((0..set["replicas"].as_u64().unwrap()).map(|_| Broker::stopped(&[])));
        let domain = format!("{}.shop.svc.cluster.local", text(&set["serviceName"]));
        let (for_clients, for_nodes) = (Authority::new("clients"), Authority::new("nodes"));
        let secret = |authority: &Authority| {
            let issued = authority.issue("mq", &[&format!("*.{domain}")]);
            json!({"tls.crt": issued.certificate, "tls.key": issued.key, "ca.crt": authority.pem()})
        };
        let secrets = json!({"admin": {"key": ADMIN_KEY}, "tls": secret(&for_clients), "nodes": secret(&for_nodes)});
        let spec = &set["template"]["spec"];
        for mount in list(&spec["containers"][0]["volumeMounts"]) {
            let files = match list(&spec["volumes"]).iter().find(|it| it["name"] == mount["name"]) {
                Some(it) if it["secret"].is_object() => &secrets[text(&it["secret"]["secretName"])],
                Some(_) => &find(objects, "ConfigMap")["data"],
                None => &json!({"lost+found": ""}),
            };
            for node in &nodes {
                let directory = node.scratch.path().join(&text(&mount["mountPath"])[1..]);
                fs::create_dir_all(&directory).unwrap();
                files
                    .as_object()
                    .unwrap()
                    .iter()
                    .for_each(|(name, it)| fs::write(directory.join(name), text(it)).unwrap());
            }
        }
        let names = nodes
            .iter()
            .enumerate()
            .map(|(number, it)| format!("{} mq-{number}.{domain}\n", it.address.ip()));
        let (hosts, ca) = (
            nodes[0].write("hosts", String::from_iter(names)),
            nodes[0].write("ca.pem", for_clients.pem()),
        );
        let mut pods = Self { ca, hosts, domain, set, nodes };
        (0..pods.nodes.len()).for_each(|it| pods.spawn(it));
        (0..pods.nodes.len()).for_each(|it| pods.await_probes(it));
        pods
    }

    fn container(&self) -> &Value {
        &self.set["template"]["spec"]["containers"][0]
    }

    pub fn host(&self, number: usize) -> String {
        format!("mq-{number}.{}", self.domain)
    }

    /// A program that finds the pods by their names.
    pub fn inside(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("unshare");
        command
            .args([
                "--mount",
                "sh",
                "-c",
                r#"mount --bind "$0" /etc/hosts && exec "$@""#,
                &self.hosts,
            ])
            .arg(program);
        command.env_clear().env("PATH", std::env::var("PATH").unwrap());
        command
    }

    fn spawn(&mut self, number: usize) {
        let (node, name, mut command) =
            (&self.nodes[number], format!("mq-{number}"), self.inside(built("mq")));
        let fields = json!({"metadata.name": name, "metadata.labels['topology.kubernetes.io/zone']": format!("zone-{}", number % 3)});
        let variables = list(&self.container()["env"]).iter().map(|it| {
            (text(&it["name"]), text(&fields[text(&it["valueFrom"]["fieldRef"]["fieldPath"])]))
        });
        for arg in list(&self.container()["args"]) {
            let arg = variables.clone().fold(text(arg).to_owned(), |arg, (name, it)| {
                arg.replace(&format!("$({name})"), it)
            });
            let arg = arg.replace("=/", &format!("={}/", node.scratch.path().display()));
            command.arg(arg.replace("0.0.0.0", &node.address.ip().to_string()));
        }
        command.envs(variables);
        self.nodes[number].spawn(command);
    }

    fn url(&self, number: usize) -> String {
        let probe = &self.container()["readinessProbe"]["httpGet"];
        let port =
            list(&self.container()["ports"]).iter().find(|it| it["name"] == probe["port"]).unwrap();
        format!(
            "{}://{}:{}",
            text(&probe["scheme"]).to_lowercase(),
            self.host(number),
            port["containerPort"]
        )
    }

    fn await_probes(&self, number: usize) {
        for probe in ["livenessProbe", "readinessProbe"] {
            let url = self.url(number) + text(&self.container()[probe]["httpGet"]["path"]);
            eventually(probe, || {
                run(self.inside("curl").args(["--fail", "--cacert", &self.ca, &url]), b"").code
                    == Some(0)
            });
        }
    }

    pub fn restart(&mut self, number: usize) {
        self.nodes[number].stop();
        self.spawn(number);
        self.await_probes(number);
    }

    pub fn cli(&self, args: &[&str]) -> Finished {
        let mut command = self.inside(built("mq"));
        command.args(["cli", "--allow-plain-http", "--target", &self.url(0)]).args(args);
        command
            .env("MQ_API_KEY", ADMIN_KEY)
            .envs(self.url(0).starts_with("https").then_some(("MQ_CA_CERT", &self.ca)));
        run(&mut command, b"")
    }
}
