//! A large stack for the parsers and compilers that recurse on what a user wrote.

/// Only the part that is used takes memory.
const STACK_BYTES: usize = 256 << 20;

/// Runs a check on a thread with a large stack. If the check panics, the error is `on_panic`.
pub fn check_on_large_stack(on_panic: &str, check: impl FnOnce() -> Result<(), String> + Send) -> Result<(), String> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
        let thread = builder.spawn_scoped(scope, check).map_err(|error| error.to_string())?;
        thread.join().unwrap_or_else(|_| Err(on_panic.to_owned()))
    })
}
