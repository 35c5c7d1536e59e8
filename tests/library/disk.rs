//! The prefix cache's tier on disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use fastrand::Rng;
use plateau_engine::{DiskCacheOptions, Engine, Footprint, Isa, KvType, Options, Request};
use plateau_models::{Blueprint, Bytes, Model};

use crate::requests::{any_request, model_of, tiny_model, transcripts, transcripts_on};
use crate::support::families::{families, family};
use crate::support::{Folder, random_tokens, seeds, tiny};

fn with_disk(folder: &Folder, size: Bytes) -> Options {
    let disk_cache = Some(DiskCacheOptions { folder: folder.path("cache"), size });
    Options { disk_cache, threads: 1, pool_tokens: 1024, ..Options::default() }
}

fn finish_saving(engine: &mut Engine) {
    while engine.counters().disk.unsaved_entries > 0 {
        engine.step();
    }
}

/// The cached tokens of a request, and the bits of its first logits.
fn ask(engine: &mut Engine, request: &Request) -> (usize, Vec<u32>) {
    engine.submit(request.clone()).unwrap();
    loop {
        let first =
            engine.step().events().next().map(|event| {
                (event.cached_tokens, event.logits.iter().map(|logit| logit.to_bits()).collect())
            });
        if let Some(first) = first {
            finish_saving(engine);
            return first;
        }
    }
}

fn prompt(seed: u64) -> Request {
    Request::new(random_tokens(&mut Rng::with_seed(seed), 400, 512), 1)
}

fn ask_anew(model: &Model, options: &Options, request: &Request) -> (usize, Vec<u32>) {
    ask(&mut Engine::new(model, options).unwrap(), request)
}

#[test]
fn a_prompt_comes_back_to_the_bit_after_a_restart_or_an_eviction_in_every_family() {
    for blueprint in [tiny()].into_iter().chain(families()) {
        let (model, folder) = (model_of(&blueprint), Folder::new());
        let options = Options { pool_tokens: 512, ..with_disk(&folder, Bytes::mib(64)) };
        let (cached, logits) = ask_anew(&model, &options, &prompt(1));
        let mut engine = Engine::new(&model, &options).unwrap();
        assert!((cached, ask(&mut engine, &prompt(1))) == (0, (384, logits.clone())), "{}", blueprint.name);
        ask(&mut engine, &prompt(2));
        ask(&mut engine, &prompt(3));
        assert!(ask(&mut engine, &prompt(1)) == (384, logits), "{}", blueprint.name);
        assert_eq!(engine.counters().disk.restored_tokens, 2 * 384, "{}", blueprint.name);
        assert_eq!(Footprint::predict(&blueprint, &options).unwrap(), Footprint::of(engine.regions()));
    }
}

#[test]
fn answers_are_the_same_with_a_disk_that_is_too_small_and_is_damaged_between_restarts() {
    let mut restored_tokens = 0;
    for (seed, name) in
        seeds(1).flat_map(|seed| ["qwen3", "gemma4", "qwen35", "mistral"].map(|name| (seed, name)))
    {
        let (model, folder, mut rng) = (model_of(&family(name)), Folder::new(), Rng::with_seed(seed));
        let requests = Vec::from_iter((0..10).map(|number| any_request(&mut rng, number, 600)));
        let expected =
            transcripts(&model, &Options { threads: 1, ..Options::default() }, &requests, &mut rng);
        let options = with_disk(&folder, Bytes::mib(rng.u64(1..5)));
        for restart in 0..5 {
            let mut engine =
                Engine::new(&model, &Options { pool_tokens: rng.usize(704..1500), ..options.clone() })
                    .unwrap();
            assert!(
                transcripts_on(&mut engine, &requests, &mut rng) == expected,
                "{name}, seed {seed}, restart {restart}"
            );
            restored_tokens += engine.counters().disk.restored_tokens;
            drop(engine);
            let files =
                Vec::from_iter(fs::read_dir(folder.path("cache")).unwrap().map(|file| file.unwrap().path()));
            let bytes: u64 = files.iter().map(|file| file.metadata().unwrap().len()).sum();
            assert!(bytes <= options.disk_cache.as_ref().unwrap().size.0);
            let file = rng.choice(&files).unwrap();
            let mut bytes = fs::read(file).unwrap();
            match restart {
                0 => {}
                1 => (0..20).for_each(|_| *rng.choice(bytes.iter_mut()).unwrap() ^= 1),
                2 => bytes.truncate(rng.usize(..bytes.len())),
                _ => rng.fill(&mut bytes),
            }
            fs::write(file, bytes).unwrap();
        }
    }
    assert!(restored_tokens > 0);
}

