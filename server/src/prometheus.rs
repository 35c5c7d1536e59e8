//! The metrics as Prometheus reads them: under our names, and under those of vLLM and llama-server, which
//! dashboards and routers already know.

use std::fmt::Write;

use super::budget::Budget;
use super::metrics::{Histogram, Metrics};
use plateau_engine::{BLOCK_TOKENS, Counters};

/// A suffix of the name, a label or none, and the value.
type Sample = (&'static str, String, f64);

struct Page {
    text: String,
    /// The label that each of vLLM's samples has.
    model: String,
}

fn label(name: &str, value: impl ToString) -> String {
    let value = value.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("{name}=\"{value}\"")
}

impl Page {
    /// `names` has every name of the family, separated by spaces.
    fn family(&mut self, kind: &str, names: &str, help: &str, samples: impl IntoIterator<Item = Sample>) {
        let samples = Vec::from_iter(samples);
        for name in names.split(' ') {
            let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for (suffix, own, value) in &samples {
                let labels = [own.as_str(), if name.starts_with("vllm:") { &self.model } else { "" }];
                let labels = Vec::from_iter(labels.into_iter().filter(|label| !label.is_empty())).join(",");
                let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
                let _ = writeln!(self.text, "{name}{suffix}{labels} {value}");
            }
        }
    }

    fn counter(&mut self, names: &str, help: &str, value: f64) {
        self.family("counter", names, help, [("", String::new(), value)]);
    }

    fn gauge(&mut self, names: &str, help: &str, value: f64) {
        self.family("gauge", names, help, [("", String::new(), value)]);
    }

    fn histogram<const OF_TOKENS: bool>(
        &mut self,
        names: &str,
        help: &str,
        histogram: &Histogram<OF_TOKENS>,
    ) {
        let buckets = histogram.buckets().map(|(bound, count)| ("_bucket", label("le", bound), count as f64));
        let totals =
            [("_sum", String::new(), histogram.sum), ("_count", String::new(), histogram.count as f64)];
        self.family("histogram", names, help, buckets.chain(totals));
    }
}

pub(super) fn page(metrics: &Metrics, model: &str, budget: &Budget, heap: &[(&str, u64)]) -> String {
    let mut page = Page { text: String::new(), model: label("model_name", model) };
    tokens(&mut page, metrics);
    requests(&mut page, metrics);
    times(&mut page, metrics);
    memory(&mut page, metrics.counters, budget, heap);
    page.text
}

fn ratio(top: f64, bottom: f64) -> f64 {
    if bottom > 0.0 { top / bottom } else { 0.0 }
}

#[rustfmt::skip]
fn tokens(page: &mut Page, m: &Metrics) {
    let [computed, cached, generated] = [m.prompt_tokens, m.cached_tokens, m.generated_tokens].map(|count| count as f64);
    page.counter("plateau_prompt_tokens_total llamacpp:prompt_tokens_total", "Prompt tokens computed.", computed);
    page.counter(
        "plateau_cached_tokens_total llamacpp:prompt_tokens_cached_total vllm:prefix_cache_hits_total",
        "Prompt tokens taken from the prefix cache.", cached,
    );
    page.counter("vllm:prompt_tokens_total vllm:prefix_cache_queries_total", "Prompt tokens, cached or not.", computed + cached);
    page.counter(
        "plateau_generated_tokens_total llamacpp:tokens_predicted_total vllm:generation_tokens_total",
        "Tokens generated.", generated,
    );
    page.counter("plateau_drafted_tokens_total vllm:spec_decode_num_draft_tokens_total", "Tokens guessed ahead.", m.drafted_tokens as f64);
    page.counter("plateau_accepted_tokens_total vllm:spec_decode_num_accepted_tokens_total", "Guesses that were right.", m.accepted_tokens as f64);
    page.counter("llamacpp:n_tokens_max", "Tokens in the longest sequence.", m.longest_sequence as f64);
    page.gauge("llamacpp:prompt_tokens_seconds", "Prompt tokens a second, since the start.", ratio(computed, m.prefill_seconds));
    page.gauge(
        "llamacpp:predicted_tokens_seconds", "Tokens decoded a second, since the start.",
        ratio(m.between_tokens.count as f64, m.decode_seconds),
    );
    page.histogram("vllm:request_prompt_tokens", "Tokens in a prompt.", &m.prompt_lengths);
    page.histogram("vllm:request_generation_tokens", "Tokens in an answer.", &m.answer_lengths);
}

#[rustfmt::skip]
fn requests(page: &mut Page, m: &Metrics) {
    let by_status = m.by_status.iter().map(|(status, count)| ("", label("status", status), *count as f64));
    page.family("counter", "plateau_http_requests_total", "Requests by status; 499 is a hang-up.", by_status);
    let by_reason = [("stop", m.stopped), ("length", m.cut_short), ("abort", m.cancelled)];
    let by_reason = by_reason.map(|(reason, count)| ("", label("finished_reason", reason), count as f64));
    page.family("counter", "vllm:request_success_total", "Sequences by how they ended.", by_reason);
    page.counter("plateau_requests_cancelled_total", "Sequences whose client hung up or whose request failed.", m.cancelled as f64);
    page.counter("plateau_requests_rejected_total", "Requests answered with 429.", *m.by_status.get(&429).unwrap_or(&0) as f64);
    page.counter(
        "plateau_preemptions_total vllm:num_preemptions_total",
        "Times that a sequence gave its blocks back and waited.", m.counters.preemptions as f64,
    );
    page.gauge(
        "plateau_requests_running llamacpp:requests_processing vllm:num_requests_running",
        "Sequences in the batch.", m.counters.running as f64,
    );
    page.gauge(
        "plateau_requests_waiting llamacpp:requests_deferred vllm:num_requests_waiting",
        "Sequences in the queue.", m.counters.waiting as f64,
    );
    page.counter("llamacpp:n_decode_total", "Steps of the engine.", m.steps as f64);
    page.gauge("llamacpp:n_busy_slots_per_decode", "Sequences in the mean step.", ratio(m.sequence_steps as f64, m.steps as f64));
}

#[rustfmt::skip]
fn times(page: &mut Page, m: &Metrics) {
    page.counter("llamacpp:prompt_seconds_total", "The engine's time on prompts.", m.prefill_seconds);
    page.counter("llamacpp:tokens_predicted_seconds_total", "The engine's time on decoding.", m.decode_seconds);
    for (names, help, histogram) in [
        ("plateau_time_to_first_token_seconds vllm:time_to_first_token_seconds", "From queueing to the first token.", &m.first_token),
        ("vllm:inter_token_latency_seconds vllm:time_per_output_token_seconds", "Between two tokens.", &m.between_tokens),
        ("vllm:request_queue_time_seconds", "From queueing to the first step.", &m.queue_time),
        ("vllm:request_prefill_time_seconds", "From the first step to the first token.", &m.prompt_time),
        ("vllm:request_decode_time_seconds", "From the first token to the last.", &m.generation_time),
        ("vllm:request_inference_time_seconds", "From the first step to the last token.", &m.running_time),
        ("plateau_request_duration_seconds vllm:e2e_request_latency_seconds", "From queueing to the last token.", &m.duration),
    ] {
        page.histogram(names, help, histogram);
    }
}

#[rustfmt::skip]
fn memory(page: &mut Page, Counters { total_blocks, free_blocks, disk, .. }: Counters, budget: &Budget, heap: &[(&str, u64)]) {
    page.gauge("plateau_kv_blocks", "Blocks in the KV pool.", total_blocks as f64);
    page.gauge("plateau_kv_blocks_free", "Blocks that no sequence holds.", free_blocks as f64);
    page.gauge("plateau_kv_block_tokens", "Tokens in a block.", BLOCK_TOKENS as f64);
    page.gauge(
        "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc llamacpp:kv_cache_usage_ratio",
        "The share of the KV pool that sequences hold, from 0 to 1.", 1.0 - free_blocks as f64 / total_blocks as f64,
    );
    let pool = [label("block_size", BLOCK_TOKENS), label("num_gpu_blocks", total_blocks)].join(",");
    page.family("gauge", "vllm:cache_config_info", "The KV pool's shape.", [("", pool, 1.0)]);
    page.counter("plateau_disk_cache_restored_tokens_total", "Prompt tokens that came back from disk.", disk.restored_tokens as f64);
    page.counter("plateau_disk_cache_failures_total", "Entries that could not be written or read back.", disk.failures as f64);
    page.gauge("plateau_disk_cache_unsaved_entries", "Entries that have yet to be written.", disk.unsaved_entries as f64);
    page.gauge("plateau_request_memory_bytes", "What requests hold of their budget.", budget.held() as f64);
    page.gauge("plateau_request_memory_limit_bytes", "The budget of all requests together.", budget.total() as f64);
    let heap = heap.iter().map(|(name, bytes)| ("", label("stat", name), *bytes as f64));
    page.family("gauge", "plateau_jemalloc_bytes", "The allocator's statistics.", heap);
}
