//! The programs in `clients`, which `.ci/interop` installs the libraries for.

use std::{path::PathBuf, process::Command};

use mq_harness::ADMIN_KEY;

/// A name without an extension is a Java class.
pub fn script(name: &str, address: impl ToString) -> Command {
    let tools = PathBuf::from(std::env::var("MQ_TEST_CLIENTS").expect("run .ci/interop"));
    let is_java = !name.contains('.');
    let mut command = Command::new(match name {
        _ if is_java => "java".into(),
        _ if name.ends_with(".cjs") => "node".into(),
        "with_quixstreams.py" => tools.join("quixstreams/bin/python"),
        _ => tools.join("bin/python"),
    });
    match name {
        _ if is_java => command
            .args(["-XX:TieredStopAtLevel=1", "-Dslf4j.internal.verbosity=ERROR", name])
            .env("CLASSPATH", format!("{0}/java:{0}/java/*", tools.display())),
        _ => command.arg(format!("{}/tests/interop/clients/{name}", env!("CARGO_MANIFEST_DIR"))),
    };
    command.arg(address.to_string());
    command
        .env("NODE_PATH", tools.join("node_modules"))
        .env("PYTHONDONTWRITEBYTECODE", "1")
        .env("KEY", ADMIN_KEY);
    command
}
