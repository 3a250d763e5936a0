//! The `mq` binary.

/// Most of what a request allocates is freed on another thread, which glibc's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    mq_cli::main()
}
