//! The `mq` binary.

fn main() -> std::process::ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    limit_allocator_arenas();
    mq_cli::main()
}

/// glibc would make up to eight arenas a core, and each keeps much of what it once held. As work
/// moves between threads, resident memory would keep creeping up under a steady load.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "glibc takes this setting only through a C function")]
fn limit_allocator_arenas() {
    let is_chosen = std::env::var_os("MALLOC_ARENA_MAX").is_some()
        || std::env::var("GLIBC_TUNABLES").is_ok_and(|it| it.contains("malloc.arena_max"));
    if !is_chosen && let Ok(cores) = std::thread::available_parallelism() {
        // SAFETY: it takes two integers, and no other thread has been started.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, cores.get() as libc::c_int) };
    }
}
