fn main() -> std::process::ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    return_large_buffers_when_freed();
    timebox::cli::main()
}

/// Left to itself, glibc raises this threshold to the largest buffer that it has seen, and then
/// keeps freed parts and replies in each thread's arena, which doubles the peak of memory.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "glibc has no other way to be told")]
fn return_large_buffers_when_freed() {
    // SAFETY: it takes no pointers, and no other thread is running yet.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10) };
}
