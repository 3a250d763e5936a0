//! Runs the commands that a page of the manual gives.

use std::process::Command;

use crate::{assert_has, built, run};

/// Runs each `sh` block of `page` with bash. What a block prints must have the words of its `# comments`.
#[track_caller]
pub fn follow_manual(page: &str, variables: &[(&str, &str)]) {
    let (directory, path) = (tempfile::tempdir().unwrap(), std::env::var("PATH").unwrap());
    let blocks: Vec<_> =
        page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert!(!blocks.is_empty());
    for block in blocks {
        let mut bash = Command::new("timeout");
        bash.args(["60", "bash", "-euo", "pipefail", "-c", &format!("exec 2>&1\n{block}")])
            .current_dir(&directory);
        bash.env("PATH", format!("{}:{path}", built("").display())).envs(variables.iter().copied());
        let finished = run(&mut bash, b"");
        let printed = String::from_utf8_lossy(&finished.stdout);
        assert_eq!(finished.code, Some(0), "{block}\n{printed}");
        let signals = block.lines().filter_map(|line| Some(line.split_once("  # ")?.1));
        assert_has(&printed, &signals.flat_map(str::split_whitespace).collect::<Vec<_>>());
    }
}
