//! What is too large for the emulator, or is about real hardware.

use plateau_harness::Hunt;
use plateau_models::{Blueprint, DType, LlamaShape, synthetic};

use crate::memory::assert_replays_change_nothing;
use crate::results::{assert_agrees_with_the_cpu, assert_bit_identical, shapes};
use crate::support::tiny;

/// Two layers of the 7B model.
fn wide() -> Blueprint {
    let config = LlamaShape { layers: 2, vocab: 512, ..synthetic::CODELLAMA_7B }.config();
    Blueprint::uniform("wide", config, DType::Q8_0)
}

#[test]
#[ignore = "needs a real GPU"]
fn logits_agree_with_the_cpu_in_wide_layers_and_beyond_the_last_partition() {
    assert_agrees_with_the_cpu(&wide(), 40);
    assert_agrees_with_the_cpu(&tiny(), 9000);
}

#[test]
#[ignore = "needs a real GPU"]
fn logits_are_bit_identical_for_every_shape_and_long_prompts() {
    shapes().into_iter().chain([wide()]).for_each(|shape| assert_bit_identical(&shape, 9, 1300, 80));
    assert_bit_identical(&tiny(), 5, 12_000, 80);
}

#[test]
#[ignore = "needs a real GPU"]
fn a_thousand_replays_of_a_full_batch_change_no_memory() {
    Hunt::alone(|| _ = assert_replays_change_nothing(&wide(), 10, 2000));
}
