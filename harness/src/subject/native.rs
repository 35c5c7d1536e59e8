//! The `plateau` engine as a subject.

use std::path::Path;

use plateau_engine::{self as engine, BLOCK_TOKENS, Device, Engine, Options, Purpose, RequestId, Stage};
use plateau_models::{Model, Role, TokenId};

use super::{Error, Holding, KvPool, Owner, Progress, Request, Setup, Subject};

pub struct Native {
    pub engine: Engine,
    /// The engine's and the harness's id of each unfinished request.
    ids: Vec<(RequestId, u64)>,
    token_bytes: u64,
    tied: bool,
    has_disk_cache: bool,
}

impl Native {
    /// `base`, with the sizes that a setup asks for.
    pub fn options(base: &Options, setup: &Setup) -> Options {
        let sized = base.clone().sized_for(setup.sequences, setup.longest);
        Options {
            pool_tokens: setup.pool_tokens.unwrap_or(sized.pool_tokens),
            batch_tokens: setup.step_tokens.unwrap_or(sized.batch_tokens),
            ..sized
        }
    }

    pub fn load(model: &Path, options: &Options, stage: &mut dyn FnMut(&'static str)) -> Result<Self, Error> {
        let model = Model::open(model)?;
        let engine = Engine::observed(&model, options, |reached| {
            stage(match reached {
                Stage::Weights => "load",
                Stage::KvCache => "KV allocation",
                Stage::Scratch => "scratch",
                Stage::GraphCapture => "graph capture",
                Stage::GraphReplay => "graph replay",
            });
        })?;
        let cache_bytes = options.kv_bytes(model.config())?.0 + options.state_bytes(model.config())?.0;
        let token_bytes = cache_bytes / options.pool_tokens.next_multiple_of(BLOCK_TOKENS) as u64;
        Ok(Self {
            engine,
            ids: Vec::with_capacity(options.sequences),
            token_bytes,
            has_disk_cache: options.disk_cache.is_some(),
            tied: model.config().tied && model.config().generates(),
        })
    }
}

impl Subject for Native {
    fn submit(&mut self, request: &Request) -> Result<(), Error> {
        let prompt = request.prompt.iter().copied().map(TokenId).collect();
        let own = engine::Request::new(prompt, request.gen_len);
        let id = self.engine.submit(engine::Request {
            ignore_end: true,
            embed: self.engine.model_kind().usual_pooling(),
            reuse_prefix: request.reuse_prefix,
            ..own
        })?;
        self.ids.push((id, request.id));
        Ok(())
    }

    fn step(&mut self, progress: &mut Progress) -> Result<(), Error> {
        let step = self.engine.step();
        progress.prefilled(step.prefill_tokens);
        for event in step.events() {
            let index =
                self.ids.binary_search_by_key(&event.request, |ids| ids.0).expect("an unfinished request");
            progress.generated(self.ids[index].1);
            if event.finish.is_some() {
                progress.finished(self.ids.remove(index).1);
            }
        }
        // An embedding is all that a request to an encoder gets, and counts as its one token.
        for (request, _) in step.embeddings() {
            let index = self.ids.binary_search_by_key(&request, |ids| ids.0).expect("an unfinished request");
            progress.generated(self.ids[index].1);
            progress.finished(self.ids.remove(index).1);
        }
        Ok(())
    }

    fn cancel(&mut self, id: u64) {
        if let Some(index) = self.ids.iter().position(|ids| ids.1 == id) {
            self.engine.cancel(self.ids.remove(index).0);
        }
    }

    fn kv_pool(&self) -> Option<KvPool> {
        let counters = self.engine.counters();
        Some(KvPool {
            total_blocks: counters.total_blocks as u64,
            free_blocks: counters.free_blocks as u64,
            block_tokens: BLOCK_TOKENS as u64,
            token_bytes: self.token_bytes,
        })
    }

    fn tokens_from_disk(&self) -> Option<u64> {
        self.has_disk_cache.then(|| self.engine.counters().disk.restored_tokens)
    }

    fn holdings(&self) -> Vec<Holding> {
        let mut regions = self.engine.regions().to_vec();
        regions.retain(|region| region.device == Device::Cpu);
        let embedding =
            regions.iter().find(|region| region.purpose == Purpose::Weights(Role::Embedding)).cloned();
        regions.extend(embedding.filter(|_| self.tied).map(|region| engine::Region {
            name: format!("output head (tied to {})", region.name),
            purpose: Purpose::Weights(Role::Output),
            ..region
        }));
        let buffers = regions.into_iter().map(|region| Holding {
            owner: owner(region.purpose),
            name: region.name,
            address: Some(region.address),
            bytes: region.size.0,
        });
        let bytes = self.engine.tokenizer().heap_bytes().0;
        buffers
            .chain([Holding { name: "tokenizer".into(), owner: Owner::Tokenizer, address: None, bytes }])
            .collect()
    }

    fn gpu_holdings(&self) -> Vec<Holding> {
        let regions = self.engine.regions().iter().filter(|region| region.device != Device::Cpu);
        let holding = |region: &engine::Region| Holding {
            name: region.name.clone(),
            owner: owner(region.purpose),
            address: None,
            bytes: region.size.0,
        };
        regions.map(holding).collect()
    }
}

fn owner(purpose: Purpose) -> Owner {
    match purpose {
        Purpose::KvCache => Owner::KvCache,
        Purpose::Scratch => Owner::Scratch,
        Purpose::Weights(role) => Owner::Weights(role.part()),
    }
}
