fn main() -> std::process::ExitCode {
    abide::main()
}
