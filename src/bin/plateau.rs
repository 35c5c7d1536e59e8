use tikv_jemalloc_ctl::{epoch, stats};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn heap_figures() -> Vec<(&'static str, u64)> {
    let figures = epoch::advance().into_iter().flat_map(|_| {
        [
            ("allocated", stats::allocated::read()),
            ("active", stats::active::read()),
            ("resident", stats::resident::read()),
            ("mapped", stats::mapped::read()),
            ("retained", stats::retained::read()),
        ]
    });
    figures.filter_map(|(name, bytes)| Some((name, bytes.ok()? as u64))).collect()
}

fn main() -> std::process::ExitCode {
    plateau_engine::cli::main(heap_figures)
}
