plateau_harness::install!();

fn main() -> std::process::ExitCode {
    plateau_harness::cli::main()
}
