//! What a GPU can do at best, measured with kernels that do nothing else.

use std::time::Instant;

use super::driver::{DevicePointer, Gpu, Grid, Kernel, Stream};
use super::layout::{BLOCK_COLUMNS, TILE_ROWS, TILE_TOKENS, WARP};
use crate::error::Result;

/// As the fields of the public `Peaks`.
pub(crate) struct GpuPeaks {
    pub matmul_macs: f64,
    pub attention_macs: f64,
    pub memory_bytes: f64,
}

const READ_MEMORY: Kernel<(DevicePointer,)> = Kernel::named(c"read_memory");
const MULTIPLY_TILES: Kernel<(DevicePointer, u32)> = Kernel::named(c"multiply_tiles");
const THREADS: usize = 256;
const BYTES_PER_BLOCK: usize = THREADS * 8 * 16;
/// Many times any L2 cache, and long enough to read that a launch takes no time beside it.
const BYTES_PER_MULTIPROCESSOR: usize = 32 << 20;
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
const ROUNDS: usize = 1 << 10;
const TRIES: usize = 5;
/// Launches in a try. Waiting for the last costs some microseconds.
const LAUNCHES: usize = 4;

/// It takes a fraction of a second, and up to half of the free memory meanwhile.
pub(crate) fn measure_peaks(number: u8) -> Result<GpuPeaks> {
    let mut stream = Stream::new(Gpu::open(number)?)?;
    let multiprocessors = stream.gpu.multiprocessors;
    let room = (multiprocessors * BYTES_PER_MULTIPROCESSOR).min(stream.gpu.free_bytes()? as usize / 2);
    let reading = Grid::new(room / BYTES_PER_BLOCK, THREADS);
    let bytes = reading.blocks[0] * BYTES_PER_BLOCK;
    let data = stream.allocate(bytes)?;

    let best_rate = |amount: usize, launch: &dyn Fn() -> Result<()>| {
        (0..TRIES).try_fold(0.0, |best: f64, _| {
            let start = Instant::now();
            (0..LAUNCHES).try_for_each(|_| launch())?;
            stream.wait().map(|()| best.max((LAUNCHES * amount) as f64 / start.elapsed().as_secs_f64()))
        })
    };
    let memory_bytes = best_rate(bytes, &|| stream.launch(&READ_MEMORY, reading, (data,)))?;
    let multiplying = Grid::new(multiprocessors * BLOCKS_PER_MULTIPROCESSOR, THREADS);
    let products = multiplying.blocks[0] * THREADS / WARP * 8 * ROUNDS;
    let macs = best_rate(products * TILE_ROWS * BLOCK_COLUMNS * TILE_TOKENS, &|| {
        stream.launch(&MULTIPLY_TILES, multiplying, (data, ROUNDS as u32))
    })?;
    Ok(GpuPeaks { matmul_macs: macs, attention_macs: macs, memory_bytes })
}
