fn main() -> std::process::ExitCode {
    kimg::cli::main()
}
