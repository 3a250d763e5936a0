//! The `mq` binary.

fn main() -> std::process::ExitCode {
    mq_cli::main()
}
