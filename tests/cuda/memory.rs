//! Memory on the GPU and on the host is fixed at start-up, predicted, and given back.

use plateau_engine::{Device, Engine, Footprint, Options, Request};
use plateau_harness::{Hunt, Probe};
use plateau_models::{Blueprint, DType, LlamaShape, TokenId};

use crate::on_gpu;
use crate::requests::{model_of, tiny_model};
use crate::support::tiny;

fn free_on_gpu() -> u64 {
    Device::Cuda(0).gpu().unwrap().unwrap().free_bytes
}

/// Each step of decoding replays one graph. Gives the number of allocations on the host meanwhile.
pub fn assert_replays_change_nothing(blueprint: &Blueprint, sequences: usize, prompt_len: usize) -> u64 {
    const REPLAYS: usize = 1000;
    let options = Options { draft_max: 0, ..on_gpu() }.sized_for(sequences, prompt_len + 2 * REPLAYS);
    let (mut engine, probe) = (Engine::new(&model_of(blueprint), &options).unwrap(), Probe::new().unwrap());
    for _ in 0..sequences {
        let request = Request::new(vec![TokenId(5); prompt_len], 2 * REPLAYS);
        engine.submit(Request { ignore_end: true, reuse_prefix: false, ..request }).unwrap();
    }
    while engine.step().prefill_tokens > 0 {}
    let on_device = || (free_on_gpu(), probe.gpu_bytes().expect("NVML reads it"));
    // The driver allocates and frees a few blocks of its own now and then.
    let on_host = || probe.heap().allocated_bytes;
    let before = (on_device(), on_host());
    let (allocations_before, resident_before) = (probe.allocations(), probe.status().anonymous_bytes);
    for _ in 0..REPLAYS {
        assert_eq!(engine.step().decode_tokens, sequences);
    }
    let (host, touched) = (on_host(), probe.status().anonymous_bytes.saturating_sub(resident_before));
    let allocations = probe.allocations() - allocations_before;
    println!("{sequences} sequences: {allocations} allocations, and {touched} bytes became resident");
    assert_eq!((on_device(), host), before);
    // A request's list of tokens is allocated when it is submitted, and its pages are touched as it fills.
    assert!(touched <= (sequences * REPLAYS * size_of::<TokenId>() + (128 << 10)) as u64, "{touched}");
    allocations
}

#[test]
#[ignore = "needs a GPU"]
fn a_thousand_replays_change_no_memory_on_the_gpu_or_the_host() {
    let config = LlamaShape {
        layers: 1,
        dim: 32,
        ffn_dim: 32,
        heads: 1,
        kv_heads: 1,
        ..plateau_models::synthetic::TINY
    }
    .config();
    let least = Blueprint::uniform("least", config, DType::Q8_0);
    Hunt::alone(|| assert_eq!(assert_replays_change_nothing(&least, 1, 20), 0));
}

#[test]
#[ignore = "needs a GPU"]
fn the_footprint_is_predicted_exactly_and_given_back() {
    Hunt::alone(|| {
        let (model, options) = (tiny_model(), on_gpu());
        // The driver keeps what it needed for the first graph.
        drop(Engine::new(&model, &options).unwrap());
        let free = free_on_gpu();
        let engine = Engine::new(&model, &options).unwrap();
        let footprint = Footprint::of(engine.regions());
        assert_eq!(Footprint::predict(&tiny(), &options).unwrap(), footprint);
        assert_eq!((footprint.device, footprint.weights), (Device::Cuda(0), tiny().weight_bytes()));
        assert!(free - free_on_gpu() >= footprint.total().0);
        drop(engine);
        assert_eq!(free_on_gpu(), free);
    });
}
