use plateau_server::Heap;
use tikv_jemalloc_ctl::{epoch, raw, stats, thread};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn figures() -> Vec<(&'static str, u64)> {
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

fn thread_balance() -> i64 {
    let counters = [thread::allocatedp::read(), thread::deallocatedp::read()];
    // SAFETY: the counters are this thread's own, so they outlive the read.
    let [allocated, freed] =
        counters.map(|counter| unsafe { counter.expect("jemalloc has statistics").get() });
    allocated.wrapping_sub(freed) as i64
}

/// jemalloc lets freed pages decay over ten seconds, and only while their thread goes on allocating, which the
/// threads of an idle server do not.
fn return_freed_pages() {
    // The main thread's arena, and all that have yet to be made.
    for setting in [&b"arena.0.dirty_decay_ms\0"[..], b"arenas.dirty_decay_ms\0"] {
        // SAFETY: both settings are an `ssize_t`.
        unsafe { raw::write(setting, 0_isize) }.expect("jemalloc has this setting");
    }
}

fn main() -> std::process::ExitCode {
    plateau_cli::main(Heap { figures, thread_balance, return_freed_pages })
}
