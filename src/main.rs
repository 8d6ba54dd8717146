fn main() -> std::process::ExitCode {
    timebox::cli::main()
}