#[test]
fn a_damaged_entry_is_a_miss_and_is_written_again() {
    let (model, folder) = (tiny_model(), Folder::new());
    let (options, file) = (with_disk(&folder, Bytes::mib(8)), folder.path("cache/prefix-cache.entries"));
    let (_, logits) = ask_anew(&model, &options, &prompt(1));
    let mut bytes = fs::read(&file).unwrap();
    let in_fourth_block = bytes.len() * 7 / 12;
    bytes[in_fourth_block] ^= 1;
    fs::write(&file, bytes).unwrap();
    assert!(ask_anew(&model, &options, &prompt(1)) == (192, logits.clone()));
    assert!(ask_anew(&model, &options, &prompt(1)) == (384, logits));
}

#[test]
fn entries_belong_to_one_model_file_kv_type_kernel_set_and_scope() {
    let (model, folder) = (tiny_model(), Folder::new());
    let (options, request) = (with_disk(&folder, Bytes::mib(8)), prompt(1));
    ask_anew(&model, &options, &request);
    let renamed = model_of(&Blueprint { name: "another".into(), ..tiny() });
    assert_eq!(ask_anew(&renamed, &options, &request).0, 0);
    assert_eq!(ask_anew(&model, &Options { kv_type: KvType::Q8, ..options.clone() }, &request).0, 0);
    for isa in Isa::available().filter(|isa| *isa != options.isa) {
        assert_eq!(ask_anew(&model, &Options { isa, ..options.clone() }, &request).0, 0);
    }
    assert_eq!(ask_anew(&model, &options, &Request { cache_scope: 7, ..request.clone() }).0, 0);
    assert_eq!(ask_anew(&model, &options, &Request { reuse_prefix: false, ..request.clone() }).0, 0);
    assert_eq!(ask_anew(&model, &options, &request).0, 384);
}

#[test]
fn a_draft_models_keys_come_back_too() {
    let (model, folder) = (tiny_model(), Folder::new());
    let restart = || {
        let mut engine =
            Engine::with_draft(&model, Some(&model), &with_disk(&folder, Bytes::mib(8))).unwrap();
        let (_, logits) = ask(&mut engine, &prompt(1));
        (engine.counters().disk.restored_tokens, logits)
    };
    let (first, second) = (restart(), restart());
    assert!((first.0, second.0) == (0, 384) && first.1 == second.1);
    let entry_bytes =
        |folder: &Folder| fs::metadata(folder.path("cache/prefix-cache.entries")).unwrap().len() / 6 - 8;
    let alone = Folder::new();
    ask_anew(&model, &with_disk(&alone, Bytes::mib(8)), &prompt(1));
    assert_eq!(entry_bytes(&folder), 2 * entry_bytes(&alone));
    assert_eq!(entry_bytes(&alone), 64 * Options::default().disk_bytes(model.config()).0.0);
}

#[test]
fn a_request_that_is_cancelled_while_it_is_restored_leaves_the_pool_whole() {
    let (model, folder) = (tiny_model(), Folder::new());
    let options = with_disk(&folder, Bytes::mib(8));
    let (_, logits) = ask_anew(&model, &options, &prompt(1));
    for steps in 1..4 {
        let mut engine = Engine::new(&model, &options).unwrap();
        let id = engine.submit(prompt(1)).unwrap();
        (0..steps).for_each(|_| _ = engine.step());
        engine.cancel(id);
        assert!(ask(&mut engine, &prompt(1)) == (384, logits.clone()));
        assert_eq!(engine.counters().free_blocks, engine.counters().total_blocks);
    }
}

#[test]
fn the_folder_is_private_and_has_one_engine_at_a_time() {
    let (model, folder) = (tiny_model(), Folder::new());
    let refusal = |options: &Options| Engine::new(&model, options).err().unwrap().to_string();
    let options = with_disk(&folder, Bytes::mib(8));
    let _first = Engine::new(&model, &options).unwrap();
    let modes = ["cache", "cache/prefix-cache.index", "cache/prefix-cache.entries"]
        .map(|name| fs::metadata(folder.path(name)).unwrap().permissions().mode() & 0o777);
    assert_eq!(modes, [0o700, 0o600, 0o600]);
    assert!(refusal(&options).contains("another engine"));
    assert!(refusal(&with_disk(&folder, Bytes(40_000))).contains("too small"));
}
